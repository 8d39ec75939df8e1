"""The accuracy sweep of one kernel, for the commands. The timed shapes alone miss most faults."""

import os
from collections.abc import Collection, Generator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import NamedTuple

import pytest

from ..core.errors import headline
from ..core.outcome import Outcome
from ..core.text import grouped
from ..kernels.spec import KernelSpec
from ..measure.across_builds import checked_in
from ..measure.checks import Check
from ..measure.job import NO_KERNEL
from ..measure.pool import WorkerPool
from ..measure.settings import Settings
from ..measure.sweeps import Scope
from ..models.model import Model
from ..plugin.items import RUNNING, ends_the_test, is_ours, parameter_of
from ..plugin.record import Record, first_line, record_of
from ..plugin.settings import SETTINGS
from ..plugin.suite_paths import suite_folder
from ..runs.correctness import Checked
from .process import PytestRunner

# Hypothesis would write into the user's folder, and its shrinking of a failure takes minutes.
LEFT_OUT = "test_generated.py"
# The project's settings and plugins are for its own tests.
ISOLATED = ("-c", os.devnull, "--noconftest", "--import-mode=importlib", "--disable-plugin-autoload")
PLUGINS = ("-p", "moeperf", "-p", "benchmark")
NO_VERDICT = (Outcome.BROKEN, Outcome.STOPPED)
FAILURES = (Outcome.WRONG, *NO_VERDICT)


@dataclass(frozen=True)
class Swept:
    """What a sweep showed, for a command that has no baseline."""

    outcome: Outcome
    """That of the first test which failed. UNCHECKED means that it ran no test, or could not run one that applies."""
    test: str = ""
    reason: str = ""
    passed: int = 0
    unchecked: Mapping[str, str] = field(default_factory=dict)
    """By name, the tests that apply and could not run, each with the reason."""


class Key(NamedTuple):
    """It is the same for every build, and for every setting of a kernel."""

    test: str
    case: str = ""
    """It is empty for the test's own case."""


@dataclass(frozen=True)
class SweptTest:
    name: str
    key: Key
    checked: Checked


def sweep(
    spec: KernelSpec,
    scope: Scope,
    settings: Settings,
    runner: PytestRunner,
    pool: WorkerPool,
    *,
    stop_at: Collection[Outcome] = NO_VERDICT,
    only: str = "",
) -> list[SweptTest]:
    """All its tests, or the one that `only` names, as the first part of its key does."""
    folder = suite_folder("correctness")
    arguments = [*ISOLATED, *PLUGINS, "--tb=no", f"--rootdir={folder}", f"--ignore={folder / LEFT_OUT}", str(folder)]
    plugin = _Sweep(replace(settings, specs=[spec], dump=None, scope=scope), stop_at, only)
    return [test for tests in runner.run(arguments, plugin, pool).tests.values() for test in tests]


def quick_sweep(
    spec: KernelSpec, settings: Settings, runner: PytestRunner, pool: WorkerPool, models: tuple[Model, ...] = ()
) -> list[SweptTest]:
    """It stops at the first test that fails. The sweep has its own shapes, unless models are given."""
    pool.progress.subject = f"the accuracy sweep of {spec.title}"
    return sweep(spec, Scope("quick", settings.scope.seed, models), settings, runner, pool, stop_at=FAILURES)


def summed_up(tests: Sequence[SweptTest]) -> Swept:
    for test in tests:
        if test.checked.outcome in FAILURES:
            return Swept(test.checked.outcome, test.name, test.checked.reason)
    passed = sum(test.checked.outcome is Outcome.CORRECT for test in tests)
    unchecked = {test.name: test.checked.reason for test in tests if test.checked.outcome is Outcome.UNCHECKED}
    if unchecked:
        name, reason = next(iter(unchecked.items()))
        return Swept(Outcome.UNCHECKED, name, reason, passed, unchecked)
    if passed:
        return Swept(Outcome.CORRECT, passed=passed)
    return Swept(Outcome.UNCHECKED, reason=tests[-1].checked.reason if tests else "it has no test for this kernel")


def few_experts(model: Model) -> Model:
    """The model's widths, in a layer that is quick to sweep."""
    top_k = min(model.top_k, 2)
    return replace(model, experts=min(model.experts, 2 * top_k), top_k=top_k, name="")


class _Sweep:
    def __init__(self, settings: Settings, stop_at: Collection[Outcome], only: str) -> None:
        self._settings, self._stop_at, self._only = settings, stop_at, only
        self._failed: set[str] = set()
        self.tests: dict[str, list[SweptTest]] = {}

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
        if self._only:
            items[:] = [item for item in items if _key(item).test == self._only]

    def pytest_collection_finish(self, session: pytest.Session) -> None:
        for item in session.items:
            self.tests[item.nodeid] = _results(item, Outcome.BROKEN, "pytest ended before it")

    def pytest_collectreport(self, report: pytest.CollectReport) -> None:
        if report.failed:
            raise pytest.UsageError(report.longreprtext)

    @pytest.hookimpl(wrapper=True, tryfirst=True)
    def pytest_runtest_makereport(
        self, item: pytest.Item, call: pytest.CallInfo[None]
    ) -> Generator[None, pytest.TestReport, pytest.TestReport]:
        report = yield
        # A subtest and a teardown have reports of their own, and the first failure stands.
        if (ends_the_test(report) or report.failed) and item.nodeid not in self._failed:
            record, error = record_of(item), call.excinfo.value if call.excinfo else None
            outcome = _outcome(report, record)
            self.tests[item.nodeid] = _results(item, outcome, record.wrong or first_line(error))
            if outcome in self._stop_at:
                item.session.shouldfail = "one failure settles it"
        if report.failed:
            self._failed.add(item.nodeid)
        return report


def _results(item: pytest.Item, outcome: Outcome, reason: str) -> list[SweptTest]:
    """A test that checks other cases than its own has a result for each, so that one fault does not hide another."""
    running = item.stash.get(RUNNING, None)
    checks: list[Check] = running.checks if running else []
    has_failed = any(check.failure for check in checks)
    is_explained = outcome is (Outcome.WRONG if has_failed else Outcome.CORRECT)
    if not (checks and is_explained):
        return [SweptTest(item.name, _key(item), Checked(outcome, reason))]
    results = []
    for case, its_checks in grouped(checks, lambda check: check.job.case).items():
        failure = its_checks[-1].failure
        checked = checked_in(
            Outcome.WRONG if failure else Outcome.CORRECT, headline(failure) if failure else "", its_checks
        )
        other = "" if case == parameter_of(item).case else str(case)
        results.append(SweptTest(f"{item.name} on {other}" if other else item.name, _key(item, other), checked))
    return results


def _key(item: pytest.Item, case: str = "") -> Key:
    return Key(item.nodeid.replace(f"-{parameter_of(item).spec.title}-", "-", 1), case)


def _outcome(report: pytest.TestReport, record: Record) -> Outcome:
    if report.passed or (report.when == "call" and record.failure is Outcome.FIXED):
        return Outcome.CORRECT
    if report.failed:
        return Outcome.BROKEN if report.when == "teardown" else record.failure or Outcome.BROKEN
    if hasattr(report, "wasxfail"):
        return Outcome.KNOWN_FAULT
    return Outcome.UNCHECKED if record.could_not_run else Outcome.REFUSED
