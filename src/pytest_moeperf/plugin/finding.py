"""Finding a project's benchmarks for a command. pytest runs their bodies, and `moe_benchmark` only notes the job."""

import sys
from collections.abc import Generator, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path

import pytest

from ..builds.sides import Side
from ..core.errors import KernelFailure, by_machine
from ..core.outcome import Ground, Outcome, could_not_run
from ..measure.job import NO_KERNEL, Job
from ..measure.pool import WorkerPool
from ..measure.results import admit
from ..measure.settings import Settings
from ..measure.sides import on_side, start_sides
from ..runs.journal import Destination
from ..runs.losses import Unmatched
from ..runs.saved import Selection, case_name, qualified
from .bridge import BenchmarkBridge, Described, Document, describe
from .items import FOUND, POOL, file_of, is_timed, parameter_of, repeated_names
from .locating import Collector, Search
from .record import record_of
from .saving import selection_of
from .settings import SETTINGS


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
    unchecked: dict[str, str] = field(default_factory=dict)
    """By name, the cases that apply and could not run, each with the reason."""

    def all_problems(self) -> dict[str, Outcome]:
        return could_not_run([*self.unchecked.values()]) | self.problems


def find_benchmarks(search: Search, sides: Sequence[Side], pool: WorkerPool) -> Found:
    """Any checks in a test's own body run on the latest side that can."""
    finder = _Finder(search, sides, pool)
    finder.run()
    assert finder.found is not None
    # pytest has taken the tests' import paths away again, and later workers need them.
    sys.path[:] = finder.import_paths
    return finder.found


class _Finder(Collector):
    def __init__(self, search: Search, sides: Sequence[Side], pool: WorkerPool) -> None:
        super().__init__(search)
        self._sides, self._pool = sides, pool
        self.found: Found | None = None

    def pytest_sessionstart(self) -> None:
        self._settings, self._config.stash[POOL] = self._config.stash[SETTINGS], self._pool
        # A known fault is the command's to judge, since it may be a fault of one side only.
        on_last_side = [on_side(spec, self._sides[-1]) for spec in self._settings.specs]
        self._config.stash[SETTINGS] = replace(self._settings, specs=on_last_side, faults=[])

    @pytest.hookimpl(trylast=True)
    def pytest_collection_modifyitems(self, items: list[pytest.Item]) -> None:
        items[:] = filter(is_timed, items)
        self.import_paths, self._repeated = list(sys.path), repeated_names(self.collected)
        for checkout in filter(None, (side.checkout for side in self._sides)):
            # By now pytest has added the tests' own import paths.
            checkout.link_paths()
        for job in map(parameter_of, items[:1]):
            start_sides(job, self._sides, self._settings, self._pool)
        bridge = BenchmarkBridge(self._config)
        saving = (bridge.document(), bridge.runs_folder, bridge.take_over_saving(), selection_of(self._config, items))
        self.found = Found(self._settings, *saving, problems=self.problems)

    @pytest.hookimpl(wrapper=True)
    def pytest_runtest_setup(self, item: pytest.Item) -> Generator[None, None, None]:
        """The test gets the latest side that can run it, so that one broken build does not hide the others."""
        job, pool, self._side = parameter_of(item), self._pool, self._sides[-1]
        for side in reversed(self._sides if job.spec is not NO_KERNEL else ()):
            there = Job(job.case, on_side(job.spec, side))
            outcome = admit(there, self._config.stash[SETTINGS], pool).outcome
            # If none can, a side to which the case applies keeps it from being taken for one that does not.
            if outcome in (Outcome.UNMEASURED, Outcome.UNCHECKED):
                getattr(item, "callspec").params["moe_case"], self._side = there, side  # noqa: B009
            if outcome is Outcome.UNMEASURED:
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
            if record.could_not_run:
                self.found.unchecked[name] = reason
        return report
