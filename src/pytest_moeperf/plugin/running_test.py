"""One of our tests, from its admission to its verdict."""

from dataclasses import dataclass, field
from typing import NoReturn

import pytest

from ..core.counts import Counted
from ..core.errors import BadInput, KernelFailure
from ..core.outcome import Outcome
from ..measure.admission import Refusal
from ..measure.checks import Check, whole_test
from ..measure.handles import KernelHandle, twin_of
from ..measure.job import NO_KERNEL, Job
from ..measure.own_inputs import OwnInputs
from ..measure.pool import WorkerPool
from ..measure.results import Result, Timing, admit, classify
from ..measure.settings import Settings
from .items import parameter_of
from .known_faults import as_heeded, listed_faults
from .record import Record, record_of


@dataclass
class RunningTest:
    item: pytest.Item
    settings: Settings
    pool: WorkerPool
    expected: Result | None = None
    """What was known of the job before it ran. It is None until the test has been admitted."""
    checks: list[Check] = field(default_factory=list)
    timing: Timing | None = None
    counted: Counted | None = None
    why_not_timed: str | None = None
    """Its benchmark was checked, but a time would mean nothing."""
    advice: list[str] = field(default_factory=list)
    """Lines to add to the message of its failure."""

    @property
    def job(self) -> Job:
        job: Job = parameter_of(self.item)
        return job

    @property
    def record(self) -> Record:
        return record_of(self.item)

    def admit(self) -> None:
        """Skip the test if anything stands in its way. Nothing has been allocated for it yet."""
        expected = admit(self.job, self.settings, self.pool)
        if expected.refusal:
            if self.job.spec.adapter.optional and self.pool.lacks_library(self.job):
                self.record.hardware = []
            self.skip(expected.refusal)
        if expected.check and expected.check.failure:
            raise expected.check.failure
        if expected.outcome is Outcome.KNOWN_FAULT:
            self.record.faults = listed_faults(expected.faults)
        self.expected = expected
        self.pool.release_for(self.job.case)

    def kernel(self, own: OwnInputs) -> KernelHandle:
        if self.job.spec is NO_KERNEL:
            name = self.item.name
            raise BadInput(f"{name} must name moe_kernel among its arguments, so that it is run for each kernel")
        return KernelHandle(self.job, self._kernel_settings, self.pool, self.checks, own)

    def twin(self, own: OwnInputs) -> KernelHandle:
        twin = twin_of(self.job, self.settings, self.pool)
        if isinstance(twin, Refusal):
            self.skip(classify(self.job, twin, self.settings, self.pool).refusal or twin)
        return KernelHandle(twin, self.settings, self.pool, [], own)

    def check(self, job: Job) -> None:
        KernelHandle(job, self.settings, self.pool, self.checks).check()

    def take(self, timed: Result) -> None:
        """What came of its benchmark, which was checked, and then counted or timed with the others of its table."""
        if timed.refusal:
            self.skip(timed.refusal)
        if timed.check is None:
            self.check(timed.job)
            return
        self.checks.append(timed.check)
        self.timing, self.counted = timed.timing, timed.counted
        if timed.check.failure:
            raise timed.check.blame

    def conclude(self, failure: KernelFailure | None) -> None:
        """A known fault is an expected failure, and one that is certain to show must do so."""
        if self.expected is None:
            return
        result = classify(self.job, whole_test(self.job, failure, self.checks), self.settings, self.pool)
        if result.refusal:
            self.skip(result.refusal)
        heeds_known_faults = not self.item.config.option.runxfail
        if result.outcome is Outcome.KNOWN_FAULT:
            self.record.faults = listed_faults(result.faults)
            if heeds_known_faults:
                # pytest would take a tenth of a second over a traceback that it never shows.
                raise pytest.xfail.Exception(result.reason, pytrace=False) from None
        elif result.outcome is Outcome.WRONG and result.check and result.check.failure and result.faults:
            self.record.faults = []
            kind = result.check.failure.kind
            self.advice.append(f'A known fault is listed for this case, but its `kind` does not include "{kind}".')
        elif failure is None and self.expected.outcome is Outcome.KNOWN_FAULT and self._judged_its_case:
            self.record.faults_are_gone = True
            if heeds_known_faults:
                self.record.failure = Outcome.FIXED
                pytest.fail(f"The kernel is now correct here, despite a {self.expected.reason}", pytrace=False)

    @property
    def _judged_its_case(self) -> bool:
        """A test of a relation between outputs, or one with batches of its own, can pass while the fault is there."""
        return any(check.judged_the_case and check.job == self.job for check in self.checks)

    @property
    def _kernel_settings(self) -> Settings:
        return as_heeded(self.settings, self.item.config)

    def skip(self, refusal: Refusal) -> NoReturn:
        self.record.skip, self.record.ground = refusal.reason, refusal.ground
        pytest.skip(refusal.reason)
