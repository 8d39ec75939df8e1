"""Running the bodies of a project's benchmarks, to learn what each wants timed. The command then does the timing."""

import sys
from collections.abc import Generator, Sequence
from dataclasses import dataclass, replace

import pytest

from ..builds.prepare import Build
from ..core.errors import BadInput, FailureKind, KernelFailure
from ..core.outcome import Outcome
from ..core.text import grouped
from ..measure.across_builds import job_on, spec_on, start_workers
from ..measure.job import NO_KERNEL, Job
from ..measure.pool import WorkerPool
from ..measure.results import admit
from ..measure.settings import Settings
from ..plugin.bridge import Described, as_json, describe, save_nothing
from ..plugin.items import ends_the_test
from ..plugin.record import Record, first_line, record_of
from ..plugin.settings import SETTINGS, validate
from .collection import CollectedTest, Collection, Search, SearchPlugin
from .process import PytestRunner

_TO_TIME = pytest.StashKey[Job]()


@dataclass(frozen=True)
class Benchmark:
    """A test that gave `moe_benchmark` a kernel, or in which the kernel failed before that."""

    name: str
    test_file: str
    job: Job
    described: Described
    failure: KernelFailure | None = None
    """Of a check in the test's own body."""
    checked_on: Build | None = None
    """The build that its body ran on."""


@dataclass(frozen=True)
class Untimed:
    """A test that leaves nothing to time."""

    name: str
    reason: str
    outcome: Outcome
    record: Record


def run_test_bodies(
    collection: Collection, builds: Sequence[Build], runner: PytestRunner, pool: WorkerPool
) -> list[Benchmark | Untimed]:
    """A test gets the latest build that can run it, so that one broken build does not hide the others."""

    def run_on(build: Build, tests: Sequence[CollectedTest]) -> dict[str, Benchmark | Untimed]:
        observer = runner.run(collection.search.for_pytest, _Observer(collection.search, build, tests), pool)
        sys.stderr.writelines(observer.tracebacks)
        return {test.node_id: settled(test, observer.observed.get(test.node_id), build) for test in tests}

    def settled(test: CollectedTest, observed: Benchmark | Untimed | None, build: Build) -> Benchmark | Untimed:
        if isinstance(observed, Benchmark):
            # Whichever build the test ran on, one kernel must have one spec.
            return replace(observed, job=job_on(observed.job, builds[-1]), checked_on=build)
        return observed or Untimed(test.name, "pytest ended before it", Outcome.BROKEN, Record())

    start_workers(collection.tests[0].job, builds, collection.settings, pool)
    observed = run_on(builds[-1], collection.tests)
    left_over = [test for test in collection.tests if _may_run_elsewhere(observed[test.node_id])]
    by_build = grouped(left_over, lambda test: _latest_build_for(test.job, builds, collection.settings, pool))
    for build, tests in by_build.items():
        if build is not builds[-1]:
            observed |= run_on(build, tests)
    return list(observed.values())


def _may_run_elsewhere(observed: Benchmark | Untimed) -> bool:
    if isinstance(observed, Benchmark):
        return bool(observed.failure and observed.failure.kind is FailureKind.UNUSABLE)
    return bool(observed.record.skip)


def _latest_build_for(job: Job, builds: Sequence[Build], settings: Settings, pool: WorkerPool) -> Build:
    """If none can run it, a build to which the case applies keeps it from being taken for one that does not."""
    applies_to = builds[-1]
    for build in reversed(builds if job.spec is not NO_KERNEL else []):
        outcome = admit(job_on(job, build), _without_known_faults(settings), pool).outcome
        if outcome is Outcome.UNMEASURED:
            return build
        if outcome is Outcome.UNCHECKED:
            applies_to = build
    return applies_to


def _without_known_faults(settings: Settings) -> Settings:
    """A known fault is the command's to judge, since it may be a fault of one build only."""
    return replace(settings, faults=[])


class _Observer(SearchPlugin):
    def __init__(self, search: Search, build: Build, tests: Sequence[CollectedTest]) -> None:
        super().__init__(search)
        self._build, self._tests = build, {test.node_id: test for test in tests}
        self.observed: dict[str, Benchmark | Untimed] = {}
        self.tracebacks: list[str] = []

    @pytest.hookimpl(tryfirst=True)
    def pytest_configure(self, config: pytest.Config) -> None:
        save_nothing(config)
        settings = _without_known_faults(validate(config))
        config.stash[SETTINGS] = replace(settings, specs=[spec_on(spec, self._build) for spec in settings.specs])

    @pytest.hookimpl(trylast=True)
    def pytest_collection_modifyitems(self, items: list[pytest.Item]) -> None:
        items[:] = [item for item in items if item.nodeid in self._tests]

    @pytest.hookimpl(tryfirst=True)
    def pytest_moeperf_benchmark(self, item: pytest.Item, job: Job) -> bool:
        item.stash[_TO_TIME] = job
        return True

    @pytest.hookimpl(wrapper=True, tryfirst=True)
    def pytest_runtest_makereport(
        self, item: pytest.Item, call: pytest.CallInfo[None]
    ) -> Generator[None, pytest.TestReport, pytest.TestReport]:
        report = yield
        if ends_the_test(report):
            self.observed[item.nodeid] = self._observation(item, report, call.excinfo.value if call.excinfo else None)
        return report

    def _observation(
        self, item: pytest.Item, report: pytest.TestReport, error: BaseException | None
    ) -> Benchmark | Untimed:
        test, job, record = self._tests[item.nodeid], item.stash.get(_TO_TIME, None), record_of(item)
        # A strict xfail that passes is reported as a failure without an error.
        if hasattr(report, "wasxfail") or (report.failed and not error):
            return Untimed(test.name, "it is marked as expected to fail", Outcome.REFUSED, record)
        if job and job.own_batch:
            reason = "it times a function inside pytest, which has no other build; write an adapter"
            return Untimed(test.name, reason, Outcome.REFUSED, record)
        if record.failure is Outcome.STOPPED:
            return Untimed(test.name, str(error), Outcome.STOPPED, record)
        if isinstance(error, KernelFailure) and test.job.spec is not NO_KERNEL:
            return Benchmark(test.name, test.file, job or test.job, {"name": item.name}, error)
        if report.failed:
            if not isinstance(error, BadInput | KernelFailure):
                self.tracebacks.append(f"{report.longreprtext}\n")
            return Untimed(test.name, first_line(error), Outcome.BROKEN, record)
        if job and report.passed:
            return Benchmark(test.name, test.file, job, as_json(describe(item)))
        outcome = Outcome.UNCHECKED if record.could_not_run else Outcome.REFUSED
        return Untimed(test.name, str(error or "not timed"), outcome, record)
