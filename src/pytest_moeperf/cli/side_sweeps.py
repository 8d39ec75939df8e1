"""The accuracy sweep of a build, for `ab` and `bisect`. The timed shapes alone miss most faults."""

from contextlib import suppress

from ..builds.sides import Side
from ..core.errors import KernelFailure
from ..core.outcome import Outcome
from ..measure.checks import check
from ..measure.job import Job
from ..measure.pool import WorkerPool
from ..measure.sides import on_side
from ..plugin.sweep import Swept, few_experts, quick_sweep, summed_up
from ..runs.comparison import Compared, error_grew
from .sides import SidesRun


def swept(job: Job, side: Side, run: SidesRun, pool: WorkerPool) -> Swept:
    """A kernel that takes none of the sweep's shapes is swept at the widths of its timed case."""
    spec, settings = on_side(job.spec, side), run.found.settings
    usual = summed_up(quick_sweep(spec, settings, pool))
    if usual.outcome is not Outcome.UNCHECKED or usual.unchecked:
        return usual
    note = f"The accuracy sweep checked nothing of {spec.name} at its own shapes, so it ran at the timed widths."
    run.notes += [] if note in run.notes else [note]
    return summed_up(quick_sweep(spec, settings, pool, (few_experts(job.case.model),)))


def objection(job: Job, base: Side, new: Side, run: SidesRun, pool: WorkerPool) -> Compared | None:
    """A case of the sweep on which the new side is wrong, or less accurate than the base."""
    found = swept(job, new, run, pool)
    if found.outcome in (Outcome.WRONG, Outcome.BROKEN):
        return Compared(found.test, Outcome.WRONG, note=f"the new side is wrong: {found.reason}")
    if found.unchecked:
        run.found.unchecked |= found.unchecked
    elif found.outcome is not Outcome.RIGHT:
        run.found.problems[f"The accuracy sweep could not check {job.spec.name}: {found.reason}"] = found.outcome
    changes = (less_accurate(each, base, new, pool) for each in dict.fromkeys(found.passed) if not new.kernel)
    return next(filter(None, changes), None)


def less_accurate(job: Job, base: Side, new: Side, pool: WorkerPool) -> Compared | None:
    """An unchanged declaration keeps the error within the same limits, so only a changed one is looked into."""
    jobs = [Job(job.case, on_side(job.spec, side)) for side in (base, new)]
    with suppress(KernelFailure):
        if pool.arithmetic(jobs[0]) != pool.arithmetic(jobs[1]) and not pool.why_unsupported(jobs[0]):
            errors = [found.verdicts[0].rel_error for each in jobs if not (found := check(each, pool)).failure]
            if len(errors) == 2 and error_grew(*errors):
                before, after = errors
                return Compared(
                    job.label, Outcome.LESS_ACCURATE, base_error=before, new_error=after, less_accurate=True
                )
    return None
