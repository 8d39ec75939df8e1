"""Timing the tests of one table together, although pytest runs them one by one.

The first test to ask for a time has the kernels of the later tests take turns with its own. Each later test then
collects the outcome that is waiting for it.
"""

from collections.abc import Callable, Iterator, Sequence

import pytest

from ..errors import KernelFailure
from ..runner.controls import MachineWatch
from ..runner.job import ranking_group
from ..runner.ranking import rank
from ..runner.timing import Limits, Outcome, Timing
from ..runner.trial import Trial
from ..text import grouped
from .bridge import benchmark_option
from .items import parameter_of
from .settings import Settings

# A heat may wait this many times --benchmark-max-time for other programs to leave its cores.
PATIENCE = 20
MOST_PATIENCE_SECONDS = 30


class TableTimer:
    def __init__(
        self, items: Sequence[pytest.Item], settings: Settings, can_run: Callable[[pytest.Item], Trial | None]
    ) -> None:
        """`can_run` gives a trial for a test that is going to run, and None for any other."""
        self._settings, self._can_run = settings, can_run
        self._waiting = grouped(items, _table_of)
        self._ready: dict[pytest.Item, tuple[Trial, Outcome]] = {}
        self._interrupted = False

    def time(self, item: pytest.Item, trial: Trial) -> Timing:
        if item not in self._ready or self._ready[item][0].job != trial.job:
            self._time_table(item, trial)
        timed, outcome = self._ready.pop(item)
        if timed is not trial:
            trial.verdicts += timed.verdicts
            trial.failures[:] = timed.failures
            trial.isas |= timed.isas
            trial.arithmetics |= timed.arithmetics
            trial.output += timed.output
        if not isinstance(outcome, Timing):
            raise outcome
        return outcome

    def begin(self, item: pytest.Item) -> None:
        """After Ctrl-C, only the tests whose kernels have finished still run."""
        if item in (table := self._waiting.get(_table_of(item), [])):
            table.remove(item)
        if self._interrupted and not isinstance(self._ready.get(item, (None, None))[1], Timing | KernelFailure):
            raise KeyboardInterrupt

    def _time_table(self, item: pytest.Item, trial: Trial) -> None:
        trials = {item: trial, **dict(self._rivals(item, trial))}
        process = trial.spec.process if trial.spec.process.in_process else self._settings.process
        watch = None if trial.job.device.is_card else MachineWatch(trial.pool.control_worker(process))
        outcomes = rank(list(trials.values()), _limits(item), self._settings.budget, watch)
        self._interrupted = any(isinstance(outcome, KeyboardInterrupt) for outcome in outcomes.values())
        self._ready |= {test: (each, outcomes.get(each, KeyboardInterrupt())) for test, each in trials.items()}

    def _rivals(self, item: pytest.Item, trial: Trial) -> Iterator[tuple[pytest.Item, Trial]]:
        """A test that times something other than its own job, or inside pytest, has none."""
        if trial.job == parameter_of(item) and not trial.spec.process.in_process:
            for other in self._waiting.pop(_table_of(item), []):
                if rival := self._can_run(other):
                    yield other, rival


def _table_of(item: pytest.Item) -> object:
    """Tests share a table if they differ only in their kernel and its format."""
    if not (job := parameter_of(item) if hasattr(item, "callspec") and "moe_case" in item.callspec.params else None):
        return None
    others = {name: index for name, index in item.callspec.params.items() if name != "moe_case"}  # type: ignore[attr-defined]
    return item.nodeid.partition("[")[0], repr(others), ranking_group(job), job.case.plan.draws


def _limits(item: pytest.Item) -> Limits:
    max_time = float(benchmark_option(item, "max_time"))
    return Limits(
        max_time=max_time,
        min_rounds=benchmark_option(item, "min_rounds"),
        precision=float(benchmark_option(item, "precision") or 0),
        confidence=float(benchmark_option(item, "confidence")),
        warmup_iterations=benchmark_option(item, "warmup_iterations") if benchmark_option(item, "warmup") else 0,
        disable_gc=benchmark_option(item, "disable_gc"),
        patience=min(PATIENCE * max_time, MOST_PATIENCE_SECONDS),
        alarms=(pytest.fail.Exception,),
    )
