"""When a repetition has had enough rounds, and which of them count. A kernel is known by its number."""

import math
import statistics
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property

import numpy as np

from ..core.row import CROWDED
from ..stats.intervals import STEADY_MARGIN, from_rounds
from ..worker.host import Turn

# A repetition that may end early still takes this share of its time, and this many rounds.
EARLIEST_SHARE, EARLIEST_ROUNDS = 1 / 4, 10
# This share of the time in quiet rounds is worth more than all of it in crowded ones.
LEAST_QUIET_SHARE = 1 / 4


@dataclass(frozen=True)
class Round:
    """One turn of each kernel, and then the controls."""

    turns: Mapping[int, Turn]
    controls: dict[str, float] = field(default_factory=dict)

    @cached_property
    def medians(self) -> dict[int, float]:
        return {kernel: statistics.median(turn.samples) for kernel, turn in self.turns.items()}

    @cached_property
    def seconds(self) -> float:
        return sum(turn.seconds for turn in self.turns.values())

    @cached_property
    def is_crowded(self) -> bool:
        """Other programs took the kernels' cores."""
        return statistics.fmean([turn.starved for turn in self.turns.values()] or [0]) > CROWDED


@dataclass(frozen=True)
class RoundRule:
    """Only quiet rounds count. Once patience has run out without enough of them, all rounds do."""

    seconds: float
    """For all the kernels together."""
    min_samples: int = 1
    patience: float = 0
    """The seconds that may go to crowded rounds."""
    ends_early: bool = False
    precision: float = 0
    confidence: float = 0.99

    def is_done(self, rounds: Sequence[Round], kernels: Sequence[int]) -> bool:
        counted = self.counted(rounds, kernels)
        if not self._has_samples(counted, kernels):
            return False
        return (
            self._is_out_of_time(rounds)
            or self._is_steady(_quiet(rounds), kernels)
            or all(self._is_precise(counted, kernel) for kernel in kernels)
        )

    def counted(self, rounds: Sequence[Round], kernels: Sequence[int]) -> Sequence[Round]:
        quiet = _quiet(rounds)
        if self.is_patient(rounds):
            return quiet
        will_do = _seconds(quiet) >= LEAST_QUIET_SHARE * self.seconds and self._has_samples(quiet, kernels)
        return quiet if will_do else rounds

    def is_patient(self, rounds: Sequence[Round]) -> bool:
        return sum(taken.seconds for taken in rounds if taken.is_crowded) <= self.patience

    def waited_in_vain(self, rounds: Sequence[Round], kernels: Sequence[int]) -> bool:
        """Crowded rounds had to count, and they took most of the time."""
        return len(self.counted(rounds, kernels)) == len(rounds) and _seconds(rounds) > 2 * _seconds(_quiet(rounds))

    def last_calls(self, rounds: Sequence[Round], kernels: Sequence[int]) -> dict[int, int]:
        """Once the time is up, the calls that each kernel still lacks. Its turn makes no more than those."""
        if not self._is_out_of_time(rounds):
            return {}
        counted = self.counted(rounds, kernels)
        lacking = {kernel: self.min_samples - len(_samples(counted, kernel)) for kernel in kernels}
        return {kernel: calls for kernel, calls in lacking.items() if calls > 0}

    def _is_out_of_time(self, rounds: Sequence[Round]) -> bool:
        return _seconds(_quiet(rounds) if self.is_patient(rounds) else rounds) >= self.seconds

    def _has_samples(self, rounds: Sequence[Round], kernels: Sequence[int]) -> bool:
        # Every turn has a sample, so the later rounds need not be counted.
        first_rounds = rounds[: self.min_samples]
        return all(len(_samples(first_rounds, kernel)) >= self.min_samples for kernel in kernels)

    def _is_steady(self, rounds: Sequence[Round], kernels: Sequence[int]) -> bool:
        """Further rounds would hardly narrow the intervals."""
        long_enough = len(rounds) >= EARLIEST_ROUNDS and _seconds(rounds) >= EARLIEST_SHARE * self.seconds
        if not (self.ends_early and long_enough and len(kernels) > 1):
            return False
        first, *others = np.log([[taken.medians[kernel] for taken in rounds] for kernel in kernels])
        margins = [from_rounds((other - first).tolist(), 0).margin for other in others]
        return statistics.median(margins) < STEADY_MARGIN

    def _is_precise(self, rounds: Sequence[Round], kernel: int) -> bool:
        samples = _samples(rounds, kernel) if self.precision else []
        if len(samples) < 2:
            return False
        quantile = statistics.NormalDist().inv_cdf(0.5 + self.confidence / 2)
        margin = quantile * statistics.stdev(samples) / math.sqrt(len(samples))
        return margin <= self.precision * statistics.fmean(samples)


def _quiet(rounds: Sequence[Round]) -> list[Round]:
    return [taken for taken in rounds if not taken.is_crowded]


def _seconds(rounds: Sequence[Round]) -> float:
    return sum(taken.seconds for taken in rounds)


def _samples(rounds: Sequence[Round], kernel: int) -> list[float]:
    return [sample for taken in rounds for sample in taken.turns[kernel].samples]
