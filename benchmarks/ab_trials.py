"""How often `moeperf ab` is right: a real kernel against itself, slowed by known amounts."""

import argparse
import json
import statistics
import subprocess
import sys
import tempfile
import time
from collections import Counter
from pathlib import Path

# Both sides run this code, and differ only in how long they spin after the call.
ADAPTER = """
from time import perf_counter
from pytest_moeperf.kernels.registry import select

class Slowed(select([{kernel!r}])[0].adapter):
    def bind(self, batch):
        call = super().bind(batch)

        def slowed():
            start = perf_counter()
            call()
            end = start + (perf_counter() - start) * {factor}
            while perf_counter() < end:
                pass

        return slowed
"""


def commit(folder, kernel, percent):
    Path(folder, "slowed.py").write_text(ADAPTER.format(kernel=kernel, factor=1 + percent / 100))
    identity = ["-c", "user.name=a", "-c", "user.email=a@b", "-c", "commit.gpgsign=false"]
    for command in (["init"], ["add", "slowed.py"], [*identity, "commit", "--allow-empty", "-m", f"{percent}%"]):
        subprocess.run(["git", *command], cwd=folder, check=True, capture_output=True)
    return subprocess.check_output(["git", "rev-parse", "HEAD"], cwd=folder, text=True).strip()


def trial(folder, base, new, model):
    command = [sys.executable, "-m", "pytest_moeperf", "ab", base, new, "--format=json", "--"]
    command += ["--moe-kernel=slowed:Slowed", f"--moe-model={model}", "--moe-tokens=1"]
    start = time.monotonic()
    done = subprocess.run(command, cwd=folder, capture_output=True, text=True, check=False)
    if done.returncode > 1:
        sys.exit(done.stderr)
    (case,) = json.loads(done.stdout)["cases"]
    return {**case, "seconds": time.monotonic() - start}


def summary(percent, trials):
    verdicts = Counter(each["verdict"] for each in trials)
    ratios, seconds = ([each[name] for each in trials] for name in ("ratio", "seconds"))
    return (
        f"{percent}% slower: {dict(verdicts)}; ratio {min(ratios):.3f} to {max(ratios):.3f}; "
        f"{statistics.median(seconds):.0f} s, at most {max(seconds):.0f} s"
    )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("percents", nargs="*", type=int, default=[0, 5, 10])
    parser.add_argument("--trials", type=int, default=20)
    parser.add_argument("--kernel", default="kt.AMXInt4_KGroup")
    parser.add_argument("--model", default="experts=8,top_k=2,hidden=1024,intermediate=512")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        base_commit = commit(scratch, options.kernel, 0)
        commits = {percent: commit(scratch, options.kernel, percent) for percent in options.percents}
        results = {percent: [] for percent in commits}
        for number in range(options.trials):
            for percent, new_commit in commits.items():
                results[percent].append(trial(scratch, base_commit, new_commit, options.model))
                print(f"after {number + 1}: {summary(percent, results[percent])}", flush=True)
