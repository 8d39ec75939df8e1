"""What came of a job. This is the one place that says so, and the only one that consults the known faults."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace

from ..core.counts import Counted
from ..core.errors import FailureKind, KernelFailure, by_machine, headline
from ..core.outcome import Ground, Outcome
from ..core.row import Row
from .admission import Refusal, why_not_run
from .checks import Check
from .faults import KnownFault
from .job import Job
from .pool import WorkerPool
from .settings import Settings


@dataclass(frozen=True)
class Timing:
    row: Row
    samples: list[float]


@dataclass(frozen=True, eq=False)
class Result:
    job: Job
    outcome: Outcome
    reason: str = ""
    """In one line, why it is not correct."""
    check: Check | None = None
    refusal: Refusal | None = None
    faults: tuple[KnownFault, ...] = ()
    """The known faults that the case meets. If it is still to run, or was correct, those that it only may meet."""
    timing: Timing | None = None
    counted: Counted | None = None

    @property
    def measured(self) -> Row | Counted | None:
        """The row of its time, or else its counts."""
        return self.timing.row if self.timing else self.counted

    @property
    def possible_fault(self) -> str | None:
        """Such a kernel may pass on these inputs and fail on the next, so it is never ranked or chosen."""
        return f"known fault: {self.faults[0].description}" if self.faults else None

    @property
    def does_not_load(self) -> bool:
        return bool(self.check and self.check.failure and self.check.failure.kind is FailureKind.UNUSABLE)


def admit(job: Job, settings: Settings, pool: WorkerPool) -> Result:
    """What can be said before a job runs. If that is UNMEASURED, it may run and be timed."""
    try:
        return classify(job, pool.with_retry(lambda: why_not_run(job, settings.budget, pool)), settings, pool)
    except KernelFailure as failure:
        return classify(job, Check(job, failure), settings, pool)


def classify(job: Job, attempt: Check | Refusal | None, settings: Settings, pool: WorkerPool) -> Result:
    """What a check or a refusal means. With neither, what is to be expected of the job."""
    if isinstance(attempt, Check) and attempt.proves_nothing:
        attempt = Refusal(
            Ground.POINTLESS, "its expected output is all zeros or noise, so a wrong kernel would pass too"
        )
    if isinstance(attempt, Refusal):
        if attempt.ground is Ground.TOO_LARGE and settings.scope.has_users_size(job.case):
            attempt = replace(attempt, ground=Ground.BLOCKED)
        outcome = Outcome.UNCHECKED if attempt.ground.leaves_unchecked else Outcome.REFUSED
        return Result(job, outcome, attempt.reason, refusal=attempt)
    failure = attempt.failure if attempt else None
    if failure and by_machine(failure):
        return Result(job, Outcome.STOPPED, f"the machine stopped it: {headline(failure)}", attempt)
    if failure and failure.kind is FailureKind.UNUSABLE:
        return Result(job, Outcome.BROKEN, headline(failure), attempt)
    certain, possible = _known_faults(job, attempt, settings, pool)
    result = Result(job, Outcome.CORRECT if attempt else Outcome.UNMEASURED, "", attempt, None, possible)
    fitting = tuple(fault for fault in possible if failure and failure.kind in fault.kinds)
    if excuses := certain if attempt is None else tuple(fault for fault in fitting if fault in certain) or fitting:
        reason = f"known fault: {'; '.join(dict.fromkeys(fault.description for fault in excuses))}"
        return replace(result, outcome=Outcome.KNOWN_FAULT, reason=reason, faults=excuses)
    return replace(result, outcome=Outcome.WRONG, reason=headline(failure)) if failure else result


def tried(results: Iterable[Result]) -> Iterator[tuple[str, str | None]]:
    """For `never_ran`: each job's kernel, with the reason if it was refused."""
    for result in results:
        if not (result.refusal and result.refusal.ground is Ground.NO_HARDWARE):
            yield result.job.spec.name, result.reason if result.refusal else None


def _known_faults(job: Job, check: Check | None, settings: Settings, pool: WorkerPool) -> list[tuple[KnownFault, ...]]:
    """Those that are sure to show on the case, and those that may."""
    if not (named := [fault for fault in settings.faults if job.spec.name and fault.names(job.spec.name)]):
        return [(), ()]
    library, pools = pool.usable_library(job), len(job.spec.process.threads.numa_nodes)
    listed = tuple(fault for fault in named if fault.covers(job.spec.name, library.version))
    certain = tuple(fault for fault in listed if fault.holds_for(job.case, library.build, pools))
    # A test that cuts its batch may meet a fault that its case does not have.
    cases = {job.case, *(replace(job.case, tokens=count) for count in (check.token_counts if check else ()))}
    possible = (
        fault for fault in listed if any(fault.holds_for(case, library.build, pools, possible=True) for case in cases)
    )
    return [certain, tuple(possible)]
