"""The sampler behind the scheduler: it loads a group of kernels, and interleaves short turns of them."""

import math
import random
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace

from ..core.clock import keep_to, running_time
from ..core.errors import FailureKind, KernelFailure, OutOfTime, by_machine
from ..stats.evidence import Repetition
from ..stats.rules import Group
from .controls import MachineWatch
from .job import Job, fit_together
from .pool import WorkerPool
from .rounds import Round, RoundRule
from .timed_kernel import TimedKernel, secret_seed

# Noise that outlasts a turn falls on every kernel alike, so turns are short. A kernel that is alone gets longer ones.
TURN_SECONDS, LONE_TURN_SECONDS = 0.002, 0.02
# A kernel that has become far slower than its fastest call is cut short, so that the others still get their turns.
LONGEST_TURN = 0.06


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
    deadline: float = math.inf
    """At this `running_time`, a repetition that has not had all its rounds is given up."""
    alarms: tuple[type[BaseException], ...] = ()
    """Exceptions that a timeout may raise at any moment. They fail the kernel that was being waited for."""


# A quarter of a second takes about as long as starting the workers does. Filling a large cache takes many times that,
# and then a steadier median costs less than another repetition.
BRIEF = Limits(0.25, per_loading=0.4)
# Many kernels are each timed once. That takes enough rounds for an interval, and small groups so that a budget holds.
SURVEY = Limits(0.15, min_rounds=9, patience=1, most_jobs=6)


class WorkerSampler:
    """The scheduler's `Sampler`, on real workers. Afterwards, `kernels` has each job's check and timing."""

    def __init__(
        self, jobs: Sequence[Job], limits: Limits, memory: int, pool: WorkerPool, watch: MachineWatch | None
    ) -> None:
        served = pool.with_replicas([pool.as_served(job) for job in jobs])
        self.kernels = [TimedKernel(job, pool, limits.disable_gc) for job in served]
        self._limits, self._memory, self._pool, self._watch = limits, memory, pool, watch
        self._group: Group = ()

    def fits(self, group: Group) -> bool:
        return len(group) <= self._limits.most_jobs and fit_together([self.kernels[n].job for n in group], self._memory)

    def repeat(self, group: Group) -> Repetition:
        start, self._group = running_time(), group
        earlier_checks = {number: self.kernels[number].check for number in group}
        rounds = self._attempt()
        if stopped := self._stopped_by_machine():
            self._pool.note_retry(next(iter(stopped.values())))
            for number in stopped:
                self.kernels[number].check = earlier_checks[number]
            rounds = self._attempt()
        medians = {number: [taken.medians[number] for taken in rounds] for number in self._running}
        return Repetition(medians, running_time() - start)

    @property
    def _running(self) -> dict[int, TimedKernel]:
        return {number: self.kernels[number] for number in self._group if self.kernels[number].check.may_be_timed}

    def _stopped_by_machine(self) -> dict[int, KernelFailure]:
        failures = {number: self.kernels[number].check.failure for number in self._group}
        return {number: failure for number, failure in failures.items() if failure and by_machine(failure)}

    def _attempt(self) -> Sequence[Round]:
        try:
            with self._pool.together([self.kernels[number].job for number in self._group]):
                return self._load_and_time()
        except OutOfTime:
            # The pool does not know of a layer that is half loaded, and would never free it.
            for kernel in self._running.values():
                self._pool.restart(kernel.job)
            raise
        except KernelFailure as failure:
            # A kernel's own failure ends in `_step`, so this is that of the controls' worker.
            for kernel in self._running.values():
                kernel.check = replace(kernel.check, failure=KernelFailure(str(failure), FailureKind.MACHINE))
            return []

    def _load_and_time(self) -> Sequence[Round]:
        limits = self._limits
        for kernel in self._running.values():
            with self._step(kernel):
                kernel.unload()
        start = running_time()
        self._load()
        least_seconds = limits.per_loading * (running_time() - start)
        for kernel in self._running.values():
            with self._step(kernel):
                kernel.prepare(limits.checking, limits.warmup_iterations, limits.deadline)
        if self._watch:
            self._watch.start(self._pool.worker(kernel.job) for kernel in self._running.values())
        rounds = self._take_rounds(max(limits.max_time * len(self._running), least_seconds))
        other_load = self._watch.other_load() if self._watch else None
        controls = [taken.controls for taken in rounds if taken.controls]
        for number, kernel in self._running.items():
            with self._step(kernel, "while being timed, "):
                kernel.finish([taken.turns[number] for taken in rounds], controls, other_load)
        return rounds

    def _load(self) -> None:
        """Memory that is handed out at one moment can be several per cent faster than at the next.

        So the kernels' loads are interleaved, one copy of the layer at a time, and in another order each time.
        """
        loading = {kernel: self._pool.load_in_steps(kernel.job) for kernel in self._running.values()}
        while loading:
            for kernel in random.SystemRandom().sample(list(loading), len(loading)):
                keep_to(self._limits.deadline)
                steps = loading.pop(kernel)
                with self._step(kernel):
                    if not next(steps, True):
                        loading[kernel] = steps

    def _take_rounds(self, seconds: float) -> Sequence[Round]:
        """Returns the rounds that count."""
        limits = self._limits
        rule = RoundRule(
            seconds,
            min_samples=max(limits.min_rounds, 1),
            patience=0 if self._pool.always_crowded else limits.patience,
            ends_early=limits.ends_early,
            precision=limits.precision,
            confidence=limits.confidence,
        )
        rounds: list[Round] = []
        while not rule.is_done(rounds, list(self._running)):
            # Every other round runs backwards, so that no kernel always follows the same one.
            rounds.append(self._round(rule.last_calls(rounds, list(self._running)), backwards=len(rounds) % 2 == 1))
            is_waiting = rounds[-1].is_crowded and rule.is_patient(rounds)
            self._pool.progress("waiting for a free core" if is_waiting else "timing")
        self._pool.always_crowded = rule.waited_in_vain(rounds, list(self._running))
        return rule.counted(rounds, list(self._running))

    def _round(self, last_calls: dict[int, int], backwards: bool) -> Round:
        calls = {number: self._calls_per_turn(kernel) for number, kernel in self._running.items()}
        calls |= {number: min(calls[number], lacking) for number, lacking in last_calls.items()}
        longest = min(LONGEST_TURN, self._limits.max_time)
        # With one seed, the kernels are audited on the same calls, and so keep step in their rotations.
        seed = secret_seed()
        turns = {}
        for number in reversed(calls) if backwards else calls:
            keep_to(self._limits.deadline)
            with self._step(self.kernels[number], "while being timed, "):
                turns[number] = self.kernels[number].take_turn(longest, calls[number], seed)
        return Round(turns, self._watch.take_turn() if self._watch else {})

    def _calls_per_turn(self, kernel: TimedKernel) -> int:
        """Kernels of about the same speed make the same calls, since batches and a turn's first calls differ in cost.

        This is worked out anew for each round, so that one unlucky call at the start does not set the kernels apart.
        """
        own, first = kernel.fastest_call, next(iter(self._running.values())).fastest_call
        seconds = TURN_SECONDS if len(self._group) > 1 else LONE_TURN_SECONDS
        return math.ceil(seconds / (first if first / 2 <= own <= 2 * first else own))

    @contextmanager
    def _step(self, kernel: TimedKernel, when: str = "") -> Iterator[None]:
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
