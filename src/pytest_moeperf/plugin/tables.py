"""Timing the tests of one table together, although pytest runs them one by one.

The first test to ask for a time has the kernels of the later tests interleaved with its own. Each later test then
collects the result that is waiting for it.
"""

from collections.abc import Sequence

import pytest

from ..core.text import grouped
from ..measure.admission import why_not_run
from ..measure.controls import MachineWatch
from ..measure.job import NO_KERNEL, Job
from ..measure.measurement import admitted, measure
from ..measure.pool import WorkerPool
from ..measure.results import Result
from ..measure.settings import Settings
from ..measure.timing import Limits
from ..stats.rules import Ranking
from .bridge import benchmark_option
from .items import parameter_of
from .options import keeps_times
from .requirements import missing_hardware

# A table may wait this many times --benchmark-max-time for other programs to leave its cores. Longer spells are rare.
PATIENCE, MOST_PATIENCE_SECONDS = 20, 30
# A table with ties may take this many times --benchmark-max-time in all. That suits two or three kernels.
TIE_BREAKING = 15


class TableTimer:
    def __init__(self, benchmarks: Sequence[pytest.Item], settings: Settings, pool: WorkerPool) -> None:
        self._settings, self._pool = settings, pool
        unskipped = (item for item in benchmarks if not item.get_closest_marker("skip"))
        self._waiting = {
            item: _table_of(item) for item in unskipped if not why_not_run(parameter_of(item), settings.budget)
        }
        self._ready: dict[pytest.Item, Result] = {}
        self._to_time = len(self._waiting)

    def pytest_runtestloop(self, session: pytest.Session) -> None:
        """The progress line counts the tests that pytest's header does, with those that skip or are not timed."""
        self._pool.progress.total = len(session.items)

    def pytest_runtest_logfinish(self) -> None:
        self._pool.progress.done += 1

    def begin(self, item: pytest.Item) -> None:
        """A test that has begun is no longer a rival for a later one."""
        self._waiting.pop(item, None)

    def time(self, item: pytest.Item, job: Job) -> Result:
        if item not in self._ready or self._ready[item].job != job:
            jobs = {item: job} | {rival: parameter_of(rival) for rival in self._take_rivals(item, job)}
            # All are interleaved with the first, so that is the baseline if there is one.
            items = sorted(jobs, key=lambda test: jobs[test].spec.adapter.baseline != jobs[test].case.format)
            self._ready |= zip(items, self._ranked([jobs[test] for test in items], _limits(item)), strict=True)
            self._pool.progress.estimate(self._to_time - len(self._waiting), self._to_time)
        return self._ready.pop(item)

    def _ranked(self, jobs: list[Job], limits: Limits) -> list[Result]:
        settings, pool, process = self._settings, self._pool, jobs[0].spec.process
        controls = pool.control_worker(process if process.in_process else settings.process)
        watch = None if jobs[0].device.is_gpu else MachineWatch(controls)
        rule = Ranking(TIE_BREAKING * limits.max_time)
        return measure(admitted(jobs, settings, pool), rule, limits, settings, pool, watch).ranked()

    def _take_rivals(self, item: pytest.Item, job: Job) -> list[pytest.Item]:
        """The later tests that are sure to want a time. One that times another job, or inside pytest, has none."""
        if job != parameter_of(item) or job.spec.process.in_process:
            return []
        table = grouped(self._waiting, self._waiting.__getitem__).get(_table_of(item), [])
        for rival in table:
            del self._waiting[rival]
        plain = (test for test in table if not any(mark.name in ("skipif", "xfail") for mark in test.iter_markers()))
        return [test for test in plain if parameter_of(test).spec is not NO_KERNEL and not missing_hardware(test)]


def _table_of(item: pytest.Item) -> object:
    """Tests share a table if they differ only in their kernel and its format."""
    job, others = parameter_of(item), {**getattr(item, "callspec").params, "moe_case": None}  # noqa: B009
    return item.nodeid.partition("[")[0], repr(others), job.table, job.case.plan.draws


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
        # A saved run is compared by its own samples, and not through the kernels that were interleaved with it.
        ends_early=not (keeps_times(item.config) or benchmark_option(item, "precision")),
        alarms=(pytest.fail.Exception,),
    )
