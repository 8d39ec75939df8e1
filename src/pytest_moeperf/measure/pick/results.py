"""What `pick` has learnt about each job. A job here is an offer's: the model's whole layer, in one format."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property

import numpy as np

from ...core.outcome import Outcome
from ...stats.evidence import Evidence
from ..job import Job
from ..measurement import Measurement
from ..results import Result
from .offers import Offer

NOTHING_MEASURED = Measurement((), Evidence(()))


@dataclass(frozen=True)
class Phase:
    """Decode or prefill. Each job is timed on a reduced layer."""

    numbers: Mapping[Job, int] = field(default_factory=dict)
    """The number by which the measurement knows each job."""
    measurement: Measurement = NOTHING_MEASURED
    """The jobs that have been timed are the running ones."""

    @cached_property
    def results(self) -> Mapping[Job, Result]:
        return {job: self.measurement.results[number] for job, number in self.numbers.items()}

    @cached_property
    def token_seconds(self) -> Mapping[Job, np.ndarray]:
        """The time of one token in one layer, and the two ends of its interval. The fastest job comes first."""
        job_of = {number: job for job, number in self.numbers.items()}
        return {
            job_of[number]: np.array(seconds) / self.measurement.results[number].job.case.tokens
            for number, seconds in self.measurement.all_seconds().items()
        }

    def jobs_within(self, seconds: float) -> float:
        """How many could be timed in so many seconds, if each takes as long as those of the last repetition did."""
        timed = [repetition for repetition in self.measurement.evidence.repetitions if repetition.turns]
        return seconds * len(timed[-1].turns) / timed[-1].seconds if timed else 0

    def in_all_layers(self, offer: Offer) -> np.ndarray | None:
        """As `token_seconds`, once all the offer's jobs have been timed."""
        if not all(job in self.token_seconds for job in offer.layers):
            return None
        return np.asarray(sum(count * self.token_seconds[job] for job, count in offer.layers.items()))

    def among(self, jobs: Iterable[Job]) -> Measurement:
        return self.measurement.among(self.numbers[job] for job in jobs)

    def continued(self, measured: Measurement, timed_before: Iterable[Job]) -> "Phase":
        running = [*(self.numbers[job] for job in timed_before), *measured.evidence.running]
        return replace(self, measurement=measured.among(running))


@dataclass(frozen=True)
class FullCheck:
    """A job's check with all the model's experts, which a reduced layer lacks."""

    result: Result
    gap: str | None = None
    """Why it could not run for some count of tokens."""


@dataclass(frozen=True)
class PickResults:
    decode: Phase = Phase()
    prefill: Phase = Phase()
    ruled_out: Mapping[Job, Result] = field(default_factory=dict)
    """The jobs that could run, and could never be chosen."""
    full_checks: Mapping[Job, FullCheck] = field(default_factory=dict)
    format_errors: Mapping[str, float] = field(default_factory=dict)
    free_gpu_memory: Mapping[Job, int] = field(default_factory=dict)

    @cached_property
    def failures(self) -> Mapping[Job, Result]:
        """For each job that is out of the running, the first result that says why."""
        checked = {job: check.result for job, check in self.full_checks.items()}
        failures: dict[Job, Result] = {}
        for results in (self.decode.results, self.prefill.results, self.ruled_out, checked):
            for job, result in results.items():
                if result.outcome not in (Outcome.CORRECT, Outcome.UNMEASURED):
                    failures.setdefault(job, result)
        return failures

    def failures_of(self, offer: Offer) -> list[Result]:
        return [self.failures[job] for job in offer.layers if job in self.failures]
