"""A benchmark on the emulated GPU, which is checked and counted where another would be checked and timed."""

from dataclasses import replace

from ..core.counts import Counted
from ..core.outcome import Outcome
from ..core.row import digest
from ..ops import operation_of
from ..ops.base import format_of
from .checks import Check, check
from .job import Job
from .pool import WorkerPool
from .results import Result, classify
from .settings import Settings


def count(job: Job, settings: Settings, pool: WorkerPool) -> Result:
    """For a job that has been admitted. A kernel that is wrong has no counts."""
    result = classify(job, check(replace(job, config=None), pool, counts=True), settings, pool)
    if result.outcome is not Outcome.CORRECT or not result.check:
        return result
    return replace(result, counted=_described(result.check, pool))


def _described(checked: Check, pool: WorkerPool) -> Counted:
    job, case, operation = checked.job, checked.job.case, operation_of(checked.job.case)
    batches = pool.inputs.batches(case)[:1]
    cost, card = operation.cost(case, batches), job.spec.emulated_card
    assert card is not None
    source = case.source.fingerprint if case.source else None
    shape = (case.op, case.format, format_of(case).group, case.experts, case.hidden, case.intermediate)
    inputs = (case.variations, source, case.seed, sorted(operation.details(case, batches).items()))
    return Counted(
        workload=f"{digest(card.name, shape, inputs):016x}"[:12],
        table=job.table,
        op=case.op,
        kernel=job.spec.title,
        kernel_version=pool.usable_library(job).version,
        format=case.format,
        gpu=card.name,
        model=case.model.title or str(case.model),
        model_experts=case.model.experts,
        model_top_k=case.model.top_k,
        experts=case.experts,
        top_k=case.top_k,
        hidden=case.hidden,
        intermediate=case.intermediate,
        tokens=case.tokens,
        variations=case.variations,
        needed_flops=round(cost.flops),
        needed_bytes=round(cost.bytes),
        rel_error=checked.verdicts[0].rel_error,
        arithmetic=str(pool.arithmetic(job)),
        calls=list(checked.counts),
    )
