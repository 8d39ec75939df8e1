"""A finished timing goes to pytest-benchmark, is saved at once, and is held against the baseline."""

from collections.abc import Generator, Sequence
from dataclasses import replace
from importlib.metadata import version
from typing import Any

import pytest

from ..core.counts import Counted
from ..core.outcome import Outcome
from ..core.report import Finding
from ..measure.results import Timing
from ..runs.journal import Journal
from ..runs.saved import Failure, Selection, case_name
from .bridge import BenchmarkBridge, label_group
from .items import FINDINGS, file_of, repeated_names
from .options import REPEATABLE, SINGLE, value_of
from .record import first_line, record_of
from .regression import RegressionCheck

# These choose neither the cases nor their workloads.
NEUTRAL = ("moe_require", "moe_python", "moe_faults", "moe_compare", "moe_threshold", "moe_timeout", "moe_dump")
PYTEST_OPTIONS = ("keyword", "markexpr", "deselect", "ignore", "ignore_glob", "lf", "stepwise")


def selection_of(config: pytest.Config, benchmarks: Sequence[pytest.Item]) -> Selection:
    """What a run is meant to time, so that a lost case can later be told from one that was left out."""
    given = {name: value_of(config, name) for name in (*REPEATABLE, *SINGLE) if name not in NEUTRAL}
    given |= {name: config.getoption(name, None) for name in PYTEST_OPTIONS}
    given["paths"] = sorted(config.args) if config.args_source == config.ArgsSource.ARGS else None
    # Another release of the suite may have other cases.
    given["release"] = version("pytest-moeperf")
    options = {name: str(value) for name, value in given.items() if value}
    return Selection(options, {_saved_name(item): "" for item in benchmarks})


def _saved_name(item: pytest.Item) -> str:
    return f"{file_of(item)}::{case_name(item.name)}"


class RunSaver:
    def __init__(self, config: pytest.Config, collected: Sequence[pytest.Item], chosen: Sequence[pytest.Item]) -> None:
        """`collected` also has the benchmarks that were deselected, which may share a name with a chosen one."""
        self._bridge, self._repeated = BenchmarkBridge(config), repeated_names(collected)
        self._regressions = RegressionCheck(config, self._bridge, self._repeated)
        self._journal = Journal(self._bridge.take_over_saving(), selection_of(config, chosen))

    def add(self, item: pytest.Item, timing: Timing) -> None:
        row = record_of(item).row = replace(timing.row, test_file=file_of(item))
        self._bridge.replay(item, row, timing.samples, case_name(item.name) in self._repeated)
        complaint = self._regressions.complaint(item, row)
        self._journal.status.gate_failed |= bool(complaint) or self._regressions.is_inconclusive
        self._journal.write(self._bridge.document)
        if complaint:
            pytest.fail(complaint, pytrace=False)

    def add_counted(self, counted: Counted) -> None:
        """A test may run again, once for each autotune config."""
        if counted not in self._journal.status.counted:
            self._journal.status.counted.append(counted)
        self._journal.write(self._bridge.document)

    def add_untimed(self, item: pytest.Item, report: pytest.TestReport, error: BaseException | None) -> None:
        """For a benchmark that did not pass. One that failed only for being slower has been saved already."""
        record, status = record_of(item), self._journal.status
        if record.row:
            return
        if report.failed and record.failure is not Outcome.STOPPED:
            message = record.wrong or f"the test failed: {first_line(error)}"
            status.failed.append(Failure(case_name(item.name), message, file_of(item)))
            self._journal.write(self._bridge.document)
            return
        status.selection.benchmarks[_saved_name(item)] = getattr(report, "wasxfail", "") or first_line(error)
        if record.failure is Outcome.STOPPED or record.could_not_run:
            status.stopped.append(_saved_name(item))

    def pytest_sessionfinish(self, session: pytest.Session) -> None:
        stopped = session.exitstatus in (pytest.ExitCode.INTERRUPTED, pytest.ExitCode.INTERNAL_ERROR)
        self._journal.status.complete = not (stopped or session.shouldfail or session.shouldstop)
        gaps = self._regressions.gaps(self._journal.status)
        self._journal.status.gate_failed |= bool(gaps)
        self._journal.write(self._bridge.document, last=True)
        self._bridge.fit_table()
        session.config.stash[FINDINGS] += gaps
        session.config.stash[FINDINGS] += [Finding(Outcome.BROKEN, problem) for problem in self._journal.problems()]

    @pytest.hookimpl(wrapper=True)
    def pytest_benchmark_group_stats(self) -> Generator[None, Any, Any]:
        groups = yield
        for _, results in groups:
            label_group(results)
        return groups

    def pytest_terminal_summary(self, terminalreporter: pytest.TerminalReporter) -> None:
        for path in self._journal.saved():
            terminalreporter.write_line(f"Saved benchmark data in: {path}")
