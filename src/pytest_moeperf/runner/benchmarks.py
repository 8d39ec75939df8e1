"""Running the bodies of a project's benchmarks, to learn what each wants timed. The command then does the timing."""

import sys
from collections.abc import Container, Generator, Mapping, Sequence
from dataclasses import dataclass, field, replace

import pytest

from ..builds.prepare import Build
from ..core.errors import BadInput, FailureKind, KernelFailure, headline
from ..core.outcome import Outcome
from ..core.text import counted, grouped
from ..measure.across_builds import job_on, spec_on, start_workers
from ..measure.checks import Check
from ..measure.job import NO_KERNEL, Job
from ..measure.pool import WorkerPool
from ..measure.results import Result, admit
from ..measure.settings import Settings
from ..plugin.bridge import Described, as_json, describe, save_nothing
from ..plugin.items import RUNNING, ends_the_test, file_of, is_timed, parameter_of, repeated_names
from ..plugin.record import Record, first_line, record_of
from ..plugin.settings import SETTINGS, validate
from ..runs.saved import case_name, qualified
from .collection import Collection, Search, SearchPlugin
from .process import PytestRunner

_TO_TIME = pytest.StashKey[Job]()


@dataclass(frozen=True)
class Benchmark:
    """A test that gave `moe_benchmark` a kernel, or in which the kernel failed before that."""

    name: str
    """Its case's name, with its file in front if another test has the same."""
    test_file: str
    job: Job
    described: Described
    record: Record
    body: Result
    """What the test's own checks showed, on the latest build that can run it."""
    bodies: Mapping[Build, Result] = field(default_factory=dict)
    """The same for each build that ran it. The others do so only if that one is wrong."""


@dataclass(frozen=True)
class Untimed:
    """A test that leaves nothing to time."""

    name: str
    job: Job
    reason: str
    outcome: Outcome
    record: Record


def run_test_bodies(
    collection: Collection, builds: Sequence[Build], runner: PytestRunner, pool: WorkerPool
) -> list[Benchmark | Untimed]:
    """A test gets the latest build that can run it, so that one broken build does not hide the others."""

    def run_on(build: Build, node_ids: Container[str] | None = None) -> dict[str, Benchmark | Untimed]:
        observer = runner.run(collection.search.for_pytest, _Observer(collection.search, build, node_ids), pool)
        sys.stderr.writelines(observer.tracebacks)
        return {node_id: settled(test, build) for node_id, test in observer.tests.items()}

    def settled(test: Benchmark | Untimed, build: Build) -> Benchmark | Untimed:
        """Whichever build the test ran on, one kernel must have one spec."""
        if isinstance(test, Untimed):
            return test
        return replace(test, job=job_on(test.job, builds[-1]), bodies={build: test.body})

    start_workers(collection.jobs[0], builds, collection.settings, pool)
    tests = run_on(builds[-1])
    if len(tests) != len(collection.jobs):
        raise BadInput(f"pytest collected {counted(len(collection.jobs), 'benchmark')} at first, and then {len(tests)}")
    left_over = [node_id for node_id, test in tests.items() if _may_run_elsewhere(test)]
    by_build = grouped(left_over, lambda node: _latest_build_for(tests[node].job, builds, collection.settings, pool))
    for build, node_ids in by_build.items():
        if build is not builds[-1]:
            tests |= run_on(build, node_ids)
    # The other builds may well have the same fault.
    for build in builds:
        wrong = {
            node_id: test
            for node_id, test in tests.items()
            if isinstance(test, Benchmark) and test.body.outcome is Outcome.WRONG and build not in test.bodies
        }
        for node_id, again in run_on(build, wrong).items() if wrong else ():
            if isinstance(again, Benchmark):
                tests[node_id] = replace(wrong[node_id], bodies={**wrong[node_id].bodies, **again.bodies})
    return list(tests.values())


def _may_run_elsewhere(observed: Benchmark | Untimed) -> bool:
    if isinstance(observed, Benchmark):
        return observed.body.does_not_load
    return bool(observed.record.skip)


def _latest_build_for(job: Job, builds: Sequence[Build], settings: Settings, pool: WorkerPool) -> Build:
    """If none can run it, a build to which the case applies keeps it from being taken for one that does not."""
    applies_to = builds[-1]
    for build in reversed(builds if job.spec is not NO_KERNEL else []):
        outcome = admit(job_on(job, build), settings.without_known_faults(), pool).outcome
        if outcome is Outcome.UNMEASURED:
            return build
        if outcome is Outcome.UNCHECKED:
            applies_to = build
    return applies_to


class _Observer(SearchPlugin):
    def __init__(self, search: Search, build: Build, node_ids: Container[str] | None) -> None:
        """Without `node_ids`, it runs all the benchmarks that the search chooses."""
        super().__init__(search)
        self._build, self._node_ids = build, node_ids
        self._failed: set[str] = set()
        self.tests: dict[str, Benchmark | Untimed] = {}
        self.tracebacks: list[str] = []

    @pytest.hookimpl(tryfirst=True)
    def pytest_configure(self, config: pytest.Config) -> None:
        save_nothing(config)
        # A test that is an xfail would never say what it wants timed.
        settings = validate(config).without_known_faults()
        config.stash[SETTINGS] = replace(settings, specs=[spec_on(spec, self._build) for spec in settings.specs])

    @pytest.hookimpl(wrapper=True)
    def pytest_collection_modifyitems(self, items: list[pytest.Item]) -> Generator[None, None, None]:
        # A benchmark that the arguments leave out may share its name with one that they choose.
        repeated = repeated_names(filter(is_timed, items))
        yield
        items[:] = [item for item in items if is_timed(item)]
        if self._node_ids is not None:
            items[:] = [item for item in items if item.nodeid in self._node_ids]
        for item in items:
            name, job = qualified(case_name(item.name), file_of(item), repeated), parameter_of(item)
            self.tests[item.nodeid] = Untimed(name, job, "pytest ended before it", Outcome.BROKEN, Record())

    @pytest.hookimpl(tryfirst=True)
    def pytest_moeperf_benchmark(self, item: pytest.Item, job: Job) -> bool:
        item.stash[_TO_TIME] = job
        return True

    @pytest.hookimpl(wrapper=True, tryfirst=True)
    def pytest_runtest_makereport(
        self, item: pytest.Item, call: pytest.CallInfo[None]
    ) -> Generator[None, pytest.TestReport, pytest.TestReport]:
        report = yield
        # A subtest and a teardown have reports of their own, and the first failure stands.
        if (ends_the_test(report) or report.failed) and item.nodeid not in self._failed:
            self.tests[item.nodeid] = self._observation(item, report, call.excinfo.value if call.excinfo else None)
        if report.failed:
            self._failed.add(item.nodeid)
        return report

    def _observation(
        self, item: pytest.Item, report: pytest.TestReport, error: BaseException | None
    ) -> Benchmark | Untimed:
        name, own_job = self.tests[item.nodeid].name, parameter_of(item)
        job, record = item.stash.get(_TO_TIME, None), record_of(item)

        def untimed(reason: str, outcome: Outcome) -> Untimed:
            return Untimed(name, own_job, reason, outcome, record)

        # A strict xfail that passes is reported as a failure without an error.
        if hasattr(report, "wasxfail") or (report.failed and not error):
            return untimed("it is marked as expected to fail", Outcome.REFUSED)
        if job and job.own_batch:
            reason = "it times a function inside pytest, which has no other build; use moe_kernel, with module:function"
            return untimed(reason, Outcome.REFUSED)
        if record.failure is Outcome.STOPPED:
            return untimed(str(error), Outcome.STOPPED)
        if isinstance(error, KernelFailure) and own_job.spec is not NO_KERNEL:
            return Benchmark(name, file_of(item), job or own_job, {"name": item.name}, record, _failed(item, error))
        if report.failed:
            if not isinstance(error, BadInput | KernelFailure):
                self.tracebacks.append(f"{report.longreprtext}\n")
            return untimed(first_line(error), Outcome.BROKEN)
        if job and report.passed:
            return Benchmark(name, file_of(item), job, as_json(describe(item)), record, Result(job, Outcome.CORRECT))
        outcome = Outcome.UNCHECKED if record.could_not_run else Outcome.REFUSED
        return untimed(str(error or "not timed"), outcome)


def _failed(item: pytest.Item, failure: KernelFailure) -> Result:
    """It leaves the tensors of the failing call behind, since it goes to another process."""
    job, running = parameter_of(item), item.stash.get(RUNNING, None)
    last = running.checks[-1] if running and running.checks else Check(job)
    check = Check(job, failure, last.verdicts, last.arithmetic, token_counts=last.token_counts)
    return Result(
        job, Outcome.BROKEN if failure.kind is FailureKind.UNUSABLE else Outcome.WRONG, headline(failure), check
    )
