"""The quick accuracy sweep of one kernel, for `ab`, `bisect` and `tune`. The timed shapes alone miss most faults."""

import os
from collections.abc import Generator, Mapping, Sequence
from dataclasses import dataclass, field, replace

import pytest

from ..core.outcome import Outcome
from ..kernels.spec import KernelSpec
from ..measure.job import NO_KERNEL, Job
from ..measure.pool import WorkerPool
from ..measure.settings import Settings
from ..measure.sweeps import Scope
from ..models.model import Model
from ..plugin.items import ends_the_test, is_ours, parameter_of
from ..plugin.record import Record, first_line, record_of
from ..plugin.settings import SETTINGS
from ..plugin.suite_paths import suite_folder
from .process import PytestRunner

# Hypothesis would write into the user's folder, and its shrinking of a failure takes minutes.
LEFT_OUT = "test_generated.py"
# The project's settings and plugins are for its own tests.
ISOLATED = ("-c", os.devnull, "--noconftest", "--import-mode=importlib", "--disable-plugin-autoload")
PLUGINS = ("-p", "moeperf", "-p", "benchmark")
FAILURES = (Outcome.WRONG, Outcome.BROKEN, Outcome.STOPPED)


@dataclass(frozen=True)
class Swept:
    """What a sweep showed."""

    outcome: Outcome
    """That of the first test which failed. UNCHECKED means that it ran no test, or could not run one that applies."""
    test: str = ""
    reason: str = ""
    passed: tuple[Job, ...] = ()
    unchecked: Mapping[str, str] = field(default_factory=dict)
    """By name, the tests that apply and could not run, each with the reason."""


@dataclass(frozen=True)
class SweptTest:
    name: str
    job: Job
    outcome: Outcome
    reason: str


def quick_sweep(
    spec: KernelSpec, settings: Settings, runner: PytestRunner, pool: WorkerPool, models: tuple[Model, ...] = ()
) -> list[SweptTest]:
    """It stops at the first test that fails. The sweep has its own shapes, unless models are given."""
    folder = suite_folder("correctness")
    arguments = [*ISOLATED, *PLUGINS, "--tb=no", f"--rootdir={folder}", f"--ignore={folder / LEFT_OUT}", str(folder)]
    settings = replace(settings, specs=[spec], dump=None, scope=Scope("quick", settings.scope.seed, models))
    pool.progress.subject = f"the accuracy sweep of {spec.title}"
    return list(runner.run(arguments, _Sweep(settings), pool).tests.values())


def summed_up(tests: Sequence[SweptTest]) -> Swept:
    for test in tests:
        if test.outcome in FAILURES:
            return Swept(test.outcome, test.name, test.reason)
    passed = tuple(test.job for test in tests if test.outcome is Outcome.CORRECT)
    unchecked = {test.name: test.reason for test in tests if test.outcome is Outcome.UNCHECKED}
    if unchecked:
        name, reason = next(iter(unchecked.items()))
        return Swept(Outcome.UNCHECKED, name, reason, passed, unchecked)
    if passed:
        return Swept(Outcome.CORRECT, passed=passed)
    return Swept(Outcome.UNCHECKED, reason=tests[-1].reason if tests else "it has no test for this kernel")


def few_experts(model: Model) -> Model:
    """The model's widths, in a layer that is quick to sweep."""
    top_k = min(model.top_k, 2)
    return replace(model, experts=min(model.experts, 2 * top_k), top_k=top_k, name="")


class _Sweep:
    def __init__(self, settings: Settings) -> None:
        self._settings = settings
        self.tests: dict[str, SweptTest] = {}

    @pytest.hookimpl(wrapper=True, tryfirst=True)
    def pytest_load_initial_conftests(
        self, early_config: pytest.Config, args: list[str]
    ) -> Generator[None, None, None]:
        # PYTEST_ADDOPTS could narrow the sweep.
        args[:] = early_config.invocation_params.args
        early_config.stash[SETTINGS] = self._settings
        yield

    @pytest.hookimpl(trylast=True)
    def pytest_collection_modifyitems(self, items: list[pytest.Item]) -> None:
        items[:] = [item for item in items if is_ours(item) and parameter_of(item).spec is not NO_KERNEL]

    def pytest_collection_finish(self, session: pytest.Session) -> None:
        for item in session.items:
            self.tests[item.nodeid] = SweptTest(item.name, parameter_of(item), Outcome.BROKEN, "pytest ended before it")

    def pytest_collectreport(self, report: pytest.CollectReport) -> None:
        if report.failed:
            raise pytest.UsageError(report.longreprtext)

    @pytest.hookimpl(wrapper=True, tryfirst=True)
    def pytest_runtest_makereport(
        self, item: pytest.Item, call: pytest.CallInfo[None]
    ) -> Generator[None, pytest.TestReport, pytest.TestReport]:
        report = yield
        # A subtest and a teardown have reports of their own, and the first failure stands.
        if (ends_the_test(report) or report.failed) and not item.session.shouldfail:
            record, error = record_of(item), call.excinfo.value if call.excinfo else None
            outcome = _outcome(report, record)
            reason = "" if report.passed else record.wrong or first_line(error)
            self.tests[item.nodeid] = SweptTest(item.name, parameter_of(item), outcome, reason)
            if outcome in FAILURES:
                item.session.shouldfail = "one failure settles it"
        return report


def _outcome(report: pytest.TestReport, record: Record) -> Outcome:
    if report.passed:
        return Outcome.CORRECT
    if report.failed:
        return Outcome.BROKEN if report.when == "teardown" else record.failure or Outcome.BROKEN
    if hasattr(report, "wasxfail"):
        return Outcome.KNOWN_FAULT
    return Outcome.UNCHECKED if record.could_not_run else Outcome.REFUSED
