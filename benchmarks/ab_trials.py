"""How often `moeperf ab` is correct: a real kernel against itself, slowed by known amounts.

Each commit's adapter spins for a share of each call's time. With a share of 0, the code is the same. The case is one
token on 8 experts of 1024 x 512. Half the time, another process fills a core. On a CPU with AVX2 only, give
--kernel=kt.AVX2RawInt4.
"""

import argparse
import json
import statistics
import tempfile
from collections import Counter

from common import SMALL, commit, noisy_neighbour, run, write_kernel


def trial(folder, base, new, model, options):
    choice = ["--moe-kernel=slowed:Slowed", f"--moe-model={model}", "--moe-tokens=1"]
    output, seconds, status = run(folder, "pytest_moeperf", "ab", base, new, "--format=json", *options, "--", *choice)
    (case,) = json.loads(output)["cases"]
    return {**case, "seconds": seconds, "status": status}


def summary(percent, trials):
    verdicts = Counter(f"{trial['verdict']}, exit {trial['status']}" for trial in trials)
    ratios, seconds = ([trial[name] for trial in trials] for name in ("ratio", "seconds"))
    return (
        f"{percent}% slower: {dict(verdicts)}; ratio {min(ratios):.3f} to {max(ratios):.3f}; "
        f"{statistics.median(seconds):.0f} s, at most {max(seconds):.0f} s"
    )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, epilog="Other options go to ab.", allow_abbrev=False)
    parser.add_argument("percents", nargs="*", type=int, default=[0, 5])
    parser.add_argument("--trials", type=int, default=20)
    parser.add_argument("--kernel", default="kt.AMXInt4_KGroup")
    parser.add_argument("--model", default=SMALL)
    parser.add_argument("--quiet", action="store_true", help="add no load")
    options, for_ab = parser.parse_known_args()
    with tempfile.TemporaryDirectory() as scratch, noisy_neighbour(not options.quiet):
        commits = []
        for percent in (0, *options.percents):
            write_kernel(scratch, options.kernel, percent)
            commits.append(commit(scratch, f"{percent}%"))
        results = {percent: [] for percent in options.percents}
        for number in range(options.trials):
            for percent, new in zip(options.percents, commits[1:], strict=True):
                results[percent].append(trial(scratch, commits[0], new, options.model, for_ab))
                print(f"after {number + 1}: {summary(percent, results[percent])}", flush=True)
