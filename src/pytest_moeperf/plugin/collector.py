"""Gathers the tests' records, prints their summary, and fails a run that did not meet its requirements."""

from collections.abc import Generator

import pytest

from .items import RECORD, SESSION, is_timed
from .options import any_given, listed, value_of


class ResultCollector:
    def __init__(self, config: pytest.Config) -> None:
        self._config = config
        self._attached: list[object] = []
        self.problems: list[str] = []
        """The reasons, other than failed tests, for which the run fails."""
        self._found_benchmarks = False

    def pytest_itemcollected(self, item: pytest.Item) -> None:
        self._found_benchmarks |= is_timed(item)

    @pytest.hookimpl(wrapper=True, tryfirst=True)
    def pytest_runtest_makereport(self, item: pytest.Item) -> Generator[None, pytest.TestReport, pytest.TestReport]:
        report = yield
        if RECORD in item.stash and (report.when == "call" or (report.when == "setup" and not report.passed)):
            from .record import attach_record

            attach_record(item, report)
        return report

    def pytest_runtest_logreport(self, report: pytest.TestReport) -> None:
        if (attached := getattr(report, "moeperf", None)) is not None:
            self._attached.append(attached)

    @pytest.hookimpl(trylast=True)
    def pytest_sessionfinish(self, session: pytest.Session) -> None:
        config = self._config
        if config.option.collectonly or hasattr(config, "workerinput"):
            return
        if self._attached or self._found_benchmarks or listed(config, "moe_require") or value_of(config, "moe_compare"):
            from .record import read_records
            from .requirements import unmet_requirements

            self.problems += unmet_requirements(config, read_records(self._attached), self._found_benchmarks)
        if self.problems and session.exitstatus in (pytest.ExitCode.OK, pytest.ExitCode.NO_TESTS_COLLECTED):
            session.exitstatus = pytest.ExitCode.TESTS_FAILED

    @pytest.hookimpl(trylast=True)
    def pytest_terminal_summary(self, terminalreporter: pytest.TerminalReporter, exitstatus: int) -> None:
        found_ours = self._config.pluginmanager.has_plugin(SESSION)
        if self._attached or self.problems:
            from .record import read_records
            from .summary import write_summary

            write_summary(terminalreporter, read_records(self._attached), self.problems)
        elif exitstatus == pytest.ExitCode.NO_TESTS_COLLECTED and any_given(self._config) and not found_ours:
            terminalreporter.write_line(
                "moeperf: no MoE test is here; add --pyargs pytest_moeperf.suite for ours, "
                "or after an editable install the tests/correctness of its checkout"
            )
