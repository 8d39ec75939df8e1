"""Several builds of a kernel on one case, timed in turns until the differences between them are clear."""

import math
import time
import uuid
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from itertools import pairwise

import numpy as np

from ..errors import KernelFailure
from ..history.evidence import LOOKS, MIN_PAIRS, Change, Conclusion, from_pairs, risk_per_look
from ..worker.host import Host
from .job import fitting_together
from .timing import Heats, Limits, Timing, check_and_time
from .trial import Trial

HEAT_SECONDS = 0.25
# Checking every call of the rotation may take this share of the time. A slow build otherwise gets a shorter rotation.
CHECKING_SHARE = 0.2
# Timing all the builds of a series together may take this share of the time. Steps that look like noise are measured
# until the second share has passed. The rest is a reserve for those that look real, which a busy machine needs.
SURVEY_SHARE, SMALL_STEPS_SHARE = 0.25, 0.4
Outcomes = dict[Trial, Timing | KernelFailure]
Step = tuple[Trial, Trial]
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
    least_heats: int = MIN_PAIRS
    """These are made even if they overrun the time. Fewer than the default leave every difference unclear."""

    @property
    def risk(self) -> float:
        return risk_per_look(self.cases)

    def is_answered(self, offsets: Offsets) -> bool:
        if self.answered:
            return self.answered(offsets)
        changes = (from_pairs(before, after, self.threshold, self.risk) for before, after in pairwise(offsets))
        return all(change.conclusion is not Conclusion.UNCLEAR for change in changes)


def paired_timing(trials: Sequence[Trial], question: Question, memory: int) -> list[Timing | KernelFailure]:
    """A series of builds is first timed as a whole. The rest of the time goes to the steps that are unclear."""
    start, in_two_parts = time.monotonic(), len(trials) > 2 and not question.answered
    outcomes: Outcomes = {}
    try:
        _survey(trials, question, memory, question.seconds * (SURVEY_SHARE if in_two_parts else 1), outcomes)
        if in_two_parts:
            heats = sum(len(each) for trial in trials for each in _paired(outcomes[trial]).values())
            heat_seconds = (time.monotonic() - start) / max(heats, 1)
            _look_closer(question, memory, start, heat_seconds, outcomes)
    finally:
        trials[0].pool.vacate()
    return [outcomes[trial] for trial in trials]


def _survey(trials: Sequence[Trial], question: Question, memory: int, seconds: float, outcomes: Outcomes) -> None:
    """Builds that do not fit in memory together are timed in stretches, and neighbouring stretches share a build."""
    deadline, waiting = time.monotonic() + seconds, list(trials)
    while waiting:
        link = _timed(outcomes)[-1:]
        count = max(fitting_together([trial.job for trial in (*link, *waiting)], memory), 2) - len(link)
        share = min(count / len(waiting), 1) * (deadline - time.monotonic())
        stretch, waiting = [*link, *waiting[:count]], waiting[count:]
        _add(outcomes, stretch, _time_stretch(stretch, question, share, not outcomes))
        for trial in waiting:
            _cap_rotation(trial, stretch[0].case.plan.draws, stretch[0].case.plan.layers)


def _look_closer(question: Question, memory: int, start: float, heat_seconds: float, outcomes: Outcomes) -> None:
    """A heat of a few builds is far quicker than one of all. Steps that look real come first, one at a time."""
    tried: set[tuple[Step, bool]] = set()
    while True:
        changes = {step: _change(step, outcomes, question) for step in pairwise(_timed(outcomes))}
        sizes = {step: abs(math.log(c.ratio)) for step, c in changes.items() if c.conclusion is Conclusion.UNCLEAR}
        looks_real = {step: size > math.log1p(question.threshold) * 2 / 3 for step, size in sizes.items()}
        untried = [step for step in sizes if (step, looks_real[step]) not in tried]
        likely = [step for step in untried if looks_real[step]]
        steps = sorted(likely or untried, key=sizes.__getitem__, reverse=True)[: 1 if likely else None]
        seconds = start + question.seconds * (1 if likely else SMALL_STEPS_SHARE) - time.monotonic()
        while steps:
            builds = list(dict.fromkeys(trial for step in steps for trial in step))
            fit = max(fitting_together([trial.job for trial in builds], memory), 2) >= len(builds)
            if fit and len(builds) * heat_seconds * (MIN_PAIRS + 1) < seconds:
                break
            steps.pop()
        if not steps:
            return
        tried.update((step, bool(likely)) for step in steps)
        settled = partial(_are_settled, steps, builds, outcomes, question)
        _add(outcomes, builds, _time_stretch(builds, replace(question, answered=settled), seconds, False))


def _are_settled(
    steps: list[Step], builds: list[Trial], outcomes: Outcomes, question: Question, offsets: Offsets
) -> bool:
    if len(offsets) < len(builds):
        return True
    latest = dict(zip(builds, offsets, strict=True))
    return all(_change(step, outcomes, question, latest).conclusion is not Conclusion.UNCLEAR for step in steps)


def _change(
    step: Step, outcomes: Outcomes, question: Question, latest: dict[Trial, list[float]] | None = None
) -> Change:
    """From all the heats that the two builds have shared."""
    both = [_paired(outcomes[trial]) | {"": (latest or {}).get(trial, [])} for trial in step]
    before, after = ([offset for key in both[0] if key in both[1] for offset in side[key]] for side in both)
    # A build between them may have failed, and they may then never have met.
    return from_pairs(before or [0], after or [0], question.threshold, question.risk)


def _paired(outcome: Timing | KernelFailure) -> dict[str, list[float]]:
    return outcome.row.paired or {} if isinstance(outcome, Timing) else {}


def _timed(outcomes: Outcomes) -> list[Trial]:
    return [trial for trial, outcome in outcomes.items() if isinstance(outcome, Timing)]


def _add(outcomes: Outcomes, stretch: list[Trial], found: list[Timing | KernelFailure]) -> None:
    """A build keeps the samples of its first stretch, and the heats of all."""
    for trial, outcome in zip(stretch, found, strict=True):
        if isinstance(earlier := outcomes.get(trial), Timing) and isinstance(outcome, Timing):
            outcome = replace(earlier, row=replace(earlier.row, paired=_paired(earlier) | _paired(outcome)))
        outcomes[trial] = outcome
    stretch[0].pool.vacate()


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
        if len(heats) < 2 or count == LOOKS[-1] or (count >= question.least_heats and now + took > start + seconds):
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
    for trial in (Trial(each.spec, each.case.planned(layers=1), each.pool, each.seat) for each in trials):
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
        _cap_rotation(trial, draws, affordable // draws)


def _cap_rotation(trial: Trial, draws: int, layers: int) -> None:
    """Each keeps its own case, since the finalists of a race may differ in format."""
    plan = trial.case.plan
    trial.case = trial.case.planned(draws=min(plan.draws, draws), layers=min(plan.layers, layers))


def _offsets(builds: list[Heats]) -> Offsets:
    by_heat = [np.log(heat) for heat in zip(*builds, strict=True)]
    medians = [np.median(heat - np.median(heat, axis=0), axis=1) for heat in by_heat]
    return [[float(heat[build]) for heat in medians] for build in range(len(builds))]
