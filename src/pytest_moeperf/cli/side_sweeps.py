"""The accuracy sweep of a build, for `ab` and `bisect`."""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass

from ..builds.sides import Side
from ..core.errors import KernelFailure
from ..core.outcome import Outcome
from ..core.report import Finding, could_not_run
from ..measure.checks import check
from ..measure.job import Job
from ..measure.pool import WorkerPool
from ..measure.sides import job_on, on_side
from ..runner.accuracy import Swept, few_experts, quick_sweep, summed_up
from ..runs.comparison import Compared, error_grew
from .side_arguments import Workbench


@dataclass(frozen=True)
class Accuracy:
    """What the sweep says of one kernel in the candidate."""

    objection: Compared | None
    """A case on which it is wrong, or less accurate than in the baseline."""
    findings: Sequence[Finding]
    notes: Sequence[str]


def swept(job: Job, side: Side, bench: Workbench) -> tuple[Swept, list[str]]:
    """A kernel that takes none of the sweep's shapes is swept at the widths of its timed case, and a note says so."""
    spec = on_side(job.spec, side)
    usual = summed_up(quick_sweep(spec, bench.settings, bench.runner, bench.pool))
    if usual.outcome is not Outcome.UNCHECKED or usual.unchecked:
        return usual, []
    note = f"The accuracy sweep checked nothing of {spec.name} at its own shapes, so it ran at the timed widths."
    models = (few_experts(job.case.model),)
    return summed_up(quick_sweep(spec, bench.settings, bench.runner, bench.pool, models)), [note]


def accuracy_of(job: Job, base: Side, new: Side, bench: Workbench) -> Accuracy:
    sweep, notes = swept(job, new, bench)
    if sweep.outcome is Outcome.WRONG:
        return Accuracy(Compared(sweep.test, Outcome.WRONG, note=f"the candidate is wrong: {sweep.reason}"), [], notes)
    findings = could_not_run(list(sweep.unchecked.values()), f"of the accuracy sweep of {job.spec.name}")
    if sweep.outcome is not Outcome.RIGHT and not findings:
        findings = [Finding(sweep.outcome, f"The accuracy sweep could not check {job.spec.name}: {sweep.reason}")]
    # Two kernels are not expected to be equally accurate.
    objection = None if new.kernel else first_less_accurate(sweep.passed, base, new, bench.pool)
    return Accuracy(objection, findings, notes)


def first_less_accurate(jobs: Sequence[Job], base: Side, new: Side, pool: WorkerPool) -> Compared | None:
    for job in dict.fromkeys(jobs):
        with suppress(KernelFailure):
            if worse := _less_accurate(job_on(job, base), job_on(job, new), pool):
                return worse
    return None


def _less_accurate(base: Job, new: Job, pool: WorkerPool) -> Compared | None:
    """An unchanged declaration keeps the error within the same limits, so only a changed one is looked into."""
    if pool.arithmetic(base) == pool.arithmetic(new) or pool.why_unsupported(base):
        return None
    checks = check(base, pool), check(new, pool)
    if any(result.failure for result in checks):
        return None
    before, after = (result.verdicts[0].rel_error for result in checks)
    if not error_grew(before, after):
        return None
    return Compared(new.label, Outcome.LESS_ACCURATE, base_error=before, new_error=after, less_accurate=True)
