"""A finished timing goes to pytest-benchmark, is saved at once, and is held against the baseline."""

from dataclasses import replace
from typing import Any

import pytest

from ..history.journal import Journal
from ..history.runs import Failure, case_name
from ..runner.timing import Timing
from .bridge import StockSession
from .items import COLLECTOR, file_of
from .record import record_of
from .regression import RegressionGate
from .settings import Settings


class RunSaver:
    def __init__(self, config: pytest.Config, settings: Settings, repeated: set[str]) -> None:
        """`repeated` has the names that several benchmarks share."""
        self._stock, self._repeated = StockSession(config), repeated
        self._gate = RegressionGate(config, settings, self._stock, repeated)
        self._journal = Journal(self._stock.take_over_saving())

    def add(self, item: pytest.Item, fixture: Any, timing: Timing) -> None:
        row = record_of(item).row = replace(timing.row, test_file=file_of(item))
        name = item.nodeid if item.name in self._repeated else item.name
        self._stock.replay(fixture, name, timing.group, row, timing.samples)
        complaint = self._gate.complaint(item, row)
        self._journal.status.gate_failed |= bool(complaint)
        self._journal.write(self._stock.document)
        if complaint:
            pytest.fail(complaint, pytrace=False)

    def add_failure(self, item: pytest.Item, message: str) -> None:
        self._journal.status.failed.append(Failure(case_name(item.name), message, file_of(item)))
        self._journal.write(self._stock.document)

    def pytest_sessionfinish(self, session: pytest.Session) -> None:
        stopped = session.exitstatus in (pytest.ExitCode.INTERRUPTED, pytest.ExitCode.INTERNAL_ERROR)
        self._journal.status.complete = not (stopped or session.shouldfail or session.shouldstop)
        self._journal.write(self._stock.document, last=True)
        collector: Any = session.config.pluginmanager.get_plugin(COLLECTOR)
        collector.problems += self._journal.problems()

    def pytest_terminal_summary(self, terminalreporter: pytest.TerminalReporter) -> None:
        for path in self._journal.saved():
            terminalreporter.write_line(f"Saved benchmark data in: {path}")
