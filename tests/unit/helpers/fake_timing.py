"""Seeded stand-ins for the clock. They test how time is spent and judged, and are no evidence about any kernel."""

import random
import statistics
from dataclasses import dataclass, field
from types import SimpleNamespace

from pytest_moeperf.core.row import DeviceState, MachineState
from pytest_moeperf.measure.checks import Check, check
from pytest_moeperf.measure.job import fit_together
from pytest_moeperf.measure.results import Timing
from pytest_moeperf.measure.rows import Peaks, make_row
from pytest_moeperf.stats.evidence import Repetition

ROUNDS = 20
STEADY = MachineState(controls={"read": 1.0}, controls_version="1", controls_spread=1.01)


@dataclass
class FakeSampler:
    """Jobs with these true times, on a machine whose speed drifts. Each job takes a second of a repetition."""

    times: list
    room: int = 100
    """The jobs that fit at once."""
    noise: float = 0.01
    """How far one load of a kernel strays."""
    seed: int = 0
    fails_in: dict = field(default_factory=dict)
    """For a job, the number of the repetition in which it fails."""
    too_large: tuple = ()
    groups: list = field(default_factory=list)

    def __post_init__(self):
        self._rng = random.Random(self.seed)

    def fits(self, group):
        return len(group) <= self.room and not set(group) & set(self.too_large)

    def repeat(self, group):
        self.groups.append(group)
        drift = [self._rng.uniform(1, 2) for _ in range(ROUNDS)]
        loads = {job: self.times[job] * self._rng.lognormvariate(0, self.noise) for job in group}
        turns = {
            job: [load * each * self._rng.lognormvariate(0, 0.01) for each in drift] for job, load in loads.items()
        }
        return Repetition({j: t for j, t in turns.items() if self.fails_in.get(j) != len(self.groups)}, len(group))


def fake_worker_sampler(seconds_of):
    """A class to take `WorkerSampler`'s place. Kernels are really checked, and `seconds_of(job)` gives their times.

    It may give a `KernelFailure` instead.
    """

    class Sampler:
        def __init__(self, jobs, limits, memory, pool, watch):
            self.kernels = [SimpleNamespace(job=job, check=Check(job), timing=None) for job in jobs]
            self._limits, self._memory, self._pool, self._rng = limits, memory, pool, random.Random(0)

        def fits(self, group):
            jobs = [self.kernels[number].job for number in group]
            return len(jobs) <= self._limits.most_jobs and fit_together(jobs, self._memory)

        def repeat(self, group):
            turns = {number: self._samples(self.kernels[number]) for number in group}
            return Repetition({number: each for number, each in turns.items() if each}, len(group))

        def _samples(self, kernel):
            if not kernel.timing:
                kernel.check = check(kernel.job, self._pool)
            if isinstance(seconds := seconds_of(kernel.job), Exception):
                kernel.check = Check(kernel.job, seconds)
            if not kernel.check.may_be_timed:
                return None
            samples = [seconds * self._rng.lognormvariate(0, 0.002) for _ in range(ROUNDS)]
            median, peaks = statistics.median(samples), Peaks(1e11, 1e12)
            kernel.timing = Timing(make_row(kernel.check, self._pool, median, peaks, DeviceState(), STEADY), samples)
            return samples

    return Sampler
