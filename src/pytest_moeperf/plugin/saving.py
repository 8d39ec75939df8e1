"""A finished timing goes to pytest-benchmark, is saved at once, and is held against the baseline."""

from dataclasses import replace
from typing import Any

import pytest

from ..history.journal import Journal
from ..history.runs import Failure, case_name
from ..runner.timing import Timing
from .bridge import BenchmarkBridge, shorten_names
from .items import COLLECTOR, file_of
from .record import record_of
from .regression import RegressionGate
from .selection import saved_name, selection_of
from .settings import Settings


class RunSaver:
    def __init__(
        self, config: pytest.Config, settings: Settings, repeated: set[str], benchmarks: list[pytest.Item]
    ) -> None:
        """`repeated` has the names that several benchmarks share."""
        self._bridge, self._repeated = BenchmarkBridge(config), repeated
        self._gate = RegressionGate(config, settings, self._bridge, repeated)
        self._journal = Journal(self._bridge.take_over_saving())
        self._selection = self._journal.status.selection = selection_of(config, benchmarks)

    def add(self, item: pytest.Item, fixture: Any, timing: Timing) -> None:
        row = record_of(item).row = replace(timing.row, test_file=file_of(item))
        self._bridge.replay(fixture, item.name, timing.group, row, timing.samples, item.name in self._repeated)
        complaint = self._gate.complaint(item, row)
        self._journal.status.gate_failed |= bool(complaint)
        self._journal.write(self._bridge.document)
        if complaint:
            pytest.fail(complaint, pytrace=False)

    def add_failure(self, item: pytest.Item, message: str) -> None:
        self._journal.status.failed.append(Failure(case_name(item.name), message, file_of(item)))
        self._journal.write(self._bridge.document)

    def add_skip(self, item: pytest.Item, reason: str) -> None:
        self._selection.benchmarks[saved_name(item)] = reason

    def pytest_sessionfinish(self, session: pytest.Session) -> None:
        stopped = session.exitstatus in (pytest.ExitCode.INTERRUPTED, pytest.ExitCode.INTERNAL_ERROR)
        self._journal.status.complete = not (stopped or session.shouldfail or session.shouldstop)
        lost = self._gate.lost(self._journal.status)
        self._journal.status.gate_failed |= bool(lost)
        self._journal.write(self._bridge.document, last=True)
        self._bridge.narrow_table()
        collector: Any = session.config.pluginmanager.get_plugin(COLLECTOR)
        collector.problems += lost + self._journal.problems()

    @pytest.hookimpl(tryfirst=True)
    def pytest_benchmark_group_stats(self, benchmarks: Any) -> None:
        shorten_names(benchmarks)

    def pytest_terminal_summary(self, terminalreporter: pytest.TerminalReporter) -> None:
        for path in self._journal.saved():
            terminalreporter.write_line(f"Saved benchmark data in: {path}")
