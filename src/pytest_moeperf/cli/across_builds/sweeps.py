"""The accuracy sweep of a build, for `ab` and `bisect`."""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass

from ...builds.prepare import Build
from ...core.errors import KernelFailure
from ...core.outcome import Outcome
from ...core.report import Finding, could_not_run
from ...measure.across_builds import job_on, spec_on
from ...measure.checks import check
from ...measure.job import Job
from ...measure.pool import WorkerPool
from ...runner.accuracy import Swept, few_experts, quick_sweep, summed_up
from ...runs.comparison import Compared, error_grew
from .arguments import Workbench


@dataclass(frozen=True)
class Accuracy:
    """What the sweep says of one kernel in the candidate."""

    objection: Compared | None
    """A case on which it is wrong, or less accurate than in the baseline."""
    findings: Sequence[Finding]
    notes: Sequence[str]


def swept(job: Job, build: Build, bench: Workbench) -> tuple[Swept, list[str]]:
    """A kernel that takes none of the sweep's shapes is swept at the widths of its timed case, and a note says so."""
    spec = spec_on(job.spec, build)
    usual = summed_up(quick_sweep(spec, bench.settings, bench.runner, bench.pool))
    if usual.outcome is not Outcome.UNCHECKED or usual.unchecked:
        return usual, []
    note = f"The accuracy sweep checked nothing of {spec.name} at its own shapes, so it ran at the timed widths."
    models = (few_experts(job.case.model),)
    return summed_up(quick_sweep(spec, bench.settings, bench.runner, bench.pool, models)), [note]


def accuracy_of(job: Job, baseline: Build, candidate: Build, bench: Workbench) -> Accuracy:
    sweep, notes = swept(job, candidate, bench)
    if sweep.outcome is Outcome.WRONG:
        return Accuracy(Compared(sweep.test, Outcome.WRONG, note=f"the candidate is wrong: {sweep.reason}"), [], notes)
    findings = could_not_run(list(sweep.unchecked.values()), f"of the accuracy sweep of {job.spec.name}")
    if sweep.outcome is not Outcome.CORRECT and not findings:
        findings = [Finding(sweep.outcome, f"The accuracy sweep could not check {job.spec.name}: {sweep.reason}")]
    # Two kernels are not expected to be equally accurate.
    objection = None if candidate.kernel else first_less_accurate(sweep.passed, baseline, candidate, bench.pool)
    return Accuracy(objection, findings, notes)


def first_less_accurate(jobs: Sequence[Job], baseline: Build, candidate: Build, pool: WorkerPool) -> Compared | None:
    for job in dict.fromkeys(jobs):
        with suppress(KernelFailure):
            if worse := _less_accurate(job_on(job, baseline), job_on(job, candidate), pool):
                return worse
    return None


def _less_accurate(baseline: Job, candidate: Job, pool: WorkerPool) -> Compared | None:
    """An unchanged declaration keeps the error within the same limits, so only a changed one is looked into."""
    if pool.arithmetic(baseline) == pool.arithmetic(candidate) or pool.why_unsupported(baseline):
        return None
    checks = check(baseline, pool), check(candidate, pool)
    if any(result.failure for result in checks):
        return None
    before, after = (result.verdicts[0].rel_error for result in checks)
    if not error_grew(before, after):
        return None
    return Compared(candidate.label, Outcome.LESS_ACCURATE, base_error=before, new_error=after, less_accurate=True)
