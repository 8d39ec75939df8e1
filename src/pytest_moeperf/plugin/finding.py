"""Finding a project's benchmarks for a command. pytest runs their bodies, and `moe_benchmark` only notes the job."""

import os
import re
import sys
from collections.abc import Generator, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path

import pytest

from ..builds.sides import Side
from ..core.errors import BadInput, KernelFailure, by_machine
from ..core.outcome import Ground, Outcome
from ..measure.job import NO_KERNEL, Job
from ..measure.results import admit
from ..measure.settings import Settings
from ..measure.sides import on_side
from ..runs.journal import Destination
from ..runs.losses import Unmatched
from ..runs.saved import Selection, case_name, qualified
from .bridge import BenchmarkBridge, Described, Document, describe
from .items import FOUND, file_of, is_timed, parameter_of, repeated_names
from .options import flag
from .record import record_of
from .saving import selection_of
from .session import session_of
from .settings import SETTINGS, validate
from .sweep import suite_folder

CONFLICTS = ("moe_python", "moe_in_process", "moe_compare", "benchmark_disable", "benchmark_skip")
# pytest's tally would read like a verdict, before anything has been checked.
QUIET = ("-qq", "-p", "no:cacheprovider", "--benchmark-quiet", "-W", "ignore::pytest.PytestAssertRewriteWarning")
PAST_ERRORS = ("--continue-on-collection-errors", "--maxfail=0")
# Only a file that cannot be imported is searched for these, to tell a broken benchmark from a project's other tests.
SIGNS_OF_A_BENCHMARK = re.compile(rb"\bmoe_(benchmark|cases)\b|\(moe_kernel\b")


@dataclass(frozen=True)
class Benchmark:
    name: str
    """It has its file in front if another test has the same name."""
    test_file: str
    job: Job
    described: Described
    failure: tuple[Side, KernelFailure] | None = None
    """A check in the test's own body failed on this side."""


@dataclass
class Found:
    settings: Settings
    empty_run: Document
    runs_folder: Path | None
    destinations: list[Destination]
    """The files that pytest's options asked for."""
    selection: Selection
    benchmarks: list[Benchmark] = field(default_factory=list)
    unmatched: list[Unmatched] = field(default_factory=list)
    problems: dict[str, Outcome] = field(default_factory=dict)
    """What went wrong other than a kernel."""
    skipped: list[tuple[str, str | None]] = field(default_factory=list)
    """For `never_ran`, the tests that no side could run."""


def find_benchmarks(command: str, arguments: Sequence[str], sides: Sequence[Side]) -> Found:
    """The project's own, or else the suite's. Any checks in a test's own body run on the latest side that can."""
    finder = _Finder(command, sides)
    status = pytest.main([*QUIET, *PAST_ERRORS, *arguments], plugins=[finder])
    if finder.found and not (finder.has_benchmarks or finder.named_tests or finder.found.problems):
        print("This project has no test that uses moe_benchmark, so the suite's benchmarks run.")
        status = pytest.main([str(suite_folder("perf")), *QUIET, *finder.configuration, *arguments], plugins=[finder])
    if status == pytest.ExitCode.INTERRUPTED:
        raise KeyboardInterrupt
    if status in (pytest.ExitCode.USAGE_ERROR, pytest.ExitCode.INTERNAL_ERROR) or not finder.found:
        raise BadInput("pytest refused its arguments or its configuration")
    # pytest has taken the tests' import paths away again, and later workers need them.
    sys.path[:] = finder.import_paths
    return finder.found


class _Finder:
    def __init__(self, command: str, sides: Sequence[Side]) -> None:
        self._command, self._sides = command, sides
        self._collected: list[pytest.Item] = []
        self._problems: dict[str, Outcome] = {}
        self.found: Found | None = None

    @property
    def has_benchmarks(self) -> bool:
        return bool(self._collected)

    @pytest.hookimpl(tryfirst=True)
    def pytest_configure(self, config: pytest.Config) -> None:
        self._config, self._settings, config.stash[FOUND] = config, validate(config), {}
        given = {flag(name): config.getoption(name) for name in CONFLICTS}
        given |= {name: config.getini(name) for name in CONFLICTS if name.startswith("moe_")}
        given |= {"--moe-emulate": self._settings.emulate, "-n": config.getoption("numprocesses", None)}
        if conflict := next((name for name, value in given.items() if value), None):
            raise pytest.UsageError(f"{conflict} cannot be used with {self._command}, which runs the kernels itself")
        self.configuration = ["-c", str(config.inipath or os.devnull), f"--rootdir={config.rootpath}"]
        self.named_tests = config.args_source == config.ArgsSource.ARGS
        # A known fault is the command's to judge, since it may be a fault of one side only.
        on_last_side = [on_side(spec, self._sides[-1]) for spec in self._settings.specs]
        config.stash[SETTINGS] = replace(self._settings, specs=on_last_side, faults=[])

    def pytest_collectreport(self, report: pytest.CollectReport) -> None:
        """A project's other tests may need what is not installed here. A folder fails if its conftest.py does."""
        if report.failed:
            path = self._config.rootpath / report.fspath
            files = [path] if path.is_file() else path.rglob("*.py")
            if self.named_tests or any(SIGNS_OF_A_BENCHMARK.search(file.read_bytes()) for file in files):
                self._problems[f"{report.nodeid} could not be collected, so cases may be missing."] = Outcome.BROKEN

    def pytest_itemcollected(self, item: pytest.Item) -> None:
        self._collected += filter(is_timed, [item])

    @pytest.hookimpl(trylast=True)
    def pytest_collection_modifyitems(self, items: list[pytest.Item]) -> None:
        items[:] = filter(is_timed, items)
        self.import_paths, self._repeated = list(sys.path), repeated_names(self._collected)
        for checkout in filter(None, (side.checkout for side in self._sides)):
            # By now pytest has added the tests' own import paths.
            checkout.link_paths()
        bridge = BenchmarkBridge(self._config)
        saving = (bridge.document(), bridge.runs_folder, bridge.take_over_saving(), selection_of(self._config, items))
        self.found = Found(self._settings, *saving, problems=self._problems)

    @pytest.hookimpl(wrapper=True)
    def pytest_runtest_setup(self, item: pytest.Item) -> Generator[None, None, None]:
        """The test gets the latest side that can run it, so that one broken build does not hide the others."""
        job, pool, self._side = parameter_of(item), session_of(self._config).pool, self._sides[-1]
        pool.most_servers = 1
        for side in reversed(self._sides if job.spec is not NO_KERNEL else ()):
            there = Job(job.case, on_side(job.spec, side))
            if admit(there, self._config.stash[SETTINGS], pool).outcome is Outcome.UNMEASURED:
                getattr(item, "callspec").params["moe_case"], self._side = there, side  # noqa: B009
                break
        yield

    @pytest.hookimpl(wrapper=True, tryfirst=True)
    def pytest_runtest_makereport(
        self, item: pytest.Item, call: pytest.CallInfo[None]
    ) -> Generator[None, pytest.TestReport, pytest.TestReport]:
        report = yield
        if not self.found or report.when == "teardown" or (report.when == "setup" and report.passed):
            return report
        name, job = qualified(case_name(item.name), file_of(item), self._repeated), self._config.stash[FOUND].get(item)
        error = call.excinfo and call.excinfo.value
        # Whichever side the test ran on, one kernel must have one spec.
        asked = job or parameter_of(item)
        plain = asked if asked.spec is NO_KERNEL else Job(asked.case, on_side(asked.spec, self._sides[-1]))
        # A strict xfail that passes is reported as a failure without an error.
        if hasattr(report, "wasxfail") or (report.failed and not error):
            self.found.unmatched.append(Unmatched(name, "it is marked as expected to fail"))
        elif job and job.own_batch:
            reason = "it times a function inside pytest, which has no other build; write an adapter"
            self.found.unmatched.append(Unmatched(name, reason))
        elif by_machine(error):
            self.found.problems[f"The machine stopped {name}: {error}"] = Outcome.STOPPED
        elif isinstance(error, KernelFailure):
            failed = Benchmark(name, file_of(item), plain, {"name": item.name}, (self._side, error))
            self.found.benchmarks.append(failed)
        elif job and report.passed:
            self.found.benchmarks.append(Benchmark(name, file_of(item), plain, describe(item)))
        else:
            reason = "the test itself failed" if report.failed else str(error or "not timed")
            self.found.unmatched.append(Unmatched(name, reason))
            self.found.problems |= {f"{name} is a broken test.": Outcome.BROKEN} if report.failed else {}
            if (record := record_of(item)).skip and record.ground is not Ground.NO_HARDWARE:
                self.found.skipped.append((record.kernel, record.skip))
                self.found.problems |= {f"{name}: {reason}": Outcome.STOPPED} if record.ground is Ground.BUSY else {}
        return report
