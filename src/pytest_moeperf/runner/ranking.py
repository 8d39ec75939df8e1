"""Ranking the kernels of one table. They take turns, as many at once as fit in memory."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from ..history.evidence import from_rounds
from .controls import MachineWatch
from .job import fitting_together
from .timing import Limits, Outcome, Timing, check_and_time
from .trial import Trial


@dataclass(frozen=True)
class _Measured:
    timing: Timing
    anchor: Timing
    """The kernel that is in every group, as it was timed in this kernel's group."""


def rank(trials: Sequence[Trial], limits: Limits, memory: int, watch: MachineWatch | None) -> dict[Trial, Outcome]:
    """Check and time the trials, and give each row its speed-up and its ties.

    If they do not all fit at once, one kernel is in every group and ties the groups together. That is the baseline, or
    else the first kernel that is right. After Ctrl-C, the trials of later groups have no outcome.
    """
    waiting = sorted(trials, key=lambda trial: trial.spec.adapter.baseline != trial.case.format)
    outcomes: dict[Trial, Outcome] = {}
    measured: dict[Trial, _Measured] = {}
    anchor: list[Trial] = []
    while waiting and not any(isinstance(outcome, KeyboardInterrupt) for outcome in outcomes.values()):
        count = max(fitting_together([trial.job for trial in (*anchor, *waiting)], memory) - len(anchor), 1)
        # A kernel that cannot share the memory with the anchor is timed alone, and gets no speed-up.
        fits = fitting_together([trial.job for trial in (*anchor, waiting[0])], memory) > len(anchor)
        group, waiting = [*(anchor if fits else []), *waiting[:count]], waiting[count:]
        results = _time_group(group, limits, watch)
        timings = {trial: result for trial, result in zip(group, results, strict=True) if isinstance(result, Timing)}
        for trial, result in zip(group, results, strict=True):
            if trial not in outcomes or not isinstance(result, Timing):
                outcomes[trial] = result
        group[0].pool.progress.advance(len(group) - (len(anchor) if fits else 0))
        anchor = anchor or list(timings)[:1]
        if anchor and anchor[0] in timings:
            measured = {trial: _Measured(timing, timings[anchor[0]]) for trial, timing in timings.items()} | measured
        elif anchor and not isinstance(outcomes[anchor[0]], Timing):
            anchor, measured = [], {}
    measured = {trial: each for trial, each in measured.items() if isinstance(outcomes[trial], Timing)}
    if len(measured) > 1:
        outcomes |= {trial: _with_standing(each, list(measured.values())) for trial, each in measured.items()}
    return outcomes


def _time_group(group: list[Trial], limits: Limits, watch: MachineWatch | None) -> list[Outcome]:
    pool = group[0].pool
    if len(group) == 1:
        return check_and_time(group, limits, watch=watch)
    for seat, trial in enumerate(group):
        trial.seat = seat
    try:
        return check_and_time(group, limits, watch=watch)
    finally:
        pool.vacate(first_seat=1)
        for trial in group:
            trial.seat = 0


def _with_standing(own: _Measured, table: list[_Measured]) -> Timing:
    estimate, margin = (0.0, 0.0) if own.timing is own.anchor else _log_ratio(own.anchor, own.timing)
    row = replace(
        own.timing.row,
        speedup=math.exp(estimate),
        speedup_low=math.exp(estimate - margin),
        speedup_high=math.exp(estimate + margin),
        speedup_over=own.anchor.row.case,
        tied_with=[other.timing.row.case for other in table if other is not own and _tied(own, other)],
    )
    return replace(own.timing, row=row)


def _tied(first: _Measured, second: _Measured) -> bool:
    if first.anchor is second.anchor:
        estimate, margin = _log_ratio(first.timing, second.timing)
        return abs(estimate) <= margin
    (one, one_margin), (other, other_margin) = (
        (0, 0) if each.timing is each.anchor else _log_ratio(each.timing, each.anchor) for each in (first, second)
    )
    return abs(one - other) <= one_margin + other_margin


def _log_ratio(first: Timing, second: Timing) -> tuple[float, float]:
    return from_rounds(np.log(first.heats[0]) - np.log(second.heats[0]))
