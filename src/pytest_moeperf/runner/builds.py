"""Several builds of a kernel on one case, timed in turns until the differences between them are clear."""

import time
import uuid
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from itertools import pairwise

import numpy as np

from ..errors import KernelFailure
from ..history.evidence import LOOKS, MIN_PAIRS, Conclusion, from_pairs, risk_per_look
from ..worker.host import Host
from .job import fitting_together
from .timing import Heats, Limits, Timing, check_and_time
from .trial import Trial

HEAT_SECONDS = 0.25
# Checking every call of the rotation may take this share of the time. A slow build otherwise gets a shorter rotation.
CHECKING_SHARE = 0.2
Offsets = list[list[float]]
"""For each build and each heat, the median over the rounds of its log time less the round's median log time."""


@dataclass(frozen=True)
class Question:
    threshold: float
    seconds: float
    cases: int = 1
    """The number of cases that share the risk of a wrong call."""
    answered: Callable[[Offsets], bool] | None = None
    """By default, timing goes on until each build is clear against the one before it."""

    @property
    def risk(self) -> float:
        return risk_per_look(self.cases)

    def is_answered(self, offsets: Offsets) -> bool:
        if self.answered:
            return self.answered(offsets)
        changes = (from_pairs(before, after, self.threshold, self.risk) for before, after in pairwise(offsets))
        return all(change.conclusion is not Conclusion.UNCLEAR for change in changes)


def paired_timing(trials: Sequence[Trial], question: Question, memory: int) -> list[Timing | KernelFailure]:
    """Builds that do not fit in memory together are timed in stretches, and neighbouring stretches share a build."""
    deadline = time.monotonic() + question.seconds
    outcomes: dict[Trial, Timing | KernelFailure] = {}
    waiting = list(trials)
    try:
        while waiting:
            link = [trial for trial, outcome in outcomes.items() if isinstance(outcome, Timing)][-1:]
            count = max(fitting_together([trial.job for trial in (*link, *waiting)], memory), 2) - len(link)
            share = min(count / len(waiting), 1) * (deadline - time.monotonic())
            stretch, waiting = [*link, *waiting[:count]], waiting[count:]
            for trial, outcome in zip(stretch, _time_stretch(stretch, question, share, not outcomes), strict=True):
                earlier = outcomes.get(trial)
                if isinstance(earlier, Timing) and isinstance(outcome, Timing):
                    paired = {**(earlier.row.paired or {}), **(outcome.row.paired or {})}
                    outcome = replace(earlier, row=replace(earlier.row, paired=paired))
                outcomes[trial] = outcome
            for trial in waiting:
                trial.case = stretch[0].case
            trials[0].pool.vacate()
    finally:
        trials[0].pool.vacate()
    return [outcomes[trial] for trial in trials]


def _time_stretch(
    trials: Sequence[Trial], question: Question, seconds: float, first: bool
) -> list[Timing | KernelFailure]:
    start = heat_start = time.monotonic()
    if first:
        _shorten_rotation(trials, CHECKING_SHARE * seconds)

    def another_heat(heats: list[Heats]) -> bool:
        nonlocal heat_start
        count, now = len(heats[0]), time.monotonic()
        took, heat_start = now - heat_start, now
        if len(heats) < 2 or count == LOOKS[-1] or (count >= MIN_PAIRS and now + took > start + seconds):
            return False
        return count not in LOOKS or not question.is_answered(_offsets(heats))

    limits = Limits(HEAT_SECONDS, 1, disable_gc=True, patience=max(seconds, 0) / 20)
    outcomes = check_and_time(trials, limits, another_heat)
    timings = [outcome for outcome in outcomes if isinstance(outcome, Timing)]
    offsets, together = iter(_offsets([timing.heats for timing in timings])), uuid.uuid4().hex[:12]
    results: list[Timing | KernelFailure] = []
    for outcome in outcomes:
        if isinstance(outcome, KeyboardInterrupt):
            raise outcome
        if isinstance(outcome, Timing):
            row = replace(outcome.row, paired={together: next(offsets)}, paired_risk=question.risk)
            outcome = replace(outcome, row=row)
        results.append(outcome)
    return results


def _shorten_rotation(trials: Sequence[Trial], seconds: float) -> None:
    """Every build gets the same rotation, with no more calls than can be checked in this time."""
    case, each_call = trials[0].case, 0.0
    for trial in (Trial(each.spec, case.planned(layers=1), each.pool, each.seat) for each in trials):
        try:
            trial.bind()
            # A first call may compile, so a slow one is made again.
            with trial.blamed():
                calls = (trial.worker.call_within(trial.patience, Host.time_first_call) for _ in range(2))
                first = next(calls)
                each_call += first if first * case.plan.layers * case.plan.draws < 1 else next(calls)
        except KernelFailure:
            # The check that follows reports it.
            continue
        trial.pool.unload(trial.seat)
    affordable = max(int(seconds / max(each_call, 1e-9)), 1)
    draws = min(case.plan.draws, affordable)
    for trial in trials:
        trial.case = case.planned(draws=draws, layers=min(case.plan.layers, affordable // draws))


def _offsets(builds: list[Heats]) -> Offsets:
    by_heat = [np.log(heat) for heat in zip(*builds, strict=True)]
    medians = [np.median(heat - np.median(heat, axis=0), axis=1) for heat in by_heat]
    return [[float(heat[build]) for heat in medians] for build in range(len(builds))]
