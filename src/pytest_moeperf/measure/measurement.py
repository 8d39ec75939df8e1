"""Measuring a list of jobs under a stopping rule. pytest and every command come through `measure`."""

import math
import uuid
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from typing import Any

from ..core.errors import Interrupted
from ..core.outcome import Outcome
from ..core.text import grouped
from ..stats.evidence import Evidence
from ..stats.intervals import LOAD_MARGIN
from ..stats.rules import Rule
from ..stats.scheduler import schedule
from .admission import why_not_projected, why_not_ranked, why_not_timed
from .controls import MachineWatch
from .job import Job
from .pool import WorkerPool
from .results import Result, Timing, admit, classify
from .settings import Settings
from .timing import Limits, WorkerSampler


@dataclass(frozen=True)
class Measurement:
    results: Sequence[Result]
    """One for each job, in order. The evidence knows the jobs by their places here."""
    evidence: Evidence

    def among(self, numbers: Iterable[int]) -> "Measurement":
        """With just these jobs running, in this order."""
        return Measurement(self.results, replace(self.evidence, running=tuple(dict.fromkeys(numbers))))

    def seconds(self, number: int) -> tuple[float, float, float]:
        """The time of a whole layer and its interval. It is set against the fastest, so no drift lies between two."""
        return self._against(self.evidence.fastest_first()[0], number)

    def all_seconds(self) -> dict[int, tuple[float, float, float]]:
        order = self.evidence.fastest_first()
        return {number: self._against(order[0], number) for number in order}

    def _against(self, leader: int, number: int) -> tuple[float, float, float]:
        timing, change = self.results[leader].timing, self.evidence.change(leader, number)
        assert timing is not None
        seconds, spread = timing.row.layer_seconds * change.ratio, math.exp(max(change.margin, LOAD_MARGIN))
        return seconds, seconds / spread, seconds * spread

    def ranked(self) -> list[Result]:
        """The results, each row with its ties and its speed-up over the first job that was timed."""
        results, evidence = list(self.results), self.evidence
        if len(linked := sorted(n for n in evidence.fastest_first() if not results[n].possible_fault)) > 1:
            labels = {number: results[number].job.label for number in linked}
            for number in linked:
                speedup = evidence.change(number, linked[0])
                results[number] = _with_row(
                    results[number],
                    speedup=speedup.ratio,
                    speedup_low=speedup.low,
                    speedup_high=speedup.high,
                    speedup_over=labels[linked[0]],
                    tied_with=[labels[n] for n in linked if n != number and evidence.change(number, n).tied],
                )
        return results

    def paired(self, risk: float) -> list[Result]:
        """The results, each row with its times in the repetitions, from which saved runs are compared later."""
        by_group = grouped(self.evidence.repetitions, lambda repetition: tuple(repetition.turns))
        groups = {uuid.uuid4().hex[:12]: same for members, same in by_group.items() if len(members) > 1}

        def offsets(number: int) -> dict[str, list[float]]:
            return {key: [r.offsets[number] for r in same] for key, same in groups.items() if number in same[0].turns}

        numbered = enumerate(self.results)
        return [_with_row(result, paired=offsets(number), paired_risk=risk) for number, result in numbered]


def admitted(jobs: Sequence[Job], settings: Settings, pool: WorkerPool) -> Measurement:
    """A measurement that has not begun. The jobs that may be timed or counted are running."""
    for job in jobs if len(jobs) <= pool.most_servers else ():
        pool.worker(job).warm_up()
    results = []
    for job in jobs:
        pool.progress(f"asking {job.spec.title}")
        result = admit(job, settings, pool)
        if result.outcome is Outcome.UNMEASURED and not job.is_counted and (refusal := why_not_timed(job, pool)):
            result = classify(job, refusal, settings, pool)
        results.append(result)
    return Measurement(results, Evidence(tuple(n for n, r in enumerate(results) if r.outcome is Outcome.UNMEASURED)))


def measure(
    so_far: Measurement,
    rule: Rule,
    limits: Limits,
    settings: Settings,
    pool: WorkerPool,
    watch: MachineWatch | None = None,
) -> Measurement:
    """Check and time the running jobs until the rule is content. As many are interleaved as fit the budget."""
    sampler = WorkerSampler([result.job for result in so_far.results], limits, settings.budget, pool, watch)
    try:
        return _concluded(so_far, schedule(rule, sampler, so_far.evidence), sampler, limits, settings, pool)
    except Interrupted as interruption:
        raise Interrupted(_concluded(so_far, interruption.finished, sampler, limits, settings, pool)) from None
    finally:
        pool.close_replicas()


def _concluded(
    so_far: Measurement,
    evidence: Evidence,
    sampler: WorkerSampler,
    limits: Limits,
    settings: Settings,
    pool: WorkerPool,
) -> Measurement:
    results = list(so_far.results)
    for number, kernel in enumerate(sampler.kernels):
        if not kernel.check.may_be_timed:
            results[number] = classify(results[number].job, kernel.check, settings, pool)
        elif timing := kernel.timing:
            refusal = why_not_projected(replace(timing.row, starved=0) if limits.keeps_starved else timing.row)
            result = classify(results[number].job, refusal or kernel.check, settings, pool)
            result = result if result.refusal else replace(result, timing=timing)
            caveat = f"it is not ranked, since it may meet a {result.possible_fault}"
            results[number] = _with_row(result, caveats=[caveat]) if result.possible_fault else result
            rivals = [] if number in evidence.running else [sampler.kernels[n].job for n in evidence.running]
            if reason := why_not_ranked(kernel.job, rivals, settings.budget):
                results[number] = _with_row(result, caveats=[f"it is not ranked, since {reason}"])
    over = (n for n, result in enumerate(results) if result.outcome not in (Outcome.CORRECT, Outcome.UNMEASURED))
    return Measurement(results, evidence.without(*over))


def _with_row(result: Result, **changes: Any) -> Result:
    timing = result.timing
    return replace(result, timing=Timing(replace(timing.row, **changes), timing.samples)) if timing else result
