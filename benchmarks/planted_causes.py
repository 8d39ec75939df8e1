"""What cause the suite prints for each planted bug in a module of adapters.

Every adapter that FILE defines, with a `bug` or a docstring of its own, goes through the accuracy suite in one pytest
run, unless its name begins with `_` or `Right`. Each stops at its first cause, or after as many failures as the suite
examines. The table has the stated bug beside the cause, for you to judge.
Unknown arguments go to pytest, such as --moe-sweep=quick.
"""

import argparse
import importlib
import os
import re
import sys
from collections import Counter
from pathlib import Path

import pytest

from pytest_moeperf import Kernel
from pytest_moeperf.plugin.failures import PROBES_PER_KERNEL

ROOT = Path(__file__).absolute().parents[1]


class Watcher:
    """A pytest plugin that keeps each kernel's last cause, and runs no more of its tests than the suite examines."""

    def __init__(self, names):
        self.names, self.examined, self.cases, self.causes = names, Counter(), {}, {}

    def kernel_of(self, test):
        return next((name for name in self.names if f"-{name}-" in test), None)

    @pytest.hookimpl(tryfirst=True)
    def pytest_runtest_setup(self, item):
        if self.examined[self.kernel_of(item.name)] >= PROBES_PER_KERNEL:
            pytest.skip("the search for its cause is over")

    def pytest_runtest_logreport(self, report):
        if not report.failed:
            return
        name, cause = self.kernel_of(report.nodeid), re.search(r"^Cause: (.*)", report.longreprtext, re.MULTILINE)
        if cause or name not in self.causes:
            case = re.search(r" on (\S+): ", report.longreprtext)
            self.cases[name] = case[1] if case else report.nodeid
        if cause:
            self.causes[name] = cause[1]
        # The suite looks further after a shape that Hypothesis shrank.
        if "test_generated" not in report.nodeid:
            self.examined[name] += PROBES_PER_KERNEL if cause else 1


def planted(module):
    """Each adapter's name in the module, with the adapter and its bug."""
    for name, adapter in vars(module).items():
        is_own = isinstance(adapter, type) and issubclass(adapter, Kernel) and adapter.__module__ == module.__name__
        if is_own and not name.startswith(("_", "Right")) and (bug := vars(adapter).get("bug") or adapter.__doc__):
            yield name, adapter, " ".join(bug.split())


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    parser.add_argument("file", type=lambda text: Path(text).absolute())
    parser.add_argument("--only", type=lambda text: text.split(","), help="names in the module, with commas")
    options, arguments = parser.parse_known_args()
    # The workers import the module too.
    sys.path.insert(0, str(options.file.parent))
    os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, [sys.path[0], os.environ.get("PYTHONPATH")]))
    bugs = [bug for bug in planted(importlib.import_module(options.file.stem)) if bug[0] in (options.only or bug[:1])]
    if not bugs:
        parser.error(f"{options.file} has no such adapter with a bug")
    watcher = Watcher([adapter.name for _, adapter, _ in bugs])
    kernels = ",".join(f"{options.file.stem}:{name}" for name, _, _ in bugs)
    pytest.main(
        [str(ROOT / "tests/correctness"), f"--moe-kernel={kernels}", "-q", "--no-summary", *arguments], [watcher]
    )
    print("\n| Adapter | Planted bug | Case | Cause |\n|---|---|---|---|")
    for name, adapter, bug in bugs:
        case, cause = watcher.cases.get(adapter.name, "never failed"), watcher.causes.get(adapter.name, "none")
        print(f"| {name} | {bug} | {case} | {cause} |")
    print(f"\n{len(watcher.causes)} of {len(bugs)} got a cause")
