"""Two builds of a kernel on one case, taking turns."""

import math
import statistics
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass

from ..errors import KernelFailure
from ..history.evidence import LOOKS, MIN_PAIRS, Change
from ..verdict import Verdict
from .timing import Timing, describe, measure_peaks
from .trial import Trial

# Noise that outlasts a turn falls on both sides alike, so turns are short.
TURN_SECONDS = 0.008
PAIR_SECONDS = 0.4
# Workers are forked, and share their supervisor's address layout, so that is renewed too.
PAIRS_PER_SUPERVISOR = 5


class Wrong(KernelFailure):
    def __init__(self, failures: Mapping[str, str]) -> None:
        super().__init__("\n".join(f"the {side} side is wrong: {message}" for side, message in failures.items()))
        self.failures = failures


@dataclass(frozen=True)
class Outcome:
    change: Change
    pairs: int
    timings: dict[str, Timing]


def duel(base: Trial, new: Trial, judge: Callable[[list[float]], Change], seconds: float) -> Outcome:
    """Fresh pairs of processes, until `judge` decides on their log ratios or the time is up."""
    deadline, sides = time.monotonic() + seconds, {"base": base, "new": new}
    # Both rooflines are this machine's.
    peaks = measure_peaks(new)
    verdicts = _check(sides)
    with _blaming("new", new):
        started = time.monotonic()
        turn = _turn(new, 3)
    # A GPU's sample also empties the cache and holds the stream, which can take far longer than the call.
    typical = (time.monotonic() - started) / (len(turn) + 1) if new.library.gpu else statistics.median(turn)
    calls = math.ceil(TURN_SECONDS / typical)
    rounds = 2 * max(round(PAIR_SECONDS / (4 * (calls + 1) * typical)), 2)
    samples: dict[str, list[float]] = {side: [] for side in sides}
    ratios: list[float] = []
    while True:
        started = time.monotonic()
        new.lab.progress(f"taking turns, {len(ratios)} pairs of processes so far")
        if ratios:
            _renew(sides, len(ratios))
        ratios.append(_take_turns(sides, calls, rounds, len(ratios), samples))
        over = len(ratios) == LOOKS[-1] or (len(ratios) >= MIN_PAIRS and 2 * time.monotonic() - started > deadline)
        if (over or len(ratios) in LOOKS) and ((change := judge(ratios)).verdict != "unclear" or over):
            break
    timings = {
        side: Timing(
            trial.case, samples[side], describe(trial, statistics.median(samples[side]), verdicts[side], peaks)
        )
        for side, trial in sides.items()
    }
    return Outcome(change, len(ratios), timings)


def _check(sides: Mapping[str, Trial]) -> dict[str, Verdict]:
    verdicts, failures = {}, {}
    for side, trial in sides.items():
        try:
            verdicts[side] = trial.check()
        except KernelFailure as failure:
            failures[side] = str(failure)
    if failures:
        raise Wrong(failures)
    return verdicts


def _renew(sides: Mapping[str, Trial], pair: int) -> None:
    for trial in sides.values():
        trial.lab.renew(trial.adapter, supervisor=pair % PAIRS_PER_SUPERVISOR == 0)
    # Whichever loads first may get the better memory.
    for side in _order(pair):
        with _blaming(side, sides[side]):
            sides[side].bind()


def _take_turns(
    sides: Mapping[str, Trial], calls: int, rounds: int, pair: int, samples: dict[str, list[float]]
) -> float:
    """The median log ratio of neighbouring turns. A side is frozen while it waits, since kernels' threads spin."""
    ratios = []
    try:
        for trial in sides.values():
            trial.worker.ask("rewind")
            trial.worker.freeze()
        for number in range(rounds):
            medians = {}
            for side in _order(pair + number):
                sides[side].worker.thaw()
                with _blaming(side, sides[side]):
                    turn = _turn(sides[side], calls)
                sides[side].worker.freeze()
                samples[side] += turn
                medians[side] = statistics.median(turn)
            ratios.append(math.log(medians["new"] / medians["base"]))
    finally:
        for trial in sides.values():
            trial.worker.thaw()
    for side, trial in sides.items():
        with _blaming(side, trial):
            trial.check_again()
    return statistics.median(ratios)


def _turn(trial: Trial, calls: int) -> list[float]:
    """The first call wakes the kernel's threads, and is not counted."""
    samples: list[float] = trial.worker.ask("sample", math.inf, calls + 1, True, trial.case.cache == "cold")[0]
    return samples[1:]


def _order(number: int) -> tuple[str, str]:
    return ("new", "base") if number % 2 else ("base", "new")


@contextmanager
def _blaming(side: str, trial: Trial) -> Iterator[None]:
    try:
        yield
    except KernelFailure as failure:
        trial.lab.distrust(trial.adapter, trial.case)
        raise Wrong({side: str(failure)}) from None
