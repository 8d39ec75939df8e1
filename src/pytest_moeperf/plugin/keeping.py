"""What happens to a finished timing: it is saved at once, and held against the baseline."""

from pathlib import Path
from typing import Any

import msgspec
import pytest

from ..errors import BadInput
from ..history.journal import replace_file, save_numbered
from ..history.runs import Failure, Status, case_name
from .bridge import StockSession
from .regression import Gate
from .state import RECORD, TALLY, lab_session

SHARED_CORES = "xdist's workers share cores, so their times would mean nothing; run benchmarks without -n"
WANTS_TIMES = ("benchmark_save", "benchmark_autosave", "benchmark_json", "benchmark_compare", "benchmark_histogram")


class Destination:
    """A file that is rewritten whole as a run grows. Without a `path`, it takes the next number in the storage."""

    def __init__(self, stock: StockSession, name: str = "", path: Path | None = None) -> None:
        self._stock, self._name, self.path = stock, name, path
        self.problem: str | None = None

    def write(self, content: bytes, last: bool) -> None:
        try:
            if self.path is None:
                self.path = save_numbered(self._stock.platform_folder, self._name, content)
            elif last or self.path.is_file() or not self.path.exists():
                replace_file(self.path, content)
            self.problem = None
        except OSError as error:
            kept = "; it holds the earlier rows, marked incomplete" if self.path and self.path.is_file() else ""
            self.problem = f"cannot write {self.path or self._stock.folder}: {error.strerror}{kept}"


class Journal:
    """One run being saved."""

    def __init__(self, stock: StockSession, destinations: list[Destination], commit: dict[str, Any] | None) -> None:
        self._stock, self._commit, self.destinations = stock, commit, destinations
        self.status = Status(complete=False)

    def write(self, rows: list[Any], last: bool = False) -> None:
        if self.destinations and (rows or self.status.failed):
            content = self._stock.serialize(rows, msgspec.to_builtins(self.status), self._commit)
            for destination in self.destinations:
                destination.write(content, last)

    def finish(self, rows: list[Any], session: pytest.Session) -> None:
        stopped = session.exitstatus in (pytest.ExitCode.INTERRUPTED, pytest.ExitCode.INTERNAL_ERROR)
        self.status.complete = not (stopped or session.shouldfail or session.shouldstop)
        self.write(rows, last=True)
        for problem in filter(None, (destination.problem for destination in self.destinations)):
            tally: Any = session.config.pluginmanager.get_plugin(TALLY)
            tally.fail_run(problem)

    def saved(self) -> list[Path]:
        return [each.path for each in self.destinations if each.path and each.path.exists() and not each.problem]


class Keeper:
    def __init__(self, config: pytest.Config, stock: StockSession) -> None:
        self._stock, self._gate = stock, Gate(config, stock)
        name, file = stock.take_over_saving()
        destinations = [Destination(stock, name)] if name else []
        self._journal = Journal(stock, destinations + [Destination(stock, path=file)] * bool(file), None)

    def after_timing(self, item: pytest.Item) -> None:
        if "row" not in item.stash[RECORD]:
            return
        complaint = self._gate.judge(item)
        self._journal.status.gate_failed |= bool(complaint)
        self._journal.write(self._stock.rows())
        if complaint:
            pytest.fail(complaint, pytrace=False)

    def pytest_runtest_logreport(self, report: pytest.TestReport) -> None:
        record = getattr(report, "moeperf", {})
        if "timed" in record and "wrong" in record:
            self._journal.status.failed.append(Failure(case_name(record["timed"]), record["wrong"]))
            self._journal.write(self._stock.rows())

    def pytest_sessionfinish(self, session: pytest.Session) -> None:
        self._journal.finish(self._stock.rows(), session)

    def pytest_terminal_summary(self, terminalreporter: pytest.TerminalReporter) -> None:
        for path in self._journal.saved():
            terminalreporter.write_line(f"Saved benchmark data in: {path}")


class Refuser:
    """Under xdist, benchmarks are checked and then skipped. If a time was asked for, they fail."""

    def __init__(self, config: pytest.Config) -> None:
        self._wanted = any(map(config.getoption, WANTS_TIMES)) or bool(lab_session(config).settings.baseline)

    def after_timing(self, item: pytest.Item) -> None:
        if self._wanted:
            pytest.fail(f"not timed: {SHARED_CORES}", pytrace=False)
        item.stash[RECORD]["skip"] = f"checked, but not timed: {SHARED_CORES}"
        pytest.skip(item.stash[RECORD]["skip"])


def start_keeping(config: pytest.Config) -> None:
    stock = StockSession(config)
    try:
        keeper = Refuser(config) if stock.disabled_by_xdist else Keeper(config, stock)
    except BadInput as error:
        raise pytest.UsageError(str(error)) from None
    config.pluginmanager.register(keeper)
    lab_session(config).after_timing = keeper.after_timing
