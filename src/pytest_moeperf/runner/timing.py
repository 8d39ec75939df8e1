"""Checking and timing one or more kernels. pytest and the command line both come through `check_and_time`.

Several kernels take short turns, so that the machine's drift falls on all of them alike. A heat is one stretch of turns
in one set of worker processes. A process alone can move a time by a few per cent, so fine comparisons need many heats.
"""

import math
import statistics
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass

from ..errors import KernelFailure
from ..row import Row
from ..worker.host import Host
from .pool import SPIN_SECONDS
from .rows import make_row, measure_peaks, ranking_group
from .trial import Trial

# Noise that outlasts a turn falls on every kernel alike, so turns are short.
TURN_SECONDS = 0.008
# A kernel that runs alone reports back this often, so that a hang is noticed and progress can be shown.
REPORT_SECONDS = 0.25
# After the last heat this many calls are checked, or as many as take this long.
RECHECKS, RECHECK_SECONDS = 12, 0.1
# Workers are forked and share their supervisor's address layout, so the supervisor is renewed too.
HEATS_PER_SUPERVISOR = 5


@dataclass(frozen=True)
class Limits:
    """How long one heat lasts, for each kernel. These are pytest-benchmark's options of the same names."""

    max_time: float
    min_rounds: int
    precision: float = 0
    confidence: float = 0.99
    warmup_iterations: int = 0
    disable_gc: bool = False


Heats = list[list[float]]
"""For each heat, the median call of each turn."""


@dataclass(frozen=True)
class Timing:
    group: str
    """The name of the group in pytest-benchmark's table."""
    row: Row
    samples: list[float]
    heats: Heats


class _Entrant:
    """One kernel on its way through `check_and_time`."""

    def __init__(self, trial: Trial) -> None:
        self.trial = trial
        self.failure: KernelFailure | None = None
        self.samples: list[float] = []
        self.heats: Heats = []
        self.calls_per_turn = 1

    @contextmanager
    def step(self) -> Iterator[None]:
        """A failure takes this kernel out, and lets the others go on."""
        try:
            yield
        except KernelFailure as failure:
            self.failure = failure

    def sample(self, seconds: float, most: int, limits: Limits, wake: bool = False) -> tuple[list[float], float]:
        with self.trial.blamed("while being timed, "):
            cold = self.trial.case.cache == "cold"
            return self.trial.worker.call(Host.sample, seconds, most, cold, limits.disable_gc, wake)


def check_and_time(
    trials: Sequence[Trial], limits: Limits, another_heat: Callable[[list[Heats]], bool] = lambda _: False
) -> list[Timing | KernelFailure]:
    """Returns a timing or a failure for each trial. The trials must have different seats."""
    entrants = [_Entrant(trial) for trial in trials]
    peaks, verdicts, monitors = {}, {}, {}
    for each in entrants:
        with each.step():
            peaks[each] = measure_peaks(each.trial)
    for each in _running(entrants):
        with each.step():
            verdicts[each] = each.trial.check()
            monitors[each] = each.trial.job.device.monitor(each.trial.library.card)
    time.sleep(SPIN_SECONDS)
    _warm_up(entrants, limits)
    while True:
        _run_heat(entrants, limits, lambda each: monitors[each].read())
        if len(_running(entrants)) < len(entrants) or not another_heat([each.heats for each in entrants]):
            break
        _renew_workers(entrants)
    results: dict[_Entrant, Timing] = {}
    for each in _running(entrants):
        with each.step():
            trial, median = each.trial, statistics.median(each.samples)
            state = monitors[each].state(trial.worker.call(Host.device_state))
            trial.check_again(min(math.ceil(RECHECK_SECONDS / max(median, 1e-9)), RECHECKS))
            row = make_row(trial, median, verdicts[each], peaks[each], state)
            results[each] = Timing(ranking_group(trial.job), row, each.samples, each.heats)
    return [each.failure or results[each] for each in entrants]


def _running(entrants: Sequence[_Entrant]) -> list[_Entrant]:
    return [each for each in entrants if not each.failure]


def _warm_up(entrants: Sequence[_Entrant], limits: Limits) -> None:
    """Wake each kernel's threads, and learn how many of its calls make a turn."""
    for each in _running(entrants):
        with each.step():
            calls, spent = 0, 0.0
            while calls < max(limits.warmup_iterations, 1) or (len(entrants) > 1 and spent < TURN_SECONDS):
                samples, elapsed = each.sample(REPORT_SECONDS, max(limits.warmup_iterations - calls, 1), limits)
                calls, spent = calls + len(samples), spent + elapsed
            # The time spent counts, and not the samples, because a GPU also empties its cache for each call.
            count, first = math.ceil(TURN_SECONDS * calls / spent), entrants[0].calls_per_turn
            # Kernels of about the same speed make the same calls in each turn, since batches differ in cost.
            each.calls_per_turn = first if each is not entrants[0] and first / 2 <= count <= 2 * first else count


def _run_heat(entrants: Sequence[_Entrant], limits: Limits, after_turn: Callable[[_Entrant], None]) -> None:
    """A kernel that waits is frozen, because its threads would spin. Every other round runs in reverse order."""
    alone, starts = len(entrants) == 1, {each: len(each.samples) for each in entrants}
    budget, spent, rounds = limits.max_time * len(entrants), 0.0, len(entrants[0].heats)

    def wanted(each: _Entrant) -> int:
        samples = each.samples[starts[each] :]
        missing = max(limits.min_rounds, 1) - len(samples)
        return max(missing, 0) if spent >= budget or (missing <= 0 and _precise(samples, limits)) else 1 << 30

    for each in entrants:
        each.heats.append([])
    try:
        for each in [] if alone else entrants:
            each.trial.worker.freeze()
        while any(map(wanted, running := _running(entrants))):
            rounds += 1
            entrants[0].trial.pool.progress(f"timing, {len(running[0].samples)} calls so far")
            for each in running[:: 1 if rounds % 2 else -1]:
                with each.step():
                    if alone:
                        seconds = min(budget - spent, REPORT_SECONDS) if spent < budget else REPORT_SECONDS
                        samples, elapsed = each.sample(seconds, wanted(each), limits)
                    else:
                        each.trial.worker.thaw()
                        samples, elapsed = each.sample(math.inf, each.calls_per_turn, limits, wake=True)
                        each.trial.worker.freeze()
                    after_turn(each)
                    each.samples += samples
                    each.heats[-1].append(statistics.median(samples))
                    spent += elapsed
    finally:
        for each in entrants:
            each.trial.worker.thaw()


def _precise(samples: list[float], limits: Limits) -> bool:
    if not limits.precision or len(samples) < 2:
        return False
    quantile = statistics.NormalDist().inv_cdf(0.5 + limits.confidence / 2)
    margin = quantile * statistics.stdev(samples) / math.sqrt(len(samples))
    return margin <= limits.precision * statistics.fmean(samples)


def _renew_workers(entrants: Sequence[_Entrant]) -> None:
    heats = len(entrants[0].heats)
    for each in entrants:
        with each.step():
            each.trial.check_again()
            each.trial.pool.restart_worker(each.trial.job, each.trial.seat, heats % HEATS_PER_SUPERVISOR == 0)
    # Whichever kernel loads first may get the better memory, so the order alternates.
    for each in _running(entrants)[:: -1 if heats % 2 else 1]:
        with each.step():
            each.trial.bind()
