"""Racing many kernels or settings within a time budget: first all of them briefly, and then the close ones again."""

import math
import time
from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import TypeVar

import numpy as np

from ..errors import KernelFailure
from ..history.evidence import LOAD_MARGIN, MIN_PAIRS, THRESHOLD, Change, Conclusion, from_pairs, from_rounds
from ..machine import cache_capacity
from ..row import Row
from ..units import MIB
from .builds import Offsets, Question, paired_timing
from .job import Job, fitting_together
from .plan import CACHE_FILLS
from .pool import WorkerPool
from .timing import Limits, Timing, check_and_time
from .trial import Trial

Key = TypeVar("Key", bound=Hashable)
FIRST_GROUP, GROUP = 2, 6
# One thread reads well under this much in a turn.
TURN_BYTES = 64 * MIB
# Kernels may have the first copy of a layer in common, so most calls must go to other copies.
LEAST_COPIES = 3


@dataclass(frozen=True)
class Lap:
    """A kernel's time on one case. Its ratio to another's in the same race is free of the machine's drift."""

    seconds: float
    """For the whole layer."""
    margin: float
    """Half the width of the interval of its logarithm."""
    row: Row

    def is_behind(self, other: "Lap", factor: float = 1) -> bool:
        """Whether it surely takes more than so many times as long."""
        return math.log(self.seconds / other.seconds / factor) > math.hypot(self.margin, other.margin)


def race(
    entrants: Mapping[Key, Sequence[Job]],
    pool: WorkerPool,
    memory: int,
    limits: Limits,
    seconds: float,
    cost: Callable[[Key], float] = lambda _: 1,
    known: Mapping[Key, list[Lap]] | None = None,
) -> dict[Key, list[Lap] | KernelFailure]:
    """Each entrant has a job for each case. They run in groups, in order, and one that is right is in every group.

    `cost` guesses how long an entrant takes, in any unit. Those for which there is no time are left out of the result.
    `known` has the laps of entrants from an earlier race, with which the new ones are then comparable.
    """
    results: dict[Key, list[Lap] | KernelFailure] = dict(known or {})
    start, waiting, spent = time.monotonic(), [key for key in entrants if key not in results], 0.0
    try:
        while waiting:
            anchor = [key for key, laps in results.items() if isinstance(laps, list)][:1]
            elapsed = time.monotonic() - start
            affordable = (seconds - elapsed) * spent / elapsed if spent else math.inf
            group = list(anchor)
            for key in waiting:
                fits = all(
                    fitting_together(sharing_the_cache(jobs), memory) == len(jobs)
                    for jobs in zip(*(entrants[each] for each in (*group, key)), strict=True)
                )
                room = len(group) < (GROUP if spent else FIRST_GROUP) and (fits or group == anchor)
                if room and sum(map(cost, (*group, key))) <= affordable:
                    group.append(key)
            if group == anchor:
                break
            spent += sum(map(cost, group))
            found = _race_group({key: entrants[key] for key in group}, pool, limits, results.get(group[0]))
            results |= found
            waiting = [key for key in waiting if key not in results]
    finally:
        pool.vacate()
    return results


def sharing_the_cache(jobs: Sequence[Job]) -> list[Job]:
    """Kernels that take turns push each other's weights out of the cache, so each needs only a share of its copies.

    It must still have more than it reads in one turn. Where the cache is large, copies cost most of a race's time.
    """
    threads = [job.spec.process.threads.count if job.spec else 1 for job in jobs]

    def shared(job: Job, own_threads: int) -> Job:
        share = own_threads * max(1 / sum(threads), TURN_BYTES / (CACHE_FILLS * cache_capacity()))
        layers = job.case.plan.layers
        return Job(job.case.planned(layers=min(layers, max(math.ceil(share * layers), LEAST_COPIES))), job.spec)

    return [*map(shared, jobs, threads)]


def _race_group(
    group: Mapping[Key, Sequence[Job]], pool: WorkerPool, limits: Limits, known: list[Lap] | KernelFailure | None
) -> dict[Key, list[Lap] | KernelFailure]:
    """`known` has the first entrant's laps, if it is the anchor. Should it fail now, the others must race again."""
    seats, failures = {key: seat for seat, key in enumerate(group)}, dict[Key, KernelFailure]()
    timings: dict[Key, list[Timing]] = {key: [] for key in group}
    for jobs in zip(*group.values(), strict=True):
        left = {key: job for key, job in zip(group, jobs, strict=True) if key in timings}
        shared = zip(left, sharing_the_cache([*left.values()]), strict=True)
        trials = {key: _trial(job, pool, seats[key]) for key, job in shared}
        for key, outcome in zip(trials, check_and_time([*trials.values()], limits) if trials else [], strict=True):
            if isinstance(outcome, KeyboardInterrupt):
                raise outcome
            if isinstance(outcome, Timing):
                timings[key].append(outcome)
            else:
                failures[key] = outcome
                del timings[key]
    pool.vacate(first_seat=1)
    if not timings or (known and next(iter(group)) in failures):
        return dict(failures)
    anchor = next(iter(timings.values()))
    laps = known if isinstance(known, list) else [Lap(t.row.whole_seconds, LOAD_MARGIN, t.row) for t in anchor]
    raced = {key: [*map(_lap, own, anchor, laps)] if own is not anchor else laps for key, own in timings.items()}
    return {**raced, **failures}


def _lap(own: Timing, anchor: Timing, anchors_lap: Lap) -> Lap:
    estimate, margin = from_rounds(np.log(own.heats[0]) - np.log(anchor.heats[0]))
    return Lap(anchors_lap.seconds * math.exp(estimate), margin, own.row)


def _trial(job: Job, pool: WorkerPool, seat: int) -> Trial:
    assert job.spec is not None
    return Trial(job.spec, job.case, pool, seat)


@dataclass(frozen=True)
class Placing:
    """A finalist's time over the winner's."""

    change: Change
    row: Row

    @property
    def tied(self) -> bool:
        return self.change.conclusion is not Conclusion.SLOWER


def final(
    jobs: Mapping[Key, Job], pool: WorkerPool, memory: int, seconds: float, least_heats: int = MIN_PAIRS
) -> dict[Key, Placing | KernelFailure]:
    """Time a few finalists in many heats on fresh workers, so that no lead is luck. The winner is first."""
    shared = sharing_the_cache([*jobs.values()])
    while len(shared) > 2 and fitting_together(shared, memory) < len(shared):
        shared = sharing_the_cache([*jobs.values()][: len(shared) - 1])
    jobs = dict(zip(jobs, shared, strict=False))
    question = Question(THRESHOLD, seconds, max(len(jobs) - 1, 1), least_heats=least_heats)

    def changes(offsets: Offsets) -> list[Change]:
        best = min(offsets, key=lambda heats: from_pairs(offsets[0], heats, THRESHOLD, question.risk).ratio)
        same = Change(1, 1, 1, Conclusion.SAME)
        return [same if heats is best else from_pairs(best, heats, THRESHOLD, question.risk) for heats in offsets]

    def is_clear(offsets: Offsets) -> bool:
        return all(change.conclusion is not Conclusion.UNCLEAR for change in changes(offsets))

    trials = [_trial(job, pool, seat) for seat, job in enumerate(jobs.values())]
    outcomes = dict(zip(jobs, paired_timing(trials, replace(question, answered=is_clear), 1 << 62), strict=True))
    rows = {key: outcome.row for key, outcome in outcomes.items() if isinstance(outcome, Timing)}
    offsets = [[offset for heats in (row.paired or {}).values() for offset in heats] for row in rows.values()]
    placings = [
        (key, Placing(change, rows[key])) for key, change in zip(rows, changes(offsets) if rows else [], strict=True)
    ]
    failures = {key: outcome for key, outcome in outcomes.items() if isinstance(outcome, KernelFailure)}
    return {**dict(sorted(placings, key=lambda each: each[1].change.ratio)), **failures}
