"""Stopping rules. Each is a value that says which jobs have yet to be interleaved with one another."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import pairwise
from typing import Protocol, TypeVar

from ..core.outcome import Outcome
from .evidence import LOOKS, Evidence
from .intervals import LEAST_VALUES, STEADY_MARGIN, THRESHOLD, is_inconclusive

Group = tuple[int, ...]
T = TypeVar("T")
# This is the chance of any wrong interval in one command. Its cases and their looks share it.
RISK = 0.05
# In a series, steps that look like noise get only this share of the time. A real one needs the rest on a busy machine.
NOISE_SHARE = 0.4
# A step looks real if its estimate passes this share of the threshold, which leaves room for an unlucky start.
LOOKS_REAL = 2 / 3
# A case keeps this share of its time, however much the ones before it took. Most are settled within it.
LEAST_SHARE = 1 / 3
# A rival that is surely this far behind, which is twice what a lucky load can explain, is not measured again.
CLEAR_LOSS = 0.1
# More rivals would leave each too few repetitions to settle anything.
MOST_RIVALS = 3


def steps_of(series: Sequence[T]) -> list[tuple[T, T]]:
    """Its neighbours, and its two ends."""
    ends = [(series[0], series[-1])] if len(series) > 2 else []
    return [*pairwise(series), *ends]


class Rule(Protocol):
    def wanted(self, evidence: Evidence) -> list[Group]:
        """The pairs, or lone jobs, that need another repetition. The most urgent come first. None means stop."""


@dataclass(frozen=True)
class Once:
    """Every job is interleaved once with the first, or as many are as the time allows."""

    seconds: float = math.inf

    def wanted(self, evidence: Evidence) -> list[Group]:
        if not evidence.running or (evidence.seconds and not evidence.has_time(self.seconds)):
            return []
        first, *others = evidence.running
        linked = evidence.paths_from(first)
        pairs: list[Group] = [(first, other) for other in others if other not in linked]
        return pairs or ([] if evidence.shared(first) else [(first,)])


@dataclass(frozen=True)
class Again:
    """While there is time, every job is interleaved with the first until that has happened this often."""

    count: int
    seconds: float

    def wanted(self, evidence: Evidence) -> list[Group]:
        pairs = [(first, other) for first in evidence.running[:1] for other in evidence.running[1:]]
        pairs.sort(key=lambda pair: len(evidence.shared(*pair)))
        return [pair for pair in pairs if len(evidence.shared(*pair)) < self.count and evidence.has_time(self.seconds)]


@dataclass(frozen=True)
class Ranking:
    """As `Once`. While there is time, close neighbours on a steady machine are timed again, with the first."""

    seconds: float

    def wanted(self, evidence: Evidence) -> list[Group]:
        if (pairs := Once().wanted(evidence)) or not evidence.has_time(self.seconds):
            return pairs
        ties = (pair for pair in pairwise(evidence.fastest_first()) if self._wants_more(evidence, *pair))
        return [compared for pair in ties for compared in (pair, (evidence.running[0], pair[0]))]

    def _wants_more(self, evidence: Evidence, faster: int, slower: int) -> bool:
        count, change = len(evidence.shared(faster, slower)), evidence.change(faster, slower, THRESHOLD)
        # Stopping at the first interval that looks clear would part equal kernels too often.
        return (change.tied and change.margin < STEADY_MARGIN) if count == 1 else 1 < count < LOOKS[1]


@dataclass(frozen=True)
class Steps:
    """Each job is interleaved with the one before it, until their difference is clear or the time is up.

    So is the last with the first, since steps that each pass can add up to a slowdown.
    """

    threshold: float
    seconds: float
    cases: int = 1
    """The number of cases that share the risk."""
    overtime: float = 0
    """Further seconds, for the steps that a gate could neither pass nor fail."""

    def within(self, seconds_left: float, cases_left: int) -> "Steps":
        """For the next of several cases. An inconclusive one gets what the earlier left, and borrows from the later."""
        least = LEAST_SHARE * self.seconds
        seconds = min(max(seconds_left / cases_left, least), self.seconds)
        return replace(self, seconds=seconds, overtime=max(seconds_left - seconds - least * (cases_left - 1), 0))

    @property
    def risk(self) -> float:
        """The end of the time is one more look."""
        return RISK / self.cases / (len(LOOKS) + 1)

    def wanted(self, evidence: Evidence) -> list[Group]:
        steps: list[Group] = sorted(steps_of(evidence.running), key=lambda step: len(evidence.shared(*step)))
        # Fewer repetitions give no interval at all, so these are made even if they overrun the time.
        if short := [step for step in steps if len(evidence.shared(*step)) < LEAST_VALUES]:
            return short
        return [(base, new) for base, new in steps if self._wants_more(evidence, base, new, len(steps) == 1)]

    def _wants_more(self, evidence: Evidence, base: int, new: int, alone: bool) -> bool:
        change = evidence.change_over_repetitions(base, new, self.threshold, self.risk)
        if is_inconclusive(change.outcome, change.high, self.threshold):
            # A few repetitions give so wide an interval that even a threefold slowdown stays inconclusive.
            count = len(evidence.shared(base, new))
            return count < LOOKS[1] or (count < LOOKS[-1] and evidence.has_time(self.seconds + self.overtime))
        looks_real = alone or abs(math.log(change.ratio)) > LOOKS_REAL * math.log1p(self.threshold)
        has_time = evidence.has_time(self.seconds if looks_real else NOISE_SHARE * self.seconds)
        return has_time and not self.is_settled(evidence, base, new)

    def is_settled(self, evidence: Evidence, base: int, new: int) -> bool:
        """It was clear at the last look, and still is. A pair may still be timed for its neighbours' sake."""
        shared = evidence.shared(base, new)
        if not (look := max((count for count in LOOKS if count <= len(shared)), default=0)):
            return False
        at_the_look = replace(evidence, repetitions=tuple(shared[:look]))
        changes = (sample.change(base, new, self.threshold, self.risk) for sample in (at_the_look, evidence))
        return look == LOOKS[-1] or all(change.outcome is not Outcome.INCONCLUSIVE for change in changes)


@dataclass(frozen=True)
class Fastest:
    """After `Once`, the leader is interleaved with its closest rivals, until no lead can be luck or time is up."""

    seconds: float

    @property
    def steps(self) -> Steps:
        """The rule by which each rival is held against the leader."""
        return Steps(THRESHOLD, self.seconds, MOST_RIVALS)

    def wanted(self, evidence: Evidence) -> list[Group]:
        if not (order := evidence.fastest_first()) or not evidence.has_time(self.seconds):
            return []
        leader, rivals = order[0], order[1 : 1 + MOST_RIVALS]
        close = (rival for rival in rivals if evidence.change(leader, rival, CLEAR_LOSS).tied)
        return [(leader, rival) for rival in close if not self.steps.is_settled(evidence, leader, rival)]
