"""How far single runs can be trusted: ties in a ranking, and the calls of `moeperf compare`.

Each run times two kernels at two token counts, which are the four cases, and a second copy of each kernel. Every
other run is the same code. In those between, the kernels spin until they take three times as long.

The kernels are kt.AMXInt4_KGroup and torch.int4, at 1 and 32 tokens on 8 experts of 1024 x 512. Half the time, another
process fills a core.
"""

import argparse
import json
import tempfile
from collections import Counter
from pathlib import Path

from common import ADAPTER, SMALL, noisy_neighbour, run

from pytest_moeperf.runs.comparison import compare_runs
from pytest_moeperf.runs.saved import read_run

KERNELS = {"kt": "kt.AMXInt4_KGroup", "torch": "torch.int4"}
COPY = "\nclass Copy(Slowed):\n    name = Slowed.name + '_copy'\n"


def save_run(folder, factor, number, copies):
    for module, kernel in KERNELS.items():
        Path(folder, f"slowed_{module}.py").write_text(ADAPTER.format(kernel=kernel, factor=factor) + COPY)
    classes = [f"slowed_{module}:{name}" for module in KERNELS for name in ("Slowed", "Copy")[: 1 + copies]]
    choice = [f"--moe-kernel={','.join(classes)}", f"--moe-model={SMALL}", "--moe-tokens=1,32", "-k", "layer"]
    path = Path(folder, f"{number:02}_x{factor}.json")
    tests = Path(__file__).parents[1] / "tests/perf"
    run(folder, "pytest", tests, *choice, "--benchmark-max-time=0.4", f"--benchmark-json={path}")
    return read_run(path)


def verdicts(base, new, earlier):
    cases = compare_runs([base], [new], 0.03, None, earlier).cases
    return [case.verdict for case in cases if "_copy" not in case.case]


def report(plain, slow):
    tables = [(run, result) for run in plain for result in run.results if "_copy" in result.name]
    tied = Counter()
    for _, result in tables:
        tied[result.name] += result.row.case.replace("_copy", "") in (result.row.tied_with or ())
    print(f"a kernel and its copy are tied, of {len(plain)} runs: {json.dumps(tied, indent=2)}")
    for learning in (False, True):
        same = [verdicts(plain[i], plain[i + 1], plain[:i] if learning else []) for i in range(len(plain) - 1)]
        slower = [verdicts(plain[i], run, plain[:i] if learning else []) for i, run in enumerate(slow)]
        false = sum(any(verdict in ("slower", "faster") for verdict in verdicts) for verdicts in same)
        print(
            f"{'with' if learning else 'without'} earlier runs to learn from: "
            f"a false call in {false} of {len(same)} comparisons; "
            f"3x called in {sum('slower' in verdicts for verdicts in slower)} of {len(slower)} comparisons "
            f"({sum(verdicts.count('slower') for verdicts in slower)} of {sum(map(len, slower))} cases)"
        )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--trials", type=int, default=20)
    parser.add_argument("--keep", type=Path, help="a folder to keep the runs in")
    parser.add_argument("--quiet", action="store_true", help="add no load")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch, noisy_neighbour(not options.quiet):
        folder = options.keep or scratch
        plain, slow = [save_run(folder, 1, 0, copies=True)], []
        for number in range(1, options.trials + 1):
            slow.append(save_run(folder, 3, number, copies=False))
            plain.append(save_run(folder, 1, number, copies=True))
    report(plain, slow)
