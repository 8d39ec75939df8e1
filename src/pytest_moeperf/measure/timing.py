"""The sampler behind the scheduler: it checks kernels, and has them take short turns in their workers."""

import math
import random
import secrets
import statistics
from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from ..core.clock import running_time
from ..core.errors import FailureKind, KernelFailure, by_machine
from ..core.row import CROWDED, MachineState
from ..stats.evidence import Repetition
from ..stats.intervals import STEADY_MARGIN, from_rounds
from ..stats.rules import Group
from ..worker.host import Host, Turn
from .audit import Audit
from .checks import Check, bind, check
from .controls import MachineWatch, with_controls
from .job import Job, fit_together
from .pool import WorkerPool
from .results import Timing
from .rows import make_row, measure_peaks

# Noise that outlasts a turn falls on every kernel alike, so turns are short. A kernel that is alone gets longer ones.
TURN_SECONDS, LONE_TURN_SECONDS = 0.002, 0.02
# A kernel that has become far slower than its fastest call is cut short, so that the others still get their turns.
LONGEST_TURN = 0.06
# Waking a kernel's threads adds nothing that matters to a call as long as this.
NO_WAKING_SECONDS = 0.03
# During a long warm-up the worker reports back this often, so that a hang is noticed.
REPORT_SECONDS = 0.25
# A repetition has at least this many audited calls, so that a rare fault can show, or as many as take this long.
AUDITS, AUDIT_SECONDS = 12, 0.1
# A repetition that may end early still takes this share of its time, and this many rounds.
EARLIEST_SHARE, EARLIEST_ROUNDS = 1 / 4, 10


@dataclass(frozen=True)
class Limits:
    """How large one repetition is. The first six are pytest-benchmark's options, and hold for each kernel."""

    max_time: float
    min_rounds: int = 1
    precision: float = 0
    confidence: float = 0.99
    warmup_iterations: int = 0
    disable_gc: bool = True
    patience: float = 0
    """The seconds that it may spend on rounds that it then throws away, because other programs took its cores."""
    ends_early: bool = False
    """It ends once further rounds would hardly narrow the intervals of its kernels."""
    most_jobs: float = math.inf
    """The kernels that may be loaded at once, even where more would fit."""
    per_loading: float = 0
    """The kernels are timed for at least this share of the time that loading them took."""
    checking: float = math.inf
    """After checking a kernel for so many seconds, its remaining copies of the layer get only the first batch."""
    keeps_starved: bool = False
    """A projected time is kept even if other programs took the kernel's cores."""
    alarms: tuple[type[BaseException], ...] = ()
    """Exceptions that a timeout may raise at any moment. They fail the kernel that was being waited for."""


# A quarter of a second takes about as long as starting the workers does. Filling a large cache takes many times that,
# and then a steadier median costs less than another repetition.
BRIEF = Limits(0.25, per_loading=0.4)
# Many kernels are each timed once. That takes enough rounds for an interval, and small groups so that a budget holds.
SURVEY = Limits(0.15, min_rounds=9, patience=1, most_jobs=6)


class Timed:
    """One kernel on its way through its repetitions."""

    def __init__(self, job: Job, pool: WorkerPool) -> None:
        self.job, self._pool = job, pool
        self.check = Check(job)
        self.timing: Timing | None = None
        self.fastest_call = math.inf
        self._turns: list[Turn] = []
        self._controls: list[dict[str, float]] = []

    def unload(self) -> None:
        """The same kernel runs a little faster in one process than in another, so each repetition has a new one."""
        if self.timing:
            self._pool.restart(self.job)
        else:
            self._peaks = measure_peaks(self.job, self._pool)

    def prepare(self, limits: Limits) -> None:
        """It is checked in its first repetition. In the later ones, the audit is enough."""
        job, pool = self.job, self._pool
        bind(job, pool, pool.inputs.batches(job.case))
        if not self.timing:
            self._audit = Audit(job, pool)
            self.check = check(job, pool, (), self._audit.reference, self._audit.see, limits.checking)
            if not self.check.may_be_timed:
                return
            self.monitor = job.device.monitor(pool.usable_library(job).card)
        self._audit.begin()
        calls = 0
        while calls < (wanted := max(limits.warmup_iterations, 1)):
            calls += len(self.take_turn(REPORT_SECONDS, wanted - calls, limits, False, _unforeseeable()).samples)
        pool.worker(job).call(Host.rewind)

    def take_turn(self, seconds: float, most: int, limits: Limits, wake: bool, seed: int) -> Turn:
        cold = self.job.case.cache == "cold"
        turn = self._pool.worker(self.job).call(Host.sample, seconds, most, cold, limits.disable_gc, wake, seed)
        # On a card, emptying the cache takes time too.
        call = turn.seconds / len(turn.samples) if self.job.device.is_card else min(turn.samples)
        self.fastest_call = max(min(self.fastest_call, call), 1e-7)
        return turn

    def finish(self, rounds: Sequence["_Round"], other_load: float | None) -> None:
        """Judge the audited calls, and make the row of all its repetitions so far."""
        device = self.monitor.state(self._pool.worker(self.job).call(Host.device_state))
        self._audit.finish(min(math.ceil(AUDIT_SECONDS / self.fastest_call), AUDITS), _unforeseeable())
        self._turns += [each.turns[self] for each in rounds]
        self._controls += [each.controls for each in rounds if each.controls]
        machine = MachineState(
            other_load=other_load,
            starved=statistics.median(turn.starved for turn in self._turns),
            cores_wanted=statistics.median(turn.cores_wanted for turn in self._turns),
        )
        samples, machine = (
            [each for turn in self._turns for each in turn.samples],
            with_controls(machine, self._controls),
        )
        row = make_row(self.check, self._pool, statistics.median(samples), self._peaks, device, machine)
        self.timing = Timing(self._audit.signed(row), samples)


@dataclass(frozen=True)
class _Round:
    turns: dict[Timed, Turn]
    controls: dict[str, float]

    @cached_property
    def medians(self) -> dict[Timed, float]:
        return {kernel: statistics.median(turn.samples) for kernel, turn in self.turns.items()}

    @property
    def crowded(self) -> bool:
        return statistics.fmean([turn.starved for turn in self.turns.values()] or [0]) > CROWDED


class _Tally:
    def __init__(self) -> None:
        self.rounds: list[_Round] = []
        self.samples: dict[Timed, list[float]] = defaultdict(list)
        self.seconds = 0.0

    def add(self, latest: _Round) -> None:
        self.rounds.append(latest)
        for kernel, turn in latest.turns.items():
            self.samples[kernel] += turn.samples
            self.seconds += turn.seconds

    def medians(self, kernel: Timed) -> list[float]:
        return [each.medians[kernel] for each in self.rounds]


class WorkerSampler:
    """The scheduler's `Sampler`, on real workers. Afterwards, `kernels` has each job's check and timing."""

    def __init__(
        self, jobs: Sequence[Job], limits: Limits, memory: int, pool: WorkerPool, watch: MachineWatch | None
    ) -> None:
        self.kernels = [Timed(job, pool) for job in pool.with_replicas([*map(pool.as_served, jobs)])]
        self._limits, self._memory, self._pool, self._watch = limits, memory, pool, watch
        self._group: list[Timed] = []

    def fits(self, group: Group) -> bool:
        return len(group) <= self._limits.most_jobs and fit_together([self.kernels[n].job for n in group], self._memory)

    def repeat(self, group: Group) -> Repetition:
        start, self._group = running_time(), [self.kernels[number] for number in group]
        checks, rounds = {each: each.check for each in self._group}, list[_Round]()

        def attempt() -> None:
            for each in self._stopped:
                each.check = checks[each]
            rounds[:] = self._load_and_time()
            for failure in filter(None, (each.check.failure for each in self._stopped)):
                raise failure

        try:
            self._pool.with_retry(attempt)
        except KernelFailure as failure:
            # If no kernel's worker was stopped, that of the controls was.
            for each in [] if self._stopped else self._running:
                each.check = replace(each.check, failure=KernelFailure(str(failure), FailureKind.MACHINE))
        passed = {number: each for number, each in zip(group, self._group, strict=True) if each in self._running}
        medians = {n: [one.medians[each] for one in rounds] for n, each in passed.items()}
        return Repetition(medians, running_time() - start)

    def _load_and_time(self) -> list[_Round]:
        with self._pool.together([each.job for each in self._group]):
            for each in self._running:
                with self._step(each):
                    each.unload()
            start = running_time()
            self._load()
            least = self._limits.per_loading * (running_time() - start)
            for each in self._running:
                with self._step(each):
                    each.prepare(self._limits)
            if self._watch:
                self._watch.start(self._pool.worker(each.job) for each in self._running)
            rounds = self._take_rounds(max(self._limits.max_time * len(self._running), least))
            other_load = self._watch.other_load() if self._watch else None
            for each in self._running:
                with self._step(each, "while being timed, "):
                    each.finish(rounds, other_load)
        return rounds

    @property
    def _stopped(self) -> list[Timed]:
        return [each for each in self._group if by_machine(each.check.failure)]

    @property
    def _running(self) -> list[Timed]:
        return [each for each in self._group if each.check.may_be_timed]

    def _load(self) -> None:
        """Memory that is handed out at one moment can be several per cent faster than at the next.

        So the kernels load their copies of the layer in turns, and in another order each time.
        """
        loading = {each: self._pool.load_in_steps(each.job) for each in self._running}
        while loading:
            for each in random.SystemRandom().sample(list(loading), len(loading)):
                steps = loading.pop(each)
                with self._step(each):
                    if not next(steps, True):
                        loading[each] = steps

    def _take_rounds(self, budget: float) -> list[_Round]:
        """Rounds in which other programs took the kernels' cores are made again, for as long as patience lasts."""
        kept = clear = _Tally()
        every = _Tally()
        patience = 0 if self._pool.always_crowded else self._limits.patience
        while any(calls := [self._calls_wanted(each, kept, budget) for each in self._running]):
            # Every other round runs backwards, so that no kernel always follows the same one.
            order = list(zip(self._running, calls, strict=True))[:: -1 if len(every.rounds) % 2 else 1]
            every.add(latest := self._round(order))
            self._pool.progress("waiting for a free core" if latest.crowded and kept is clear else "timing")
            if not latest.crowded:
                clear.add(latest)
                budget = 0 if self._is_tight(clear, budget) else budget
            if every.seconds - clear.seconds > patience:
                kept = clear if self._will_do(clear, budget) else every
                if kept is clear and every.seconds >= budget:
                    break
        self._pool.always_crowded = kept is every and every.seconds > 2 * clear.seconds
        return kept.rounds

    def _is_tight(self, tally: _Tally, budget: float) -> bool:
        long_enough = tally.seconds >= EARLIEST_SHARE * budget and len(tally.rounds) >= EARLIEST_ROUNDS
        if not (self._limits.ends_early and long_enough and len(self._running) > 1):
            return False
        first, *others = np.log([tally.medians(each) for each in self._running])
        return statistics.median(from_rounds((each - first).tolist(), 0).margin for each in others) < STEADY_MARGIN

    def _will_do(self, clear: _Tally, budget: float) -> bool:
        """A quarter of the time in clear rounds is worth more than all of it in crowded ones."""
        return clear.seconds >= budget / 4 and not any(self._calls_wanted(each, clear, 0) for each in self._running)

    def _calls_wanted(self, kernel: Timed, tally: _Tally, budget: float) -> int:
        """The calls for the kernel's next turn, or 0 if it needs no more."""
        samples = tally.samples[kernel]
        missing = max(self._limits.min_rounds, 1) - len(samples)
        if tally.seconds >= budget or (missing <= 0 and _precise(samples, self._limits)):
            return max(min(missing, self._calls_per_turn(kernel)), 0)
        return self._calls_per_turn(kernel)

    def _calls_per_turn(self, kernel: Timed) -> int:
        """Kernels of about the same speed make the same calls, since batches and a turn's first calls differ in cost.

        This is worked out anew for each round, so that one unlucky call at the start does not set the sides apart.
        """
        own, first = kernel.fastest_call, self._running[0].fastest_call
        seconds = TURN_SECONDS if len(self._group) > 1 else LONE_TURN_SECONDS
        return math.ceil(seconds / (first if first / 2 <= own <= 2 * first else own))

    def _round(self, calls: list[tuple[Timed, int]]) -> _Round:
        turns, longest = {}, min(LONGEST_TURN, self._limits.max_time)
        # With one seed, the kernels are audited on the same calls, and so keep step in their rotations.
        seed = _unforeseeable()
        for each, count in calls:
            with self._step(each, "while being timed, "):
                count, wake = count or self._calls_per_turn(each), each.fastest_call < NO_WAKING_SECONDS
                turns[each] = each.take_turn(longest, count, self._limits, wake, seed)
                each.monitor.read()
        return _Round(turns, self._watch.take_turn() if self._watch else {})

    @contextmanager
    def _step(self, kernel: Timed, when: str = "") -> Iterator[None]:
        """A kernel is frozen whenever it waits, because its threads would spin. A failure lets the others go on."""
        worker = self._pool.worker(kernel.job)
        try:
            worker.thaw()
            yield
            worker.freeze()
        except KernelFailure as failure:
            kernel.check = kernel.check.failed(KernelFailure(f"{when}{failure}", failure.kind), self._pool)
        except self._limits.alarms as alarm:
            kernel.check = kernel.check.failed(KernelFailure(f"it was stopped: {alarm}", FailureKind.HANG), self._pool)


def _unforeseeable() -> int:
    return secrets.randbits(63)


def _precise(samples: list[float], limits: Limits) -> bool:
    if not limits.precision or len(samples) < 2:
        return False
    quantile = statistics.NormalDist().inv_cdf(0.5 + limits.confidence / 2)
    margin = quantile * statistics.stdev(samples) / math.sqrt(len(samples))
    return margin <= limits.precision * statistics.fmean(samples)
