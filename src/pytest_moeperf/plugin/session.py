"""A pytest run that has our tests in it: its workers, its tables, and the hooks around each test."""

import os
from collections.abc import Generator
from dataclasses import replace

import pytest

from ..core.errors import CouldNotRun, KernelFailure, NotEmulated
from ..core.machine import parallel_runs
from ..core.outcome import Ground
from ..core.progress import ProgressLine
from ..core.signals import interrupt_when_told_to_end
from ..core.text import first_few
from ..measure.admission import EMULATED, Refusal, blocked_by, why_not_timed
from ..measure.counting import count
from ..measure.job import NO_KERNEL, Job
from ..measure.pool import WorkerPool
from ..measure.settings import Settings
from ..runs.saved import case_name
from . import options
from .bridge import install_clock
from .failures import Examiner
from .header import header
from .items import LAUNCHED, RUNNING, SESSION, ends_the_test, file_of, is_ours, is_timed, parameter_of
from .known_faults import as_heeded
from .old_json import clear_old_json
from .parametrize import needless_skips, runnable_checks
from .record import note_checks
from .running_test import RunningTest
from .saving import RunSaver
from .settings import settings_of
from .suite_paths import is_in_suite
from .tables import TableTimer
from .weight_groups import Lookahead, sharing_weights

SHARED_CORES = "xdist's workers share cores, so their times would mean nothing; run benchmarks without -n"


def session_of(config: pytest.Config) -> "Session":
    if not config.pluginmanager.has_plugin(SESSION):
        config.pluginmanager.register(Session(config, settings_of(config)), SESSION)
    return config.pluginmanager.get_plugin(SESSION)  # type: ignore[return-value]


class Session:
    def __init__(self, config: pytest.Config, settings: Settings) -> None:
        self.config, self.settings = config, settings
        self.pool = WorkerPool(ProgressLine(self._show_progress))
        self._settings_for_own_tests = replace(settings, scope=replace(settings.scope, own_test=True))
        self._examiner = Examiner(config, settings, self.pool)
        self._why_nothing_is_timed = _why_nothing_is_timed(config, settings)
        self._timing_is_disabled = config.option.benchmark_disable and not config.option.benchmark_enable
        self._without_cases: list[str] = []
        self._all_benchmarks: list[pytest.Item] = []
        self._saver: RunSaver | None = None
        self._tables: TableTimer | None = None
        clear_old_json(config)

    @pytest.hookimpl(wrapper=True)
    def pytest_collection_modifyitems(self, items: list[pytest.Item]) -> Generator[None, None, None]:
        empty = {item: item.name.partition("[")[0] for item in items if is_ours(item) and not parameter_of(item)}
        items[:] = sharing_weights([item for item in items if item not in empty])
        if empty:
            # pytest has counted the placeholders already, and its header would call them selected.
            self.config.hook.pytest_deselected(items=list(empty))
        self._without_cases = list(dict.fromkeys(empty.values()))
        self._all_benchmarks = list(filter(is_timed, items))
        yield
        if self.config.option.collectonly:
            return
        checks = runnable_checks(items, self.settings)
        needless = set(needless_skips(checks, self.pool))
        if needless:
            self.config.hook.pytest_deselected(items=[item for item in items if item in needless])
            items[:] = [item for item in items if item not in needless]
        # xdist leaves no core idle, and a worker of its does not know which tests it will get.
        if parallel_runs() == 1:
            remaining = {item: job for item, job in checks.items() if item not in needless}
            self.config.pluginmanager.register(Lookahead(remaining, self.pool.inputs))

    @pytest.hookimpl(tryfirst=True)
    def pytest_collection_finish(self, session: pytest.Session) -> None:
        benchmarks = list(filter(is_timed, session.items))
        if not benchmarks or self.config.option.collectonly or _is_parallel(self.config):
            return
        saves_counts = any(parameter_of(item).is_counted for item in benchmarks) and not options.needs_times(
            self.config
        )
        if saves_counts or not self._why_nothing_is_timed:
            self._saver = RunSaver(self.config, self._all_benchmarks, benchmarks)
            self.config.pluginmanager.register(self._saver)
            self.config.add_cleanup(interrupt_when_told_to_end())
        if not self._why_nothing_is_timed:
            self._tables = TableTimer(benchmarks, as_heeded(self.settings, self.config), self.pool)
            self.config.pluginmanager.register(self._tables)

    def pytest_report_collectionfinish(self, items: list[pytest.Item]) -> list[str]:
        if self.config.option.collectonly or self.config.option.no_header:
            return []
        jobs = [parameter_of(item) for item in items if is_ours(item) and not item.get_closest_marker("skip")]
        lines = list(header(self.settings, self.pool, jobs)) if any(map(is_ours, items)) else []
        if self._without_cases and not lines:
            lines.append(f"these kernels, formats and options leave no case for {first_few(self._without_cases)}")
        return [f"moeperf: {line}" for line in lines]

    @pytest.hookimpl(wrapper=True)
    def pytest_runtest_protocol(self, item: pytest.Item) -> Generator[None, object, object]:
        try:
            return (yield)
        finally:
            # A failed check holds its tensors, and pytest keeps every item to the end.
            item.stash[RUNNING] = None

    @pytest.hookimpl(tryfirst=True)
    def pytest_runtest_setup(self, item: pytest.Item) -> None:
        if not is_ours(item):
            return
        settings = self.settings if is_in_suite(item.path) else self._settings_for_own_tests
        test = item.stash[RUNNING] = RunningTest(item, settings, self.pool)
        if is_timed(item):
            test.record.timed = True
            install_clock(item)
        if self._tables:
            self._tables.begin(item)
        if not item.get_closest_marker("skip"):
            job, record = test.job, test.record
            record.kernel, record.op, record.format = job.spec.name, job.case.op, job.case.shown_format or "-"
            self.pool.progress.subject = job.table if is_timed(item) else job.case.true_label(job.spec.title)

    def pytest_moeperf_benchmark(self, item: pytest.Item, job: Job) -> bool:
        test: RunningTest = item.stash[RUNNING]
        refusal = why_not_timed(job, self.pool)
        test.why_not_timed = self._why_nothing_is_timed or (refusal.reason if refusal else None)
        if self._tables and not (test.why_not_timed or self._timing_is_disabled):
            test.take(self._tables.time(item, job))
        elif job.is_counted and not self._timing_is_disabled:
            test.take(count(job, self.settings, self.pool))
        else:
            test.check(job)
        return True

    @pytest.hookimpl(wrapper=True)
    def pytest_runtest_call(self, item: pytest.Item) -> Generator[None, None, None]:
        __tracebackhide__ = True
        test: RunningTest | None = item.stash.get(RUNNING, None)
        if test is None:
            return (yield)
        try:
            yield
        except (NotEmulated, CouldNotRun) as error:
            test.skip(blocked_by(error))
        except KernelFailure as failure:
            test.conclude(failure)
            raise
        test.conclude(None)
        return self._keep_time(test)

    def _keep_time(self, test: RunningTest) -> None:
        if self._saver and test.timing:
            self._saver.add(test.item, test.timing)
        elif test.counted and (self._saver or not options.keeps_times(self.config)):
            test.record.counted = replace(test.counted, name=case_name(test.item.name), test_file=file_of(test.item))
            if self._saver:
                self._saver.add_counted(test.record.counted)
        elif test.why_not_timed and not self._timing_is_disabled:
            test.record.refused_timing = True
            if options.keeps_times(self.config):
                pytest.fail(f"not timed: {test.why_not_timed}", pytrace=False)
            test.skip(Refusal(Ground.UNAVAILABLE, f"checked, but not timed: {test.why_not_timed}"))

    @pytest.hookimpl(wrapper=True)
    def pytest_runtest_makereport(
        self, item: pytest.Item, call: pytest.CallInfo[None]
    ) -> Generator[None, pytest.TestReport, pytest.TestReport]:
        report = yield
        if not (is_ours(item) and ends_the_test(report)):
            return report
        # A skip marker ends a test before our own set-up.
        test: RunningTest = item.stash.get(RUNNING, None) or RunningTest(item, self.settings, self.pool)
        error = call.excinfo.value if call.excinfo else None
        if test.expected and test.job.spec is not NO_KERNEL:
            note_checks(test.record, test.job, test.checks, self.pool)
            # A test may skip because `moe_kernel.on` avoids a known fault, for which the machine is not to blame.
            if report.skipped and test.expected.faults and not test.record.skip:
                test.record.ground = Ground.UNSUPPORTED
        if report.failed:
            self._examiner.explain(test, report, error)
        # What the workers printed during this test must not be shown with a later one.
        self.pool.take_output()
        if self._saver and is_timed(item) and not report.passed:
            self._saver.add_untimed(item, report, error)
        return report

    def pytest_sessionfinish(self) -> None:
        if self.settings.launchers:
            self.pool.close()
        self.config.stash[LAUNCHED].extend(self.pool.launchers())

    def pytest_terminal_summary(self, terminalreporter: pytest.TerminalReporter) -> None:
        for line in self.pool.retried:
            terminalreporter.write_line(f"moeperf: {line}")

    def pytest_unconfigure(self) -> None:
        self.pool.close()

    def _show_progress(self, line: str) -> None:
        terminal, capture = map(self.config.pluginmanager.get_plugin, ("terminalreporter", "capturemanager"))
        if terminal and capture:
            with capture.global_and_fixture_disabled():
                terminal.write(f"\n  {line[:116]} ", flush=True)


def _is_parallel(config: pytest.Config) -> bool:
    # pytest-benchmark goes by this variable too, and then refuses to take times.
    return "PYTEST_XDIST_WORKER" in os.environ or config.getoption("dist", "no") != "no"


def _why_nothing_is_timed(config: pytest.Config, settings: Settings) -> str | None:
    if _is_parallel(config):
        return SHARED_CORES
    return EMULATED.format(settings.emulated[0].upper()) if settings.emulated else None
