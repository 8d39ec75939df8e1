"""pytest's own process on the emulated GPU, so that any test may use `device="cuda"`."""

from collections.abc import Generator
from functools import partial
from typing import Any

import pytest
from _pytest.runner import runtestprotocol

from ..core.errors import KernelFailure, NotEmulated
from ..core.hardware import EMULATORS
from ..core.outcome import Ground
from ..emulation.ptx.cards import Card
from ..emulation.ptx.choice import named_card, usual_card
from ..emulation.ptx.configs import ONLY_WHILE_TUNING, ConfigSweep, Launches, with_config
from ..emulation.ptx.coverage import take_lines
from ..emulation.ptx.first_error import first_error
from ..emulation.ptx.gpu import GPU
from ..emulation.ptx.kernel import orders
from ..emulation.ptx.start import pretend
from ..measure.admission import EMULATED, Refusal, blocked_by
from . import options
from .bridge import run_without_timing
from .items import RECORD, ends_the_test, is_ours
from .record import GpuWork, Record, attach, record_of


class EmulatedGpuTests:
    def __init__(self, wanted: tuple[str, ...], seed: int) -> None:
        self._wanted, self._seed = wanted, seed
        self._card, self._sweep, self._work = self._card_for("cuda"), ConfigSweep(), list[GpuWork]()
        self._goes_on, self._failed_an_assertion = True, False
        self._launches = Launches()
        """Those of the test's present phase."""

    def _card_for(self, marker: str) -> Card:
        return named_card(self._wanted) or usual_card(marker)

    def pytest_report_header(self) -> str:
        return f'moeperf: in tests, device="cuda" is an emulated {self._card.name}'

    @pytest.hookimpl(wrapper=True)
    def pytest_make_collect_report(
        self, collector: pytest.Collector
    ) -> Generator[None, pytest.CollectReport, pytest.CollectReport]:
        """A module may use the GPU as it is imported."""
        report = yield
        call = getattr(report, "call", None)
        error = first_error(call.excinfo.value if call and call.excinfo else None)
        if isinstance(error, NotEmulated):
            refusal = blocked_by(error)
            report.outcome, report.longrepr = "skipped", (str(collector.path), 0, refusal.reason)
            attach(Record(outcome="skipped", skip=refusal.reason, ground=refusal.ground), report)
        elif error and not report.failed:
            report.outcome, report.longrepr = "failed", str(error)
        return report

    def pytest_runtest_protocol(self, item: pytest.Item, nextitem: pytest.Item | None) -> bool:
        """A test runs once for each config, with new function fixtures. Its report is that of the last run."""
        item.ihook.pytest_runtest_logstart(nodeid=item.nodeid, location=item.location)
        # A kernel that the test takes from `moe_kernel` has its GPU in its worker.
        is_for_sm100 = item.get_closest_marker("sm100") and "moe_kernel" not in getattr(item, "fixturenames", ())
        self._card = self._card_for("sm100" if is_for_sm100 else "cuda")
        self._sweep, self._work = ConfigSweep(), []
        self._goes_on, self._failed_an_assertion = True, False
        reports = self._run(item, nextitem)
        choices = self._sweep.further_runs()
        while self._goes_on and next(choices, None) is not None:
            item._report_sections.clear()
            reports = self._run(item, nextitem)
        if self._sweep.current.was_tuning and self._failed_an_assertion and any(report.failed for report in reports):
            item._report_sections.clear()
            if all(report.passed for report in self._run(item, nextitem)):
                next(report for report in reports if report.failed).sections.append(("moeperf", ONLY_WHILE_TUNING))
        _tear_down_the_rest(item, nextitem, reports[-1])
        for report in reports:
            item.ihook.pytest_runtest_logreport(report=report)
        item.ihook.pytest_runtest_logfinish(nodeid=item.nodeid, location=item.location)
        return True

    def _run(self, item: pytest.Item, nextitem: pytest.Item | None) -> list[pytest.TestReport]:
        pretend(self._card)
        orders.seed(self._seed)
        item.stash[RECORD] = Record()
        return runtestprotocol(item, log=False, nextitem=nextitem)

    def _watched(self) -> Generator[None, None, None]:
        __tracebackhide__ = True
        try:
            with with_config(self._sweep.choice) as self._launches:
                return (yield)
        finally:
            self._sweep.note(self._launches)

    @pytest.hookimpl(wrapper=True)
    def pytest_fixture_setup(self, fixturedef: pytest.FixtureDef[Any], request: Any) -> Generator[None, object, object]:
        """A fixture that runs an autotuned kernel ends with its test, so that it too runs for each config."""
        __tracebackhide__ = True
        launches = Launches()
        try:
            with with_config(GPU.choice) as launches:
                return (yield)
        finally:
            GPU.note_tunings(launches.tunings)
            if launches.tunings and request.scope != "function":
                request._pyfuncitem.addfinalizer(lambda: fixturedef.finish(request))

    @pytest.hookimpl(wrapper=True)
    def pytest_runtest_teardown(self, item: pytest.Item) -> Generator[None, None, None]:
        """The test may run again, so the fixtures of its class, module and session are hidden from its teardown."""
        __tracebackhide__ = True
        stack = item.session._setupstate.stack
        wider = {node: stack.pop(node) for node in list(stack) if node is not item and self._sweep.total.tunings}
        try:
            return (yield)
        finally:
            stack.update(wider)

    @pytest.hookimpl(wrapper=True)
    def pytest_runtest_setup(self) -> Generator[None, None, None]:
        __tracebackhide__ = True
        return (yield from self._watched())

    @pytest.hookimpl(wrapper=True)
    def pytest_runtest_call(self, item: pytest.Item) -> Generator[None, None, None]:
        __tracebackhide__ = True
        is_timed = not is_ours(item) and run_without_timing(item)
        yield from self._watched()
        if is_timed:
            record, reason = record_of(item), f"not timed: {EMULATED.format('CUDA')}"
            record.refused_timing = True
            if options.keeps_times(item.config):
                pytest.fail(reason, pytrace=False)
            record.skip, record.ground = f"ran, but {reason}", Ground.UNAVAILABLE
            raise pytest.skip.Exception(record.skip, _use_item_location=True)

    @pytest.hookimpl(wrapper=True)
    def pytest_runtest_makereport(
        self, item: pytest.Item, call: pytest.CallInfo[Any]
    ) -> Generator[None, pytest.TestReport, pytest.TestReport]:
        # What a unittest.TestCase raises is kept on its item.
        excinfo = next(iter(getattr(item, "_excinfo", None) or ()), call.excinfo)
        record, raised = record_of(item), excinfo.value if excinfo else None
        first = first_error(raised)
        if isinstance(first, KernelFailure) and first is not raised:
            call.excinfo = pytest.ExceptionInfo.from_exception(first)
        elif raised and first is None and not record.refused_timing:
            # A subtest is reported before its test's phase has ended.
            self._sweep.current.add(Launches(tunings=self._launches.tunings))
            _name_the_configs(raised, self._sweep.current)
            self._failed_an_assertion = isinstance(raised, AssertionError)
        report = yield
        if isinstance(first, NotEmulated):
            _skip(item, report, blocked_by(first))
        if first or (call.excinfo and not record.refused_timing):
            self._goes_on = False
        if ends_the_test(report):
            self._note_work(record)
        elif isinstance(first, NotEmulated):
            attach(Record(outcome="skipped", skip=record.skip, ground=record.ground), report)
        return report

    def _note_work(self, record: Record) -> None:
        own_work = GpuWork.of(self._card, self._sweep.current, take_lines())
        self._work += record.gpu_work
        is_for_a_gpu = any(EMULATORS[marker] == "cuda" for marker in record.hardware)
        if self._sweep.total.count or (is_for_a_gpu and not record.kernel):
            self._work.append(own_work)
        record.gpu_work = list(self._work)


def _tear_down_the_rest(item: pytest.Item, nextitem: pytest.Item | None, teardown: pytest.TestReport) -> None:
    tear_down = partial(item.session._setupstate.teardown_exact, nextitem)
    call = pytest.CallInfo.from_call(tear_down, "teardown", reraise=(pytest.exit.Exception, KeyboardInterrupt))
    if call.excinfo:
        teardown.outcome, teardown.longrepr = "failed", pytest.TestReport.from_item_and_call(item, call).longrepr


def _name_the_configs(error: BaseException, launches: Launches) -> None:
    lines = launches.config_lines()
    if lines and isinstance(error, KernelFailure):
        error.args = ("\n".join([str(error), *lines]),)
    elif lines:
        error.add_note("\n".join(lines))


def _skip(item: pytest.Item, report: pytest.TestReport, refusal: Refusal) -> None:
    """Whatever else came of the test, even an expected failure, may have come from the gap."""
    record = record_of(item)
    record.skip, record.ground, record.refused_timing = refusal.reason, refusal.ground, False
    report.outcome, report.longrepr = "skipped", (str(item.path), (item.location[1] or 0) + 1, refusal.reason)
    vars(report).pop("wasxfail", None)
