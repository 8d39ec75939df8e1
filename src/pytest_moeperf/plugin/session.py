"""The state of a pytest session that runs kernels, and each test's path through it."""

import shlex
import time
from collections.abc import Callable
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import NoReturn

import pytest

from ..cases.case import Case
from ..cases.faults import KnownFault
from ..errors import BadInput, KernelFailure
from ..kernels.registry import Adapter, registered
from ..runner.lab import Lab
from ..runner.plan import Planner
from ..runner.stocks import Stocks
from ..runner.timing import Limits, Timing, measure
from ..runner.trial import Obstacle, Trial, planning_obstacle
from . import bridge, options
from .parametrize import job_of
from .settings import settings
from .state import RECORD, Record, is_timed

PROGRESS_SECONDS = 10


class LabSession:
    def __init__(self, config: pytest.Config) -> None:
        self._config = config
        self.settings = settings(config)
        self.planner = Planner(self.settings.adapters, self.settings.formats, self.settings.budget)
        self.lab = Lab(self.settings.workers, Stocks(self.progress), self.progress)
        self.recorder: bridge.Recorder | None = None
        self.measure: Callable[[Trial, Limits], Timing] = measure
        self.after_timing: Callable[[pytest.Item], None] = lambda _: None
        self.without_cases: list[str] = []
        self._trial: Trial | None = None
        self._label = ""
        self._quiet_since = time.monotonic()

    def begin(self, item: pytest.Item) -> None:
        job = job_of(item)
        self._trial = self.recorder = None
        self._label, self._quiet_since = job.label, time.monotonic()
        if job.adapter:
            item.stash[RECORD].update(kernel=job.adapter.name, op=job.case.op, format=job.case.format)
        if is_timed(item):
            item.stash[RECORD]["timed"] = item.name
            bridge.install_clock(item)

    def admit(self, item: pytest.Item) -> Case:
        """Skip the test if anything stands in its way. Nothing has been allocated for it yet."""
        job, record = job_of(item), item.stash[RECORD]
        if job.adapter is None:
            obstacle = planning_obstacle(job, self.planner) or self.lab.short_of_memory(job)
            if obstacle:
                _skip(record, Obstacle(obstacle) if isinstance(obstacle, str) else obstacle)
        else:
            trial = Trial(job.adapter, job.case, self.lab, self.planner, self.settings.faults)
            if obstacle := trial.obstacle():
                _skip(record, obstacle)
            self._trial = trial
            self._expect_faults(item, trial)
        self.lab.release_for(job.case)
        return job.case

    def trial(self, item: pytest.Item) -> Trial:
        if self._trial is None:
            raise BadInput(f"{item.name} must name moe_kernel among its arguments, so that it is run for each kernel")
        return self._trial

    def twin(self, item: pytest.Item) -> Trial:
        trial = self.trial(item)
        named = (trial.adapter.twin, trial.adapter.operation)
        adapter = next((a for a in (*self.settings.adapters, *registered()) if (a.name, a.operation) == named), None)
        if adapter is None:
            _skip(item.stash[RECORD], Obstacle(f"its twin {trial.adapter.twin} is not among the kernels"))
        twin = replace(trial, adapter=adapter, verdicts=[], isas=set())
        if obstacle := twin.obstacle():
            _skip(item.stash[RECORD], replace(obstacle, reason=f"its twin {adapter.name}: {obstacle.reason}"))
        return twin

    def trial_in_pytest(self, adapter: Adapter, case: Case) -> Trial:
        return Trial(adapter, replace(case, draws=1, layers=1), self._lab_in_pytest, self.planner, [])

    @cached_property
    def _lab_in_pytest(self) -> Lab:
        return Lab(replace(self.settings.workers, in_process=True), self.lab.stocks, self.progress)

    def trial_if_any(self) -> Trial | None:
        return self._trial

    def excuse_known_fault(self, item: pytest.Item) -> None:
        """A test that cuts its batch may meet a fault that its case does not have."""
        if self._trial and not item.stash[RECORD]["faults"] and (faults := self._trial.faults_of_cut_batches()):
            item.stash[RECORD]["faults"] = list(dict.fromkeys(fault.description for fault in faults))
            pytest.xfail(_reason(faults[:1]))

    def publish_timing(self, item: pytest.Item) -> None:
        if self.recorder and (row := self.recorder.publish()):
            item.stash[RECORD]["row"] = row
        if self.recorder:
            self.after_timing(item)

    def complete(self, item: pytest.Item, call: pytest.CallInfo[None], report: pytest.TestReport) -> None:
        """Add the test's findings to its record, and make a failure read well."""
        record, trial, output = item.stash[RECORD], self._trial, self.lab.take_output()
        self._trial = None
        if trial:
            record.update(version=trial.library.version, build=trial.library.build, isas=sorted(trial.isas))
            if judged := trial.verdicts:
                record["rel_error"] = max(verdict.rel_error for verdict in judged)
                record["share_of_limit"] = max(verdict.share_of_limit for verdict in judged)
                record.update(judged[-1].format_errors)
                if judged[-1].l1_errors:
                    record["pattern"] = {
                        "name": trial.case.weights,
                        "model": str(trial.case.model),
                        **judged[-1].l1_errors,
                    }
        error = call.excinfo and call.excinfo.value
        if report.failed and isinstance(error, KernelFailure | BadInput):
            if isinstance(error, KernelFailure):
                record["wrong"] = ": ".join(line.strip() for line in str(error).splitlines()[:2])
            report.longrepr = "\n".join(
                [str(error), *getattr(error, "__notes__", []), "", f"Rerun: {self._rerun(item)}"]
            )
        if output and report.failed:
            report.sections.append(("Captured worker output", output))

    def _expect_faults(self, item: pytest.Item, trial: Trial) -> None:
        matching = trial.known_faults()
        item.stash[RECORD].update(
            faults=[fault.description for fault in matching],
            listed_faults=[fault.description for fault in trial.covering_faults()],
        )
        if matching:
            item.add_marker(pytest.mark.xfail(reason=_reason(matching), raises=KernelFailure, strict=True))

    def _rerun(self, item: pytest.Item) -> str:
        here = self._config.invocation_params.dir
        path: Path = item.path.relative_to(here) if item.path.is_relative_to(here) else item.path
        given = options.as_given(self._config) + ["--runxfail"] * bool(
            item.stash[RECORD].get("faults") and self._config.option.runxfail
        )
        return shlex.join(["pytest", f"{path}::{item.nodeid.partition('::')[2]}", *given])

    def progress(self, doing: str) -> None:
        if time.monotonic() - self._quiet_since < PROGRESS_SECONDS:
            return
        self._quiet_since = time.monotonic()
        terminal, capture = map(self._config.pluginmanager.get_plugin, ("terminalreporter", "capturemanager"))
        if terminal and capture:
            with capture.global_and_fixture_disabled():
                terminal.write(f"\n  {self._label}: {doing} ", flush=True)


def _skip(record: Record, obstacle: Obstacle) -> NoReturn:
    record.update(skip=obstacle.reason, out_of_scope=obstacle.out_of_scope)
    pytest.skip(obstacle.reason)


def _reason(faults: list[KnownFault]) -> str:
    return f"known fault: {'; '.join(fault.description for fault in faults)}"
