"""How often `moeperf history` and `moeperf bisect` name the one commit in 12 that slows a real kernel by 5%.

The kernel, the case and the load are those of ab_trials.py. The slow commit is random in each trial. A trial is
correct only if the command names that commit and no other.
"""

import argparse
import json
import random
import statistics
import tempfile
from pathlib import Path

from common import SMALL, commit, noisy_neighbour, run, write_kernel

COMMITS = 12


def trial(command, number, kernel, options):
    """Returns whether the command named the culprit and no other commit, and its seconds."""
    with tempfile.TemporaryDirectory() as folder:
        slow_from, commits = random.Random(number).randrange(1, COMMITS), []
        for place in range(COMMITS):
            write_kernel(folder, kernel, 5 if place >= slow_from else 0)
            commits.append(commit(folder, "Spin after each call" if place == slow_from else f"Edit the docs ({place})"))
        ends = [f"{commits[0]}..{commits[-1]}"] if command == "history" else [commits[0], commits[-1]]
        choice = ["--moe-kernel=slowed:Slowed", f"--moe-model={SMALL}", "--moe-tokens=1"]
        files = ["--json=found.json", f"--cache={folder}/.builds", "--no-accuracy"]
        output, seconds, _ = run(folder, "pytest_moeperf", command, *ends, *files, *options, "--", *choice)
        report = json.loads(Path(folder, "found.json").read_text())
    if command == "history":
        named = [step["commit"] for step in report["steps"] if step["verdict"] not in ("same", "unclear")]
    else:
        named = [report["culprit"]]
    if named != [commits[slow_from]]:
        print(output)
    return named == [commits[slow_from]], seconds


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, epilog="Other options go to the command.", allow_abbrev=False)
    parser.add_argument("command", choices=["history", "bisect"])
    parser.add_argument("--trials", type=int, default=10)
    parser.add_argument("--kernel", default="kt.AMXInt4_KGroup")
    parser.add_argument("--quiet", action="store_true", help="add no load")
    options, others = parser.parse_known_args()
    results = []
    with noisy_neighbour(not options.quiet):
        for number in range(options.trials):
            results.append(trial(options.command, number, options.kernel, others))
            correct, seconds = zip(*results, strict=True)
            times = f"{statistics.median(seconds):.0f} s, at most {max(seconds):.0f} s"
            print(f"{options.command}: correct in {sum(correct)} of {len(correct)}; {times}", flush=True)
