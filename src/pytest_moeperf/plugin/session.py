"""The state of a pytest run that has our tests in it, and each test's path through that run."""

import os
import shlex
import time
from collections import Counter
from collections.abc import Generator
from dataclasses import replace
from typing import NoReturn

import pytest

from ..errors import BadInput, KernelFailure, headline
from ..kernels.registry import registered
from ..ops import Case
from ..runner.admission import Ground, Refusal, why_not_run
from ..runner.faults import KnownFault
from ..runner.job import Job
from ..runner.plan import Planner
from ..runner.pool import WorkerPool
from ..runner.timing import Limits, Timing, check_and_time
from ..runner.trial import Trial
from ..text import first_few
from . import options
from .bridge import benchmark_option, install_clock
from .header import header
from .items import SESSION, is_ours, is_timed, parameter_of
from .record import record_of
from .saving import RunSaver
from .settings import Settings, settings_of

PROGRESS_SECONDS = 10
SHARED_CORES = "xdist's workers share cores, so their times would mean nothing; run benchmarks without -n"
WANTS_TIMES = ("benchmark_save", "benchmark_autosave", "benchmark_json", "benchmark_compare", "benchmark_histogram")


def session_of(config: pytest.Config) -> "Session":
    if not config.pluginmanager.has_plugin(SESSION):
        config.pluginmanager.register(Session(config, settings_of(config)), SESSION)
    return config.pluginmanager.get_plugin(SESSION)  # type: ignore[return-value]


class Session:
    def __init__(self, config: pytest.Config, settings: Settings) -> None:
        self.config, self.settings = config, settings
        self.planner = Planner(settings.specs, settings.formats, settings.budget)
        self.pool = WorkerPool(self._progress)
        self.trial: Trial | None = None
        """The current test's kernel on its case."""
        self.repeated_names: set[str] = set()
        self._timing: Timing | None = None
        self._saver: RunSaver | None = None
        self._without_cases: list[str] = []
        self._label, self._quiet_since = "", time.monotonic()

    @pytest.hookimpl(tryfirst=True)
    def pytest_collection_modifyitems(self, items: list[pytest.Item]) -> None:
        empty = {item: item.name.partition("[")[0] for item in items if is_ours(item) and not parameter_of(item)}
        items[:] = [item for item in items if item not in empty]
        self._without_cases = list(dict.fromkeys(empty.values()))
        benchmarks = list(filter(is_timed, items))
        self.repeated_names = {name for name, count in Counter(item.name for item in benchmarks).items() if count > 1}

    @pytest.hookimpl(tryfirst=True)
    def pytest_collection_finish(self, session: pytest.Session) -> None:
        if not (self.config.option.collectonly or self._under_xdist) and any(map(is_timed, session.items)):
            self._saver = RunSaver(self.config, self.settings, self.repeated_names)
            self.config.pluginmanager.register(self._saver)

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
        if is_timed(item):
            record_of(item).timed = True
            install_clock(item)
        if is_ours(item) and not item.get_closest_marker("skip"):
            job, record = parameter_of(item), record_of(item)
            record.kernel, record.op, record.format = job.spec.name if job.spec else "", job.case.op, job.case.format
            self._label, self._quiet_since = job.label, time.monotonic()

    def admit(self, item: pytest.Item) -> Case:
        """Skip the test if anything stands in its way. Nothing has been allocated for it yet."""
        job: Job = parameter_of(item)
        if refusal := why_not_run(job, self.planner.budget, self.pool):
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
        if not self._saver or self._disabled or trial.known_faults(self.settings.faults):
            trial.check()
            return
        (result,) = check_and_time([trial], _limits(item))
        if isinstance(result, KernelFailure):
            raise result
        self._timing = result

    @pytest.hookimpl(wrapper=True)
    def pytest_runtest_call(self, item: pytest.Item) -> Generator[None, None, None]:
        __tracebackhide__ = True
        try:
            yield
        except KernelFailure:
            # A test that cuts its batch may meet a known fault that its case does not have.
            if (trial := self.trial) and not record_of(item).faults:
                met = [
                    fault for count in trial.token_counts for fault in trial.known_faults(self.settings.faults, count)
                ]
                if met:
                    pytest.xfail(_noted(item, met))
            raise
        if self._saver and self._timing:
            self._saver.add(item, getattr(item, "funcargs")["benchmark"], self._timing)  # noqa: B009
        elif is_timed(item) and self._under_xdist and not self._disabled:
            if self.settings.baseline or any(map(self.config.getoption, WANTS_TIMES)):
                pytest.fail(f"not timed: {SHARED_CORES}", pytrace=False)
            _skip(item, Refusal(Ground.UNAVAILABLE, f"checked, but not timed: {SHARED_CORES}"))

    @pytest.hookimpl(wrapper=True)
    def pytest_runtest_makereport(
        self, item: pytest.Item, call: pytest.CallInfo[None]
    ) -> Generator[None, pytest.TestReport, pytest.TestReport]:
        report = yield
        if not is_ours(item) or report.when == "teardown" or (report.when == "setup" and report.passed):
            return report
        if self.trial:
            _note_findings(item, self.trial)
        error, output = call.excinfo and call.excinfo.value, self.pool.take_output()
        if report.failed and isinstance(error, KernelFailure | BadInput):
            report.longrepr = f"{error}\n\nRerun: {self._rerun_command(item)}"
        if report.failed and isinstance(error, KernelFailure):
            record_of(item).wrong = headline(error)
            if self._saver and is_timed(item):
                self._saver.add_failure(item, headline(error))
        if report.failed and output:
            report.sections.append(("Captured worker output", output))
        return report

    def pytest_unconfigure(self) -> None:
        self.pool.close()

    @property
    def _under_xdist(self) -> bool:
        return "PYTEST_XDIST_WORKER" in os.environ or self.config.getoption("dist", "no") != "no"

    @property
    def _disabled(self) -> bool:
        return bool(self.config.option.benchmark_disable and not self.config.option.benchmark_enable)

    def _rerun_command(self, item: pytest.Item) -> str:
        here = self.config.invocation_params.dir
        path = item.path.relative_to(here) if item.path.is_relative_to(here) else item.path
        runxfail = ["--runxfail"] if record_of(item).faults and self.config.option.runxfail else []
        return shlex.join(
            ["pytest", f"{path}::{item.nodeid.partition('::')[2]}", *options.as_given(self.config), *runxfail]
        )

    def _progress(self, doing: str) -> None:
        if time.monotonic() - self._quiet_since < PROGRESS_SECONDS:
            return
        self._quiet_since = time.monotonic()
        terminal, capture = map(self.config.pluginmanager.get_plugin, ("terminalreporter", "capturemanager"))
        if terminal and capture:
            with capture.global_and_fixture_disabled():
                terminal.write(f"\n  {self._label}: {doing} ", flush=True)


def _limits(item: pytest.Item) -> Limits:
    return Limits(
        max_time=float(benchmark_option(item, "max_time")),
        min_rounds=benchmark_option(item, "min_rounds"),
        precision=float(benchmark_option(item, "precision") or 0),
        confidence=float(benchmark_option(item, "confidence")),
        warmup_iterations=benchmark_option(item, "warmup_iterations") if benchmark_option(item, "warmup") else 0,
        disable_gc=benchmark_option(item, "disable_gc"),
    )


def _skip(item: pytest.Item, refusal: Refusal) -> NoReturn:
    record = record_of(item)
    record.skip, record.unsupported = refusal.reason, refusal.ground is not Ground.UNAVAILABLE
    pytest.skip(refusal.reason)


def _noted(item: pytest.Item, faults: list[KnownFault]) -> str:
    """Put the faults in the test's record, and return them as a reason."""
    record_of(item).faults = list(dict.fromkeys(fault.description for fault in faults))
    return f"known fault: {'; '.join(record_of(item).faults)}"


def _note_findings(item: pytest.Item, trial: Trial) -> None:
    record = record_of(item)
    record.build, record.isas = trial.library.build, sorted(trial.isas)
    if verdicts := trial.verdicts:
        record.rel_error = max(verdict.rel_error for verdict in verdicts)
        record.share_of_limit = max(verdict.share_of_limit for verdict in verdicts)
        record.quantization_error = verdicts[-1].quantization_error
        if verdicts[-1].l1_errors:
            record.pattern = str(trial.case.model), trial.case.weights, verdicts[-1].l1_errors
