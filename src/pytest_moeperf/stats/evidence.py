"""The times that have been taken so far, and what they show about any two jobs. A job is known by its number.

Jobs are interleaved in short turns, so that drift falls on all of them alike. A round is one turn of each, and a
repetition is a stretch of rounds in one set of worker processes.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import pairwise

import numpy as np

from .intervals import TABLE_RISK, Change, chained, from_repetitions, from_rounds

# The interval is looked at after these counts of repetitions. Each look costs some of the risk, so they grow by half.
LOOKS = (6, 9, 13, 20, 30, 45, 70, 120)


@dataclass(frozen=True)
class Repetition:
    turns: Mapping[int, Sequence[float]]
    """For each job that came through, the median call of its turn in each round."""
    seconds: float
    """All the time that it took, with loading and checking."""

    @cached_property
    def offsets(self) -> dict[int, float]:
        """For each job, the median over the rounds of its log time less the round's median log time."""
        logs = np.log([*self.turns.values()])
        return dict(zip(self.turns, np.median(logs - np.median(logs, axis=0), axis=1).tolist(), strict=True))


@dataclass(frozen=True)
class Evidence:
    running: tuple[int, ...]
    """The jobs that are still being compared."""
    repetitions: tuple[Repetition, ...] = ()
    seconds: float = 0
    """The time that has been spent under the present rule."""

    def shared(self, *jobs: int) -> list[Repetition]:
        return [repetition for repetition in self.repetitions if all(job in repetition.turns for job in jobs)]

    def without(self, *jobs: int) -> "Evidence":
        return replace(self, running=tuple(job for job in self.running if job not in jobs))

    def has_time(self, seconds: float) -> bool:
        """Whether another repetition like the last one would end within so many seconds."""
        return self.seconds + (self.repetitions[-1].seconds if self.seconds else 0) <= seconds

    def change(self, base: int, new: int, threshold: float = 0, risk: float = TABLE_RISK) -> Change:
        """Jobs that were never interleaved are compared through those that link them, of which there must be some."""
        if base == new or not (shared := self.shared(base, new)):
            steps = (self.change(*pair) for pair in pairwise(self.paths_from(base)[new]))
            return chained(((step.ratio, step.high) for step in steps), threshold)
        if len(shared) >= LOOKS[0]:
            return self.change_over_repetitions(base, new, threshold, risk)
        rounds = np.concatenate(
            [np.log(repetition.turns[new]) - np.log(repetition.turns[base]) for repetition in shared]
        )
        return from_rounds(rounds.tolist(), threshold, len(shared))

    def change_over_repetitions(self, base: int, new: int, threshold: float, risk: float) -> Change:
        before, after = ([repetition.offsets[job] for repetition in self.shared(base, new)] for job in (base, new))
        return from_repetitions(before, after, threshold, risk)

    def paths_from(self, start: int) -> dict[int, list[int]]:
        """For each job that can be compared with this one, the shortest chain of interleaved jobs."""
        paths, waiting = {start: [start]}, [start]
        for job in waiting:
            for other in {other for repetition in self.shared(job) for other in repetition.turns} - paths.keys():
                paths[other] = [*paths[job], other]
                waiting.append(other)
        return paths

    def fastest_first(self) -> list[int]:
        """The running jobs that can be compared with the first of them."""
        if not (measured := [job for job in self.running if self.shared(job)]):
            return []
        linked = sorted(self.paths_from(measured[0]).keys() & set(measured))
        leader = min(linked, key=lambda job: self.change(measured[0], job).ratio)
        # Its closest rivals may have been measured against it much more finely than against the first.
        return sorted(linked, key=lambda job: self.change(leader, job).ratio)
