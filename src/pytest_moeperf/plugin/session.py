"""The state of a pytest run that has our tests in it, and each test's path through that run."""

import os
import shlex
from collections.abc import Generator
from dataclasses import replace
from typing import NoReturn

import pytest

from ..core.errors import BadInput, CouldNotRun, KernelFailure, NotEmulated, by_machine, exhaustion, headline
from ..core.outcome import Ground, Outcome
from ..core.progress import ProgressLine
from ..core.signals import interrupt_when_told_to_end
from ..core.text import first_few
from ..measure.admission import EMULATED, Refusal, blocked_by, why_not_timed
from ..measure.checks import Check, whole_test
from ..measure.handles import KernelHandle, twin_of
from ..measure.job import NO_KERNEL, Job
from ..measure.pool import WorkerPool
from ..measure.results import Result, Timing, admit, classify
from ..measure.settings import Settings
from . import options
from .blame import says_nothing_about_the_kernel
from .bridge import install_clock
from .failures import Examiner
from .header import header
from .items import FOUND, LAUNCHED, POOL, SESSION, is_ours, is_timed, parameter_of
from .old_json import clear_old_json
from .parametrize import needless_skips
from .record import note_checks, record_of
from .saving import RunSaver
from .settings import settings_of
from .suite_paths import is_in_suite
from .tables import TableTimer

SHARED_CORES = "xdist's workers share cores, so their times would mean nothing; run benchmarks without -n"


def session_of(config: pytest.Config) -> "Session":
    if not config.pluginmanager.has_plugin(SESSION):
        config.pluginmanager.register(Session(config, settings_of(config)), SESSION)
    return config.pluginmanager.get_plugin(SESSION)  # type: ignore[return-value]


class Session:
    def __init__(self, config: pytest.Config, settings: Settings) -> None:
        self.config, self.settings = config, settings
        self._settings_for_own_tests = replace(settings, scope=replace(settings.scope, own_test=True))
        self.pool: WorkerPool = config.stash.get(POOL, None) or WorkerPool(ProgressLine(self._show_progress))
        self._only_finds = FOUND in config.stash
        """A command wants the benchmarks' jobs, and will time them itself."""
        self._examiner = Examiner(settings, self.pool, diagnoses=config.option.tbstyle != "no" and not self._only_finds)
        self._without_cases: list[str] = []
        self._saver: RunSaver | None = None
        clear_old_json(config)
        self._tables: TableTimer | None = None
        self._begin_test()

    def _begin_test(self) -> None:
        self._result: Result | None = None
        """What is known of the current test's job."""
        self._checks: list[Check] = []
        self._advice: list[str] = []
        self._timing: Timing | None = None
        self._untimed = SHARED_CORES if self._under_xdist else None
        """Why the current test may be checked but not timed."""
        if self.settings.emulated and not self._untimed:
            self._untimed = EMULATED.format(self.settings.emulated[0].upper())

    @pytest.hookimpl(wrapper=True)
    def pytest_collection_modifyitems(self, items: list[pytest.Item]) -> Generator[None, None, None]:
        empty = {item: item.name.partition("[")[0] for item in items if is_ours(item) and not parameter_of(item)}
        items[:] = [item for item in items if item not in empty]
        self._without_cases = list(dict.fromkeys(empty.values()))
        self._all_benchmarks = list(filter(is_timed, items))
        yield
        if not self.config.option.collectonly and (dropped := {*needless_skips(items, self.settings, self.pool)}):
            self.config.hook.pytest_deselected(items=[item for item in items if item in dropped])
            items[:] = [item for item in items if item not in dropped]

    @pytest.hookimpl(tryfirst=True)
    def pytest_collection_finish(self, session: pytest.Session) -> None:
        benchmarks = list(filter(is_timed, session.items))
        if benchmarks and not (self.config.option.collectonly or self._untimed or self._only_finds):
            self._saver = RunSaver(self.config, self._all_benchmarks, benchmarks)
            self.config.pluginmanager.register(self._saver)
            self._tables = TableTimer(benchmarks, self.settings, self.pool)
            self.config.add_cleanup(interrupt_when_told_to_end())

    def pytest_report_collectionfinish(self, items: list[pytest.Item]) -> list[str]:
        if self.config.option.collectonly or self.config.option.no_header or self._only_finds:
            return []
        jobs = [parameter_of(item) for item in items if is_ours(item) and not item.get_closest_marker("skip")]
        lines = list(header(self.settings, self.pool, jobs)) if any(map(is_ours, items)) else []
        if self._without_cases and not lines:
            lines.append(f"these kernels, formats and options leave no case for {first_few(self._without_cases)}")
        return [f"moeperf: {line}" for line in lines]

    @pytest.hookimpl(tryfirst=True)
    def pytest_runtest_setup(self, item: pytest.Item) -> None:
        self._begin_test()
        if self._tables:
            self._tables.begin(item)
        if is_timed(item):
            record_of(item).timed = True
            install_clock(item)
        if is_ours(item) and not item.get_closest_marker("skip"):
            job, record = parameter_of(item), record_of(item)
            record.kernel, record.op, record.format = job.spec.name, job.case.op, job.case.format
            self.pool.progress.subject = job.table if is_timed(item) else job.case.true_label(job.spec.title)

    def admit(self, item: pytest.Item) -> Job:
        """Skip the test if anything stands in its way. Nothing has been allocated for it yet."""
        job: Job = parameter_of(item)
        result = admit(job, self._settings_for(item), self.pool)
        if result.refusal:
            if job.spec.adapter.optional and self.pool.lacks_library(job):
                record_of(item).hardware = []
            _skip(item, result.refusal)
        if result.check and result.check.failure:
            raise result.check.failure
        self._result = result
        if result.outcome is Outcome.KNOWN_FAULT:
            record_of(item).faults = [fault.description for fault in result.faults]
        self.pool.release_for(job.case)
        return job

    def kernel_for(self, item: pytest.Item) -> KernelHandle:
        if (job := parameter_of(item)).spec is NO_KERNEL:
            raise BadInput(f"{item.name} must name moe_kernel among its arguments, so that it is run for each kernel")
        return KernelHandle(job, self._settings_for(item), self.pool, self._checks)

    def twin_for(self, item: pytest.Item) -> KernelHandle:
        if isinstance(twin := twin_of(parameter_of(item), self.settings, self.pool), Refusal):
            _skip(item, classify(parameter_of(item), twin, self._settings_for(item), self.pool).refusal or twin)
        return KernelHandle(twin, self.settings, self.pool, [])

    def benchmark(self, item: pytest.Item, job: Job) -> None:
        if self._timing or item in self.config.stash.get(FOUND, {}):
            raise BadInput("moe_benchmark can be called only once in a test")
        if job.case.plan.resident_experts and not job.case.plan.stand_in and job != parameter_of(item):
            # `moe_kernel.on` plans for checking, which drops experts without keeping their load.
            job = self.settings.planner.size(job, timed=True)
        if self._only_finds:
            self.config.stash[FOUND][item] = job
            return
        if refusal := why_not_timed(job, self.pool):
            self._untimed = self._untimed or refusal.reason
        result = self._tables.time(item, job) if self._tables and not (self._untimed or self._disabled) else None
        if result and result.refusal:
            _skip(item, result.refusal)
        if not (result and result.check):
            KernelHandle(job, self.settings, self.pool, self._checks).check()
            return
        self._checks.append(result.check)
        self._timing = result.timing
        if result.check.failure:
            raise result.check.blame

    @pytest.hookimpl(wrapper=True)
    def pytest_runtest_call(self, item: pytest.Item) -> Generator[None, None, None]:
        __tracebackhide__ = True
        try:
            yield
        except (NotEmulated, CouldNotRun) as error:
            _skip(item, blocked_by(error))
        except KernelFailure as failure:
            self._conclude(item, failure)
            raise
        self._conclude(item, None)
        if self._saver and self._timing:
            self._saver.add(item, self._timing)
        elif is_timed(item) and self._untimed and not self._disabled:
            record_of(item).refused_timing = True
            if options.keeps_times(self.config):
                pytest.fail(f"not timed: {self._untimed}", pytrace=False)
            _skip(item, Refusal(Ground.UNAVAILABLE, f"checked, but not timed: {self._untimed}"))

    def _conclude(self, item: pytest.Item, failure: KernelFailure | None) -> None:
        """A known fault is an expected failure, and one that is certain to show must do so."""
        if not (expected := self._result):
            return
        result = classify(expected.job, whole_test(expected.job, failure, self._checks), self.settings, self.pool)
        if result.refusal:
            _skip(item, result.refusal)
        if result.outcome is Outcome.KNOWN_FAULT:
            record_of(item).faults = [fault.description for fault in result.faults]
            if not self.config.option.runxfail:
                # pytest would take a tenth of a second over a traceback that it never shows.
                raise pytest.xfail.Exception(result.reason, pytrace=False) from None
        elif result.outcome is Outcome.WRONG and result.check and result.check.failure and result.faults:
            record_of(item).faults, kind = [], result.check.failure.kind
            self._advice = [f'A known fault is listed for this case, but its `kind` does not include "{kind}".']
        elif not failure and expected.outcome is Outcome.KNOWN_FAULT and not self.config.option.runxfail:
            pytest.fail(f"[XPASS(strict)] {expected.reason}", pytrace=False)

    @pytest.hookimpl(wrapper=True)
    def pytest_runtest_makereport(
        self, item: pytest.Item, call: pytest.CallInfo[None]
    ) -> Generator[None, pytest.TestReport, pytest.TestReport]:
        report = yield
        if not is_ours(item) or report.when == "teardown" or (report.when == "setup" and report.passed):
            return report
        record, error = record_of(item), call.excinfo and call.excinfo.value
        if self._result and self._result.job.spec is not NO_KERNEL:
            note_checks(record, self._result.job, self._checks, self.pool)
            # A test may skip because `moe_kernel.on` avoids a known fault, for which the machine is not to blame.
            if report.skipped and self._result.faults and not record.skip:
                record.ground = Ground.UNSUPPORTED
        output = "".join(each.printed for each in self._checks) + self.pool.take_output()
        if report.failed and output:
            report.sections.append(("Captured worker output", output))
        record.broken = report.failed and not by_machine(error) and says_nothing_about_the_kernel(error)
        if report.failed and by_machine(error):
            record.stopped, cause = True, error if isinstance(error, KernelFailure | BadInput) else exhaustion(error)
            report.longrepr = f"{cause}\nThat shows nothing about the kernel.{self._rerun_advice(item)}"
        elif report.failed and isinstance(error, KernelFailure):
            record.wrong = headline(error)
            record.cause, lines = self._examiner.examine(self._checks)
            report.longrepr = "\n".join([str(error), *lines, *self._advice]) + self._rerun_advice(item)
        elif report.failed and isinstance(error, BadInput):
            report.longrepr = f"{error}{self._rerun_advice(item)}"
        if self._saver and is_timed(item) and not record.row:
            if report.failed and not record.stopped:
                self._saver.add_failure(item, record.wrong or f"the test failed: {_first_line(error)}")
            elif not report.passed:
                self._saver.add_skip(item, getattr(report, "wasxfail", "") or _first_line(error))
        return report

    def pytest_sessionfinish(self) -> None:
        if self.settings.launchers:
            self.pool.close()
        self.config.stash[LAUNCHED].extend(self.pool.launchers())

    def pytest_terminal_summary(self, terminalreporter: pytest.TerminalReporter) -> None:
        for line in () if self._only_finds else self.pool.retried:
            terminalreporter.write_line(f"moeperf: {line}")

    def pytest_unconfigure(self) -> None:
        if POOL not in self.config.stash:
            self.pool.close()

    @property
    def _under_xdist(self) -> bool:
        # pytest-benchmark goes by this variable too, and then refuses to take times.
        return "PYTEST_XDIST_WORKER" in os.environ or self.config.getoption("dist", "no") != "no"

    @property
    def _disabled(self) -> bool:
        return bool(self.config.option.benchmark_disable and not self.config.option.benchmark_enable)

    def _settings_for(self, item: pytest.Item) -> Settings:
        return self.settings if is_in_suite(item.path) else self._settings_for_own_tests

    def _rerun_advice(self, item: pytest.Item) -> str:
        if self._only_finds:
            # A plain pytest command would test the checkout, and not the build that failed.
            return ""
        here = self.config.invocation_params.dir
        path = item.path.relative_to(here) if item.path.is_relative_to(here) else item.path
        runxfail = ["--runxfail"] if record_of(item).faults and self.config.option.runxfail else []
        test = f"{path}::{item.nodeid.partition('::')[2]}"
        return f"\n\nRerun: {shlex.join(['pytest', test, *options.as_given(self.config), *runxfail])}"

    def _show_progress(self, line: str) -> None:
        terminal, capture = map(self.config.pluginmanager.get_plugin, ("terminalreporter", "capturemanager"))
        if terminal and capture:
            with capture.global_and_fixture_disabled():
                terminal.write(f"\n  {line[:116]} ", flush=True)


def _skip(item: pytest.Item, refusal: Refusal) -> NoReturn:
    record = record_of(item)
    record.skip, record.ground = refusal.reason, refusal.ground
    pytest.skip(refusal.reason)


def _first_line(error: BaseException | None) -> str:
    return str(error or "it passed, and was expected to fail").partition("\n")[0] or type(error).__name__
