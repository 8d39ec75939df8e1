"""Whether `moeperf pick` says the same each time, with its defaults and all the installed libraries.

Runs agree if each one's fast choice is, in every other run, the fast choice too or tied with it.
"""

import argparse
import json
import time
from pathlib import Path

from common import run


def picked(model, number):
    start, name = time.monotonic(), f"{model}-{number}.json"
    run(options.folder, "pytest_moeperf", "pick", model, f"--json={name}")
    return json.loads((options.folder / name).read_text()), time.monotonic() - start


def name_of(candidate):
    return f"{candidate['format']} on {candidate['kernel']}" if candidate else "none"


parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("folder", type=Path, help="for each run's JSON")
parser.add_argument("--models", nargs="+", default=["qwen3-30b-a3b", "deepseek-v3"])
parser.add_argument("--repeats", type=int, default=5)
options = parser.parse_args()
options.folder.mkdir(parents=True, exist_ok=True)

for model in options.models:
    chosen, accepted = set(), []
    for number in range(options.repeats):
        report, seconds = picked(model, number)
        verdicts = [candidate["verdict"] for candidate in report["candidates"] if candidate["verdict"] != "unavailable"]
        tied = [name_of(candidate) for candidate in report["candidates"] if candidate["tied"]]
        choices = [name_of(report[role]) for role in ("recommended", "near_lossless", "smallest")]
        chosen.add(choices[0])
        accepted.append({choices[0], *tied})
        print(f"{model}: {seconds:.0f} s, {verdicts.count('unmeasured')} of {len(verdicts)} unmeasured")
        print(f"  fast, near-lossless and smallest: {', '.join(choices)}\n  tied: {', '.join(tied)}", flush=True)
    agree = all(chosen <= names for names in accepted)
    print(f"{model}: the runs {'agree' if agree else 'DISAGREE'}", flush=True)
