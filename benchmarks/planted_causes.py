"""What cause the suite prints for each planted bug in a module of adapters.

Every adapter that FILE defines, and that has a `bug` or else a docstring of its own, goes through the accuracy suite in
one pytest run. Each stops at its first cause, or after as many failures as the suite examines. The table has the stated
bug beside the cause, for you to judge. Unknown arguments go to pytest, such as --moe-sweep=quick.
"""

import argparse
import importlib
import os
import re
import sys
from collections import defaultdict
from pathlib import Path

import pytest

from pytest_moeperf import Kernel
from pytest_moeperf.plugin.failures import PROBES_PER_KERNEL

ROOT = Path(__file__).absolute().parents[1]


class Watcher:
    """A pytest plugin that keeps each kernel's failures, and runs no more of its tests than it has to."""

    def __init__(self, names):
        self.names, self.failures, self.causes = names, defaultdict(list), {}

    def kernel_of(self, test):
        return next((name for name in self.names if f"-{name}-" in test), None)

    @pytest.hookimpl(tryfirst=True)
    def pytest_runtest_setup(self, item):
        name = self.kernel_of(item.name)
        if name in self.causes or len(self.failures[name]) >= PROBES_PER_KERNEL:
            pytest.skip("the search for its cause is over")

    def pytest_runtest_logreport(self, report):
        if report.failed:
            name = self.kernel_of(report.nodeid)
            self.failures[name].append(report.nodeid.rpartition(f"-{name}-")[2].rstrip("]"))
            if cause := re.search(r"^Cause: (.*)", report.longreprtext, re.MULTILINE):
                self.causes[name] = cause[1]


def planted(module):
    """Each adapter's name in the module, with the adapter and its bug."""
    for name, adapter in vars(module).items():
        if isinstance(adapter, type) and issubclass(adapter, Kernel) and adapter.__module__ == module.__name__:
            if bug := vars(adapter).get("bug") or adapter.__doc__:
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
    pytest.main([str(ROOT / "tests/correctness"), f"--moe-kernel={kernels}", "-q", *arguments], [watcher])
    print("\n| Adapter | Planted bug | Case | Cause |\n|---|---|---|---|")
    for name, adapter, bug in bugs:
        failures = watcher.failures[adapter.name] or ["never failed"]
        print(f"| {name} | {bug} | {failures[-1]} | {watcher.causes.get(adapter.name, 'none')} |")
    print(f"\n{len(watcher.causes)} of {len(bugs)} got a cause")
