"""One job on several builds, which take turns."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np

from ..builds.sides import Side
from ..core.errors import Interrupted
from ..core.memory import PROCESSES, SERVER
from ..core.outcome import Ground, Outcome
from ..kernels.registry import select
from ..kernels.spec import KernelSpec
from ..runs.comparison import Compared, compare_results
from ..runs.saved import SavedResult
from ..stats.evidence import Evidence
from ..stats.rules import Steps, steps_of
from .admission import Refusal
from .checks import check
from .job import NO_KERNEL, Job, memory_together
from .measurement import Measurement, admitted, measure
from .pool import WorkerPool
from .results import Result, Timing, classify
from .settings import Settings
from .timing import BRIEF

# Waiting for free cores in one repetition may take this share of the time. Timing needs the rest.
WAITING_SHARE = 0.05
# A side that has become far slower would take many minutes over a rotation that was planned for a fast kernel. Five
# seconds is far longer than a repetition times it for.
SIDE_LIMITS = replace(BRIEF, checking=5)
NOT_RIGHT = (Outcome.WRONG, Outcome.KNOWN_FAULT, Outcome.BROKEN)
"""A side with one of these is wrong. Its library is part of what is judged, and a fault is no excuse beside a rival."""
UNJUDGED = (Outcome.REFUSED, Outcome.UNCHECKED, Outcome.BROKEN, Outcome.STOPPED)
"""The kernel's result was never seen."""


def on_side(spec: KernelSpec, side: Side) -> KernelSpec:
    if side.kernel:
        # A kernel without this operation is refused later, with the reason.
        rivals = select([side.kernel])
        rival = next((each for each in rivals if each.adapter.operation == spec.adapter.operation), rivals[0])
        spec = replace(rival, process=spec.process)
    if side.checkout is None:
        return spec.with_process(python=side.python, folder=None, build=side.build, environment=())
    here = side.checkout.counterpart(Path.cwd())
    folder = here if here.is_dir() else side.checkout.worktree
    return spec.with_process(python=side.python, folder=folder, build=None, environment=(("PYTHONPATH", ""),))


def start_sides(job: Job, sides: Sequence[Side], settings: Settings, pool: WorkerPool) -> None:
    """The interpreters of all builds stay if they leave half of the memory for the kernels. Starting takes seconds."""
    pool.most_servers = len(sides) if PROCESSES + SERVER * len(sides) <= _room(settings) / 2 else 2
    for side in sides[-int(pool.most_servers) :] if job.spec is not NO_KERNEL else ():
        pool.worker(Job(job.case, on_side(job.spec, side))).warm_up()


def admitted_sides(job: Job, sides: Sequence[Side], settings: Settings, pool: WorkerPool) -> Measurement:
    start = admitted([Job(job.case, on_side(job.spec, side)) for side in sides], settings, pool)
    if all(each.outcome is Outcome.KNOWN_FAULT for each in start.results):
        return refused(start, f"every side has a {start.results[-1].reason}", settings, pool)
    if len(start.evidence.running) > 1 and job.takes_the_card:
        reason = "builds cannot take turns on a GPU in exclusive-process mode; `nvidia-smi -c DEFAULT` changes that"
        return refused(start, reason, settings, pool, Ground.BLOCKED)
    return start


def refused(
    start: Measurement, reason: str, settings: Settings, pool: WorkerPool, ground: Ground = Ground.UNSUPPORTED
) -> Measurement:
    """No side is to run. Those that cannot anyway keep their own reasons."""
    refusal = Refusal(ground, reason)
    results = [
        result if result.outcome in UNJUDGED else classify(result.job, refusal, settings, pool)
        for result in start.results
    ]
    return Measurement(results, Evidence(()))


def time_sides(start: Measurement, rule: Steps, settings: Settings, pool: WorkerPool) -> list[Result]:
    """A result for each side. One that had no other to take turns with is only checked, and has no time."""
    jobs = [start.results[number].job for number in start.evidence.running]
    limits = replace(SIDE_LIMITS, patience=WAITING_SHARE * rule.seconds)
    # The two sides of a step must be interleaved, even where two do not fit.
    room = max([_room(settings) - SERVER * int(pool.most_servers - 2), *map(memory_together, steps_of(jobs))])
    try:
        results = measure(start, rule, limits, replace(settings, budget=room), pool).paired(rule.risk)
    except Interrupted as interruption:
        finished = interruption.finished.paired(rule.risk)
        raise Interrupted(
            [each if each.timing and each.timing.row.paired else replace(each, timing=None) for each in finished]
        ) from None
    if sum(bool(each.timing) for each in results) > 1:
        return results
    return [_only_checked(each, settings, pool) for each in results]


def _room(settings: Settings) -> int:
    """The default budget is for one build."""
    return settings.budget if settings.own_budget else 2 * settings.budget


def _only_checked(result: Result, settings: Settings, pool: WorkerPool) -> Result:
    if result.outcome is Outcome.UNMEASURED:
        return classify(result.job, check(result.job, pool, seconds=SIDE_LIMITS.checking), settings, pool)
    return replace(result, timing=None)


def compare_timings(name: str, base: Timing, new: Timing, threshold: float) -> Compared:
    """This is the comparison that `moeperf compare` makes of the saved runs, so the two always agree."""
    before, after = ([SavedResult(name, timing.row, np.empty(0))] for timing in (base, new))
    return compare_results(before, after, threshold)
