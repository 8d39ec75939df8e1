"""Checking and timing one or more kernels. pytest and the command line both come through `check_and_time`.

Kernels take short turns, so that the machine's drift falls on all of them alike. A round is one turn of each, and a
heat is a stretch of rounds in one set of worker processes. The same kernel runs a little faster in one process than in
another, so fine comparisons need many heats.
"""

import math
import random
import secrets
import statistics
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace

from ..errors import KernelFailure
from ..row import CROWDED, MachineState, Row
from ..worker.host import Host, Turn
from .audit import Audit
from .controls import MachineWatch
from .job import ranking_group
from .rows import Peaks, make_row, measure_peaks
from .trial import Trial

# Noise that outlasts a turn falls on every kernel alike, so turns are short. A kernel that is alone gets longer ones.
TURN_SECONDS, LONE_TURN_SECONDS = 0.002, 0.02
LONGEST_TURN = 0.06
# Waking a kernel's threads adds nothing that matters to a call as long as this.
NO_WAKING_SECONDS = 0.03
# During a long warm-up the worker reports back this often, so that a hang is noticed.
REPORT_SECONDS = 0.25
# A heat has at least this many audited calls, or as many as take this long.
AUDITS, AUDIT_SECONDS = 12, 0.1


@dataclass(frozen=True)
class Limits:
    """How long one heat lasts, for each kernel. These are pytest-benchmark's options of the same names."""

    max_time: float
    min_rounds: int
    precision: float = 0
    confidence: float = 0.99
    warmup_iterations: int = 0
    disable_gc: bool = False
    patience: float = 0
    """The seconds that a heat may spend on rounds that it then throws away, because other programs took its cores."""
    alarms: tuple[type[BaseException], ...] = ()
    """Exceptions that a timeout may raise at any moment. They fail the kernel that was being waited for."""


Heats = list[list[float]]
"""For each heat, the median call of each turn."""


@dataclass(frozen=True)
class Timing:
    group: str
    """The name of the group in pytest-benchmark's table."""
    row: Row
    samples: list[float]
    heats: Heats


Outcome = Timing | KernelFailure | KeyboardInterrupt


def check_and_time(
    trials: Sequence[Trial],
    limits: Limits,
    another_heat: Callable[[list[Heats]], bool] = lambda _: False,
    watch: MachineWatch | None = None,
) -> list[Outcome]:
    """Returns an outcome for each trial. The trials must have different seats.

    `another_heat` gets the heats of the kernels that have not failed. Ctrl-C ends the timing early: the kernel that it
    met gets it as its outcome, and so do those that had not been checked yet.
    """
    with trials[0].pool.inputs.pinned(trial.case for trial in trials):
        turns = _Turns([_Entrant(trial) for trial in trials], limits)
        try:
            turns.check()
            machine = turns.run_heat(watch)
            while turns.running and not turns.interrupt and another_heat([each.medians for each in turns.running]):
                turns.renew_workers()
                turns.run_heat(None)
            return turns.outcomes(machine)
        finally:
            for trial in trials:
                trial.worker.thaw()


class _Entrant:
    """One kernel on its way through `check_and_time`."""

    peaks: Peaks

    def __init__(self, trial: Trial) -> None:
        self.trial = trial
        self.outcome: Outcome | None = None
        self.heats: list[list[Turn]] = []
        self.fastest_call = math.inf

    @property
    def medians(self) -> Heats:
        return [[statistics.median(turn.samples) for turn in heat] for heat in self.heats]

    def check(self) -> None:
        self.trial.worker.thaw()
        self._audit = Audit(self.trial)
        self.verdict = self._audit.check()
        self.monitor = self.trial.job.device.monitor(self.trial.library.card)
        self.trial.worker.freeze()

    def bind_anew(self) -> None:
        self.trial.worker.thaw()
        self.trial.bind()
        self._audit.begin()

    def judge_heat(self) -> None:
        self.trial.worker.thaw()
        self._audit.finish(min(math.ceil(AUDIT_SECONDS / self.fastest_call), AUDITS), _unforeseeable())

    def take_turn(self, seconds: float, most: int, limits: Limits, wake: bool, seed: int) -> Turn:
        """A kernel is frozen whenever it waits, because its threads would spin."""
        worker, cold = self.trial.worker, self.trial.case.cache == "cold"
        with self.trial.blamed("while being timed, "):
            worker.thaw()
            turn = worker.call(Host.sample, seconds, most, cold, limits.disable_gc, wake, seed)
            worker.freeze()
        # On a card, emptying the cache takes time too.
        call = turn.seconds / len(turn.samples) if self.trial.job.device.is_card else min(turn.samples)
        self.fastest_call = max(min(self.fastest_call, call), 1e-7)
        return turn

    def warm_up(self, limits: Limits) -> None:
        calls = 0
        while calls < (wanted := max(limits.warmup_iterations, 1)):
            calls += len(self.take_turn(REPORT_SECONDS, wanted - calls, limits, False, _unforeseeable()).samples)

    def finish(self, machine: MachineState) -> None:
        trial, turns = self.trial, [turn for heat in self.heats for turn in heat]
        samples = [sample for turn in turns for sample in turn.samples]
        median = statistics.median(samples)
        trial.worker.thaw()
        with trial.blamed("after timing, "):
            device = self.monitor.state(trial.worker.call(Host.device_state))
        self.judge_heat()
        trial.worker.freeze()
        starved, wanted = (
            statistics.median(getattr(turn, name) for turn in turns) for name in ("starved", "cores_wanted")
        )
        machine = replace(machine, starved=starved, cores_wanted=wanted)
        row = self._audit.signed(make_row(trial, median, self.verdict, self.peaks, device, machine))
        self.outcome = Timing(ranking_group(trial.job), row, samples, self.medians)


@dataclass(frozen=True)
class _Round:
    turns: dict[_Entrant, Turn]
    controls: dict[str, float]

    @property
    def seconds(self) -> float:
        return sum(turn.seconds for turn in self.turns.values())

    @property
    def crowded(self) -> bool:
        return statistics.fmean([turn.starved for turn in self.turns.values()] or [0]) > CROWDED


class _Tally:
    def __init__(self) -> None:
        self.rounds: list[_Round] = []
        self.samples: dict[_Entrant, list[float]] = defaultdict(list)
        self.seconds = 0.0

    def add(self, latest: _Round) -> None:
        self.rounds.append(latest)
        self.seconds += latest.seconds
        for entrant, turn in latest.turns.items():
            self.samples[entrant] += turn.samples


class _Turns:
    def __init__(self, entrants: list[_Entrant], limits: Limits) -> None:
        self._entrants, self._limits = entrants, limits
        self._pool = entrants[0].trial.pool
        self._rounds, self._chance = 0, random.Random()
        self.interrupt: KeyboardInterrupt | None = None

    @property
    def running(self) -> list[_Entrant]:
        return [each for each in self._entrants if each.outcome is None]

    def check(self) -> None:
        for each in self.running:
            with self._step(each):
                each.peaks = measure_peaks(each.trial)
        self._load()
        for each in self.running:
            each.outcome = self.interrupt
            if not self.interrupt:
                with self._step(each):
                    each.check()
        for each in self.running:
            with self._step(each):
                each.warm_up(self._limits)

    def run_heat(self, watch: MachineWatch | None) -> MachineState:
        """Rounds in which other programs took the kernels' cores are made again, for as long as patience lasts."""
        clear, every = _Tally(), _Tally()
        budget, kept = self._limits.max_time * len(self.running), clear
        patience = 0 if self._pool.always_crowded else self._limits.patience
        for each in self.running:
            with self._step(each):
                each.trial.worker.thaw()
                each.trial.worker.call(Host.rewind)
                each.trial.worker.freeze()
        if watch:
            watch.start(each.trial.worker for each in self.running)
        while any(calls := [self._calls_wanted(each, kept, budget) for each in self.running]):
            every.add(latest := self._round(dict(zip(self.running, calls, strict=True)), watch))
            self._pool.progress("waiting for a free core" if latest.crowded and kept is clear else "timing")
            if not latest.crowded:
                clear.add(latest)
            if self.interrupt or every.seconds - clear.seconds > patience:
                kept = clear if self._will_do(clear, budget) else every
                if kept is clear and every.seconds >= budget:
                    break
        self._pool.always_crowded = kept is every and every.seconds > 2 * clear.seconds
        for each in self.running:
            each.heats.append([one.turns[each] for one in kept.rounds])
        return watch.finish([one.controls for one in kept.rounds]) if watch else MachineState()

    def _will_do(self, clear: _Tally, budget: float) -> bool:
        """A quarter of the time in clear rounds is worth more than all of it in crowded ones."""
        return clear.seconds >= budget / 4 and not any(self._calls_wanted(each, clear, 0) for each in self.running)

    def _calls_wanted(self, entrant: _Entrant, tally: _Tally, budget: float) -> int:
        """The calls for the kernel's next turn, or 0 if it needs no more."""
        samples = tally.samples[entrant]
        missing = max(self._limits.min_rounds, 1) - len(samples)
        if tally.seconds >= budget or self.interrupt or (missing <= 0 and _precise(samples, self._limits)):
            return max(min(missing, self._calls_per_turn(entrant)), 0)
        return self._calls_per_turn(entrant)

    def _calls_per_turn(self, entrant: _Entrant) -> int:
        """Kernels of about the same speed make the same calls, since batches and a turn's first calls differ in cost.

        This is worked out anew for each round, so that one unlucky call at the start does not set the sides apart.
        """
        own, first = entrant.fastest_call, self.running[0].fastest_call
        seconds = TURN_SECONDS if len(self._entrants) > 1 else LONE_TURN_SECONDS
        return math.ceil(seconds / (first if first / 2 <= own <= 2 * first else own))

    def _round(self, calls: dict[_Entrant, int], watch: MachineWatch | None) -> _Round:
        """Every other round runs backwards, so that no kernel always follows the same one."""
        self._rounds += 1
        turns, longest = {}, min(LONGEST_TURN, self._limits.max_time)
        # With one seed, the kernels are audited on the same calls, and so keep step in their rotations.
        seed = _unforeseeable()
        for each in self.running[:: 1 if self._rounds % 2 else -1]:
            with self._step(each):
                # A kernel that has become far slower than its fastest call is cut short.
                count, wake = calls[each] or self._calls_per_turn(each), each.fastest_call < NO_WAKING_SECONDS
                turns[each] = each.take_turn(longest, count, self._limits, wake, seed)
                each.monitor.read()
        return _Round(turns, watch.take_turn() if watch else {})

    def renew_workers(self) -> None:
        for each in self.running:
            with self._step(each):
                each.judge_heat()
                each.trial.pool.restart_worker(each.trial.job, each.trial.seat)
        self._load()
        for each in self.running:
            with self._step(each):
                each.bind_anew()
                each.take_turn(0, 1, self._limits, False, _unforeseeable())

    def _load(self) -> None:
        """Memory that is handed out at one moment can be several per cent faster than at the next.

        So the kernels load their copies of the layer in turns, and in another order each time.
        """
        loading = {each: each.trial.load_in_steps() for each in self.running}
        while loading and not self.interrupt:
            for each in self._chance.sample(list(loading), len(loading)):
                with self._step(each), each.trial.blamed():
                    each.trial.worker.thaw()
                    if next(loading[each], True):
                        del loading[each]
                    each.trial.worker.freeze()
                if each.outcome:
                    loading.pop(each, None)
                if self.interrupt:
                    break

    def outcomes(self, machine: MachineState) -> list[Outcome]:
        for each in self.running:
            with self._step(each):
                each.finish(machine)
        return [each.outcome for each in self._entrants if each.outcome is not None]

    @contextmanager
    def _step(self, entrant: _Entrant) -> Iterator[None]:
        """A failure takes one kernel out, and lets the others go on. A second Ctrl-C stops them too."""
        try:
            try:
                yield
            except self._limits.alarms as alarm:
                with entrant.trial.blamed():
                    raise KernelFailure(f"it was stopped: {alarm}") from None
        except KernelFailure as failure:
            entrant.outcome = failure
            entrant.trial.output += entrant.trial.worker.take_output()
        except KeyboardInterrupt as interrupt:
            if self.interrupt:
                raise
            entrant.outcome = self.interrupt = interrupt
            entrant.trial.pool.restart_worker(entrant.trial.job, entrant.trial.seat)


def _unforeseeable() -> int:
    return secrets.randbits(63)


def _precise(samples: list[float], limits: Limits) -> bool:
    if not limits.precision or len(samples) < 2:
        return False
    quantile = statistics.NormalDist().inv_cdf(0.5 + limits.confidence / 2)
    margin = quantile * statistics.stdev(samples) / math.sqrt(len(samples))
    return margin <= limits.precision * statistics.fmean(samples)
