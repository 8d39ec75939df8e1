"""The state of a pytest run that has our tests in it, and each test's path through that run."""

import os
import shlex
from collections import Counter
from collections.abc import Generator
from dataclasses import replace
from typing import NoReturn

import pytest

from ..endings import interrupt_when_told_to_end
from ..errors import BadInput, KernelFailure, headline
from ..kernels.registry import registered
from ..ops import Case, operation_of
from ..progress import ProgressLine
from ..runner.admission import Ground, Refusal, why_not_projected, why_not_run
from ..runner.faults import KnownFault
from ..runner.job import Job, ranking_group
from ..runner.plan import Planner
from ..runner.pool import WorkerPool
from ..runner.timing import Timing
from ..runner.trial import Trial
from ..text import first_few
from . import options
from .bridge import install_clock
from .collector import ResultCollector
from .failures import Examiner
from .header import header
from .items import COLLECTOR, SESSION, is_ours, is_timed, parameter_of
from .missing import needless_skips
from .record import Shape, record_of
from .requirements import missing_hardware
from .saving import RunSaver
from .settings import Settings, settings_of
from .tables import TableTimer

SHARED_CORES = "xdist's workers share cores, so their times would mean nothing; run benchmarks without -n"
EMULATED = "AMX is emulated, so a time would mean nothing"
INTERPRETED = "it runs under an interpreter, so a time would mean nothing"
WANTS_TIMES = ("benchmark_save", "benchmark_autosave", "benchmark_json", "benchmark_compare", "benchmark_histogram")


def session_of(config: pytest.Config) -> "Session":
    if not config.pluginmanager.has_plugin(SESSION):
        config.pluginmanager.register(Session(config, settings_of(config)), SESSION)
    return config.pluginmanager.get_plugin(SESSION)  # type: ignore[return-value]


class Session:
    def __init__(self, config: pytest.Config, settings: Settings) -> None:
        self.config, self.settings = config, settings
        threads, own_models = settings.process.threads.count, bool(settings.scope.models)
        self.planner = Planner(settings.specs, settings.formats, settings.budget, threads, own_models)
        self.progress = ProgressLine(self._show_progress)
        self.pool = WorkerPool(self.progress)
        self.trial: Trial | None = None
        """The current test's kernel on its case."""
        self.repeated_names: set[str] = set()
        self._timing: Timing | None = None
        self._untimed: str | None = None
        """Why the current test may be checked but not timed."""
        self._saver: RunSaver | None = None
        self._without_cases: list[str] = []
        self._tables: TableTimer | None = None
        self._examiner = Examiner(settings, is_shown=config.getoption("tbstyle", None) != "no")

    @pytest.hookimpl(wrapper=True)
    def pytest_collection_modifyitems(self, items: list[pytest.Item]) -> Generator[None, None, None]:
        empty = {item: item.name.partition("[")[0] for item in items if is_ours(item) and not parameter_of(item)}
        items[:] = [item for item in items if item not in empty]
        self._without_cases = list(dict.fromkeys(empty.values()))
        benchmarks = list(filter(is_timed, items))
        self.repeated_names = {name for name, count in Counter(item.name for item in benchmarks).items() if count > 1}
        yield
        if not self.config.option.collectonly and (dropped := {*needless_skips(items, self.pool, self.planner.budget)}):
            self.config.hook.pytest_deselected(items=[item for item in items if item in dropped])
            items[:] = [item for item in items if item not in dropped]

    @pytest.hookimpl(tryfirst=True)
    def pytest_collection_finish(self, session: pytest.Session) -> None:
        untimed = self.config.option.collectonly or self._under_xdist or self.settings.process.emulated
        if not untimed and any(map(is_timed, session.items)):
            self._saver = RunSaver(self.config, self.settings, self.repeated_names, [*filter(is_timed, session.items)])
            self.config.pluginmanager.register(self._saver)
            benchmarks = self.expected_to_run(list(filter(is_timed, session.items)))
            self._tables, self.progress.total = (
                TableTimer(benchmarks, self.settings, self._rival_trial),
                len(benchmarks),
            )
            self.config.add_cleanup(interrupt_when_told_to_end())

    def expected_to_run(self, items: list[pytest.Item]) -> list[pytest.Item]:
        unskipped = (item for item in items if not item.get_closest_marker("skip"))
        return [item for item in unskipped if not why_not_run(parameter_of(item), self.planner.budget)]

    def pytest_report_collectionfinish(self, items: list[pytest.Item]) -> list[str]:
        if self.config.option.collectonly or self.config.option.no_header:
            return []
        jobs = [parameter_of(item) for item in items if is_ours(item) and not item.get_closest_marker("skip")]
        lines = list(header(self.settings, self.pool, jobs)) if any(map(is_ours, items)) else []
        if self._without_cases:
            lines.append(f"these kernels, formats and sweep leave no case for {first_few(self._without_cases)}")
        return [f"moeperf: {line}" for line in lines]

    @pytest.hookimpl(tryfirst=True)
    def pytest_runtest_setup(self, item: pytest.Item) -> None:
        self.trial = self._timing = None
        self._untimed = SHARED_CORES if self._under_xdist else EMULATED if self.settings.process.emulated else None
        if self._tables:
            self._tables.begin(item)
        if is_timed(item):
            record_of(item).timed = True
            install_clock(item)
        if is_ours(item) and not item.get_closest_marker("skip"):
            job, record = parameter_of(item), record_of(item)
            record.kernel, record.op, record.format = job.spec.name if job.spec else "", job.case.op, job.case.format
            self.progress.subject = ranking_group(job) if is_timed(item) else job.label

    def job_of(self, item: pytest.Item) -> Job:
        job: Job = parameter_of(item)
        return job

    def admit(self, item: pytest.Item) -> Case:
        """Skip the test if anything stands in its way. Nothing has been allocated for it yet."""
        job = self.job_of(item)
        if refusal := why_not_run(job, self.planner.budget, self.pool):
            if job.spec and job.spec.adapter.optional and isinstance(self.pool.library(job), str):
                record_of(item).hardware = []
            _skip(item, refusal)
        if job.spec:
            self.trial, record = Trial(job.spec, job.case, self.pool), record_of(item)
            record.listed_faults = [fault.description for fault in self.trial.listed_faults(self.settings.faults)]
            if faults := self.trial.known_faults(self.settings.faults):
                item.add_marker(pytest.mark.xfail(reason=_noted(item, faults), raises=KernelFailure, strict=True))
        self.pool.release_for(job.case)
        return job.case

    def trial_for(self, item: pytest.Item) -> Trial:
        if self.trial is None:
            raise BadInput(f"{item.name} must name moe_kernel among its arguments, so that it is run for each kernel")
        return self.trial

    def twin_for(self, item: pytest.Item) -> Trial:
        trial = self.trial_for(item)
        name, candidates = trial.spec.adapter.twin, (*self.settings.specs, *map(self.settings.configured, registered()))
        spec = next((each for each in candidates if (each.name, each.adapter.operation) == (name, trial.case.op)), None)
        if spec is None:
            _skip(item, Refusal(Ground.UNAVAILABLE, f"its twin {name} is not among the kernels"))
        twin = Trial(spec, trial.case, self.pool)
        if refusal := twin.why_not_run(self.planner.budget):
            _skip(item, replace(refusal, reason=f"its twin {name}: {refusal.reason}"))
        return twin

    def benchmark(self, item: pytest.Item, trial: Trial) -> None:
        if self._timing:
            raise BadInput("moe_benchmark can be called only once in a test")
        self._untimed = self._untimed or _why_untimed(trial)
        if not self._tables or self._untimed or self._disabled or trial.known_faults(self.settings.faults):
            trial.check()
        else:
            timing = self._tables.time(item, self.faithful(item, trial))
            if refusal := why_not_projected(timing.row):
                _skip(item, refusal)
            self._timing = timing

    def faithful(self, item: pytest.Item, trial: Trial) -> Trial:
        """`moe_kernel.on` plans for checking, which may drop experts without keeping their load. A time needs more."""
        plan = trial.case.plan
        if plan.stand_in or not plan.resident_experts or trial.job == parameter_of(item):
            return trial
        trial = replace(trial, case=self.planner.size(trial.job, timed=True).case)
        if refusal := trial.why_not_run(self.planner.budget):
            _skip(item, refusal)
        return trial

    def _rival_trial(self, item: pytest.Item) -> Trial | None:
        """A trial for a later test, if that test is sure to want one. A test with a condition is timed by itself."""
        job = parameter_of(item)
        if (
            not job.spec
            or missing_hardware(item)
            or any(marker.name in ("skipif", "xfail") for marker in item.iter_markers())
        ):
            return None
        trial = Trial(job.spec, job.case, self.pool)
        try:
            refused = trial.why_not_run(self.planner.budget) or _why_untimed(trial)
            return None if refused or trial.known_faults(self.settings.faults) else trial
        except KernelFailure:
            # Its own test reports that the library is broken.
            return None

    @pytest.hookimpl(wrapper=True)
    def pytest_runtest_call(self, item: pytest.Item) -> Generator[None, None, None]:
        __tracebackhide__ = True
        try:
            yield
        except KernelFailure:
            # A test that cuts its batch may meet a known fault that its case does not have.
            if (trial := self.trial) and not record_of(item).faults:
                counts, faults = {trial.case.tokens, *trial.token_counts}, self.settings.faults
                met = [fault for count in counts for fault in trial.known_faults(faults, count, possible=True)]
                if met:
                    pytest.xfail(_noted(item, met))
            raise
        if self._saver and self._timing:
            self._saver.add(item, getattr(item, "funcargs")["benchmark"], self._timing)  # noqa: B009
        elif is_timed(item) and self._untimed and not self._disabled:
            record_of(item).refused_timing = True
            if self.settings.baseline or any(map(self.config.getoption, WANTS_TIMES)):
                pytest.fail(f"not timed: {self._untimed}", pytrace=False)
            _skip(item, Refusal(Ground.UNAVAILABLE, f"checked, but not timed: {self._untimed}"))

    @pytest.hookimpl(wrapper=True)
    def pytest_runtest_makereport(
        self, item: pytest.Item, call: pytest.CallInfo[None]
    ) -> Generator[None, pytest.TestReport, pytest.TestReport]:
        report = yield
        if not is_ours(item) or report.when == "teardown" or (report.when == "setup" and report.passed):
            return report
        if self.trial:
            _note_findings(item, self.trial)
            # A test may skip because `moe_kernel.on` avoids a known fault, for which the machine is not to blame.
            if report.skipped and self.trial.known_faults(self.settings.faults, possible=True):
                record_of(item).unsupported |= not record_of(item).skip
        if is_timed(item) and not report.skipped and not self._tables:
            self.progress.advance(1)
        error, output = (
            call.excinfo and call.excinfo.value,
            (self.trial.output if self.trial else "") + self.pool.take_output(),
        )
        if report.failed and isinstance(error, KernelFailure | BadInput):
            report.longrepr = "\n".join([str(error), *self._examined(item, error)]) + self.rerun_advice(item)
        if report.failed and isinstance(error, KernelFailure):
            record_of(item).wrong = headline(error)
        if self._saver and is_timed(item) and not record_of(item).row:
            if report.failed:
                self._saver.add_failure(item, record_of(item).wrong or f"the test failed: {_first_line(error)}")
            elif report.skipped:
                self._saver.add_skip(item, getattr(report, "wasxfail", "") or _first_line(error))
        if report.failed and output:
            report.sections.append(("Captured worker output", output))
        return report

    def _examined(self, item: pytest.Item, error: Exception) -> list[str]:
        if not (self.trial and self.trial.failures and isinstance(error, KernelFailure)):
            return []
        record_of(item).cause, lines = self._examiner.examine(self.trial.failures.pop(), str(error))
        # What the probes printed is no part of the failure.
        self.pool.take_output()
        return lines

    def pytest_sessionfinish(self) -> None:
        if self.settings.launchers:
            self.pool.close()
        collector: ResultCollector = self.config.pluginmanager.getplugin(COLLECTOR)
        collector.problems += [f"{name} exited with status {code}" for name, code, _ in self.pool.launchers() if code]

    def pytest_terminal_summary(self, terminalreporter: pytest.TerminalReporter) -> None:
        for launcher, _, output in self.pool.launchers():
            if output:
                terminalreporter.write_sep("=", f"moeperf: output of {launcher}")
                terminalreporter.write_line(output)

    def pytest_unconfigure(self) -> None:
        self.pool.close()

    @property
    def _under_xdist(self) -> bool:
        return "PYTEST_XDIST_WORKER" in os.environ or self.config.getoption("dist", "no") != "no"

    @property
    def _disabled(self) -> bool:
        return bool(self.config.option.benchmark_disable and not self.config.option.benchmark_enable)

    def rerun_advice(self, item: pytest.Item) -> str:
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
    record.skip, record.unsupported = refusal.reason, refusal.ground is not Ground.UNAVAILABLE
    pytest.skip(refusal.reason)


def _why_untimed(trial: Trial) -> str | None:
    return INTERPRETED if trial.spec.adapter.interpreted() else EMULATED if trial.emulated else None


def _first_line(error: BaseException | None) -> str:
    return str(error or "it passed, and was expected to fail").partition("\n")[0] or type(error).__name__


def _noted(item: pytest.Item, faults: list[KnownFault]) -> str:
    """Put the faults in the test's record, and return them as a reason."""
    record_of(item).faults = list(dict.fromkeys(fault.description for fault in faults))
    return f"known fault: {'; '.join(record_of(item).faults)}"


def _note_findings(item: pytest.Item, trial: Trial) -> None:
    record = record_of(item)
    record.build, record.isas, record.tiles = trial.library.build, sorted(trial.isas), dict(trial.tiles)
    record.emulated = trial.emulated
    if trial.isas and operation_of(trial.case).computes:
        record.arithmetics = sorted(trial.arithmetics)
    case = trial.failures[-1].trial.case if trial.failures else trial.case
    if trial.failures or (trial.token_counts == {case.tokens} and trial.verdicts):
        sizes = (case.experts, case.top_k, case.hidden, case.intermediate, case.tokens)
        record.shape = Shape(case.format, *sizes, case.variations)
    if verdicts := trial.verdicts:
        record.rel_error = max(verdict.rel_error for verdict in verdicts)
        record.share_of_limit = max(verdict.share_of_limit for verdict in verdicts)
        record.quantization_error = verdicts[-1].quantization_error
        if verdicts[-1].l1_errors and not trial.case.sub_pools:
            record.pattern = str(trial.case.model), trial.case.weights, verdicts[-1].l1_errors
