"""What a failed test shows, and what is added to its report: the cause, a crash's frames, a dump and a command."""

import shlex
from collections import Counter
from collections.abc import Hashable, Iterator

import pytest

from ..core.errors import BadInput, FailureKind, KernelFailure, exhaustion, headline
from ..core.outcome import Outcome
from ..core.units import MIB
from ..measure.checks import Check
from ..measure.diagnosis import c_frames, cause_of
from ..measure.pool import WorkerPool
from ..measure.settings import Settings
from . import options
from .blame import outcome_of_error
from .dumper import Dumper
from .frames import frame_lines
from .items import is_timed
from .running_test import RunningTest

# Probing takes seconds, and a broken kernel fails dozens of tests alike.
PROBES_PER_KERNEL = 3


class Examiner:
    def __init__(self, config: pytest.Config, settings: Settings, pool: WorkerPool) -> None:
        self._config, self._settings, self._pool = config, settings, pool
        self._dumper = Dumper(settings.dump, settings, pool) if settings.dump else None
        self._diagnoses = config.option.tbstyle != "no"
        self._probes: Counter[Hashable] = Counter()

    def explain(self, test: RunningTest, report: pytest.TestReport, error: BaseException | None) -> None:
        """Our own errors get a message in place of a traceback."""
        record = test.record
        if record.failure is Outcome.FIXED:
            # Nothing went wrong in the kernel, and the summary says what to do.
            return
        record.failure = record.failure or outcome_of_error(error)
        printed = "".join(check.printed for check in test.checks) + self._pool.take_output()
        if printed:
            report.sections.append(("Captured worker output", printed))
        if record.failure is Outcome.STOPPED:
            cause = error if isinstance(error, KernelFailure | BadInput) else exhaustion(error)
            lines = [str(cause), "That shows nothing about the kernel."]
        elif isinstance(error, KernelFailure):
            record.wrong = headline(error)
            record.cause, details = self._examine(test)
            lines = [str(error), *details, *test.advice]
        elif isinstance(error, BadInput):
            lines = [str(error)]
        else:
            return
        report.longrepr = "\n".join([*lines, "", f"Rerun: {self._rerun_command(test)}"])

    def _rerun_command(self, test: RunningTest) -> str:
        item, here = test.item, self._config.invocation_params.dir
        path = item.path.relative_to(here) if item.path.is_relative_to(here) else item.path
        command = ["pytest", f"{path}::{item.nodeid.partition('::')[2]}", *options.as_given(self._config)]
        if test.job.case.has_fewer_experts and not is_timed(item) and not self._config.getoption("moe_memory"):
            # The id then follows the budget, which is another without xdist or on another machine.
            command.append(f"--moe-memory={self._settings.budget // MIB}MiB")
        if self._config.option.runxfail:
            command.append("--runxfail")
        return shlex.join(command)

    def _examine(self, test: RunningTest) -> tuple[str | None, list[str]]:
        """For a test's last failing call: the cause, if one is found, and the lines to add to the message."""
        failed = next((check for check in reversed(test.checks) if check.batches), None)
        if failed is None or failed.failure is None:
            return None, []
        # Under --runxfail, each of a kernel's known faults has a cause of its own.
        key = (failed.job.spec.title, failed.job.case.format, failed.failure.kind, *test.record.faults)
        if failed.failure.kind is FailureKind.WRONG_RESULT:
            # A shape that the test shrank may be too small to tell mistakes apart, so it does not end the search.
            key += (failed.job.case.op, failed.job.case.model == test.job.case.model)
        cause, lines = None, []
        if self._diagnoses and self._probes[key] < PROBES_PER_KERNEL:
            if failed.failure.kind is FailureKind.CRASH:
                lines = frame_lines(c_frames(failed, self._pool))
                self._probes[key] = PROBES_PER_KERNEL
            elif failed.failure.kind is FailureKind.WRONG_RESULT:
                cause = cause_of(failed, self._pool)
                lines = [f"Cause: {cause}"] if cause else []
                self._probes[key] += PROBES_PER_KERNEL if cause else 1
        return cause, [*lines, *self._dump(failed)]

    def _dump(self, failed: Check) -> Iterator[str]:
        if self._dumper:
            yield from self._dumper.dump(failed)
