"""Measuring jobs in order to choose among them. A time that compares with no other is of no use for that."""

from dataclasses import replace

from ..core.outcome import Ground, Outcome
from ..core.units import show_size
from ..stats.rules import Rule
from .admission import Refusal
from .measurement import Measurement, measure
from .pool import WorkerPool
from .results import classify
from .settings import Settings
from .timing import Limits


def measure_to_choose(
    so_far: Measurement, rule: Rule, limits: Limits, settings: Settings, pool: WorkerPool
) -> Measurement:
    """As `measure`, but a job that could only be timed alone counts as one that could not run."""
    measured = measure(so_far, rule, limits, settings, pool)
    compared = {*so_far.evidence.fastest_first(), *measured.evidence.running}
    results = list(measured.results)
    for number in set(so_far.evidence.running) - compared:
        job = results[number].job
        if results[number].outcome is not Outcome.CORRECT:
            continue
        if job.takes_the_gpu:
            cause = "the GPU takes only one process at a time"
        else:
            cause = f"both do not fit in the budget of {show_size(settings.budget)}; raise --moe-memory"
        refusal = Refusal(Ground.BLOCKED, f"it cannot be interleaved with a rival, since {cause}")
        results[number] = classify(job, refusal, settings, pool)
    return replace(measured, results=results)
