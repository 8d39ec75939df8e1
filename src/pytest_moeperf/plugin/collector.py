"""Gathers the tests' records into the run's report, from which its summary and its exit status follow."""

from collections.abc import Generator
from typing import TYPE_CHECKING, Any

import pytest

from ..core.outcome import Outcome
from ..core.report import Finding, Report
from .items import FINDINGS, LAUNCHED, RECORD, SESSION, ends_the_test, is_timed
from .options import allowed, any_given, listed, value_of

if TYPE_CHECKING:
    from .record import Record

RAN_ITS_COURSE = (pytest.ExitCode.OK, pytest.ExitCode.TESTS_FAILED, pytest.ExitCode.NO_TESTS_COLLECTED)


class ResultCollector:
    def __init__(self, config: pytest.Config) -> None:
        self._config = config
        self._attached: list[object] = []
        self._launched = config.stash[LAUNCHED] = []
        self._found_benchmarks = False
        self._report: Report[list[Record]] | None = None
        config.stash[FINDINGS] = []

    def pytest_itemcollected(self, item: pytest.Item) -> None:
        self._found_benchmarks |= is_timed(item)

    @pytest.hookimpl(wrapper=True, tryfirst=True)
    def pytest_runtest_makereport(self, item: pytest.Item) -> Generator[None, pytest.TestReport, pytest.TestReport]:
        report = yield
        if RECORD in item.stash and ends_the_test(report):
            from .record import attach_record

            attach_record(item, report)
        return report

    def pytest_runtest_logreport(self, report: pytest.TestReport) -> None:
        if (attached := getattr(report, "moeperf", None)) is not None:
            self._attached.append(attached)

    def pytest_collectreport(self, report: pytest.CollectReport) -> None:
        if (attached := getattr(report, "moeperf", None)) is not None:
            self._attached.append(attached)

    @pytest.hookimpl(optionalhook=True)
    def pytest_testnodedown(self, node: Any) -> None:
        """Under xdist, launchers run on the workers."""
        self._launched += getattr(node, "workeroutput", {}).get("moeperf_launched", [])

    @pytest.hookimpl(trylast=True)
    def pytest_sessionfinish(self, session: pytest.Session) -> None:
        config = self._config
        if hasattr(config, "workeroutput"):
            config.workeroutput["moeperf_launched"] = self._launched
        elif not config.option.collectonly:
            self._report = self._report_of(session)
            if self._report.exit_status and session.exitstatus in RAN_ITS_COURSE:
                session.exitstatus = self._report.exit_status

    def _report_of(self, session: pytest.Session) -> Report[list["Record"]]:
        config, records = self._config, list["Record"]()
        findings = list(config.stash[FINDINGS])
        for launcher, status, _ in self._launched:
            if status:
                findings.append(Finding(Outcome.UNMET, f"{launcher} exited with status {status}"))
        if self._attached or self._found_benchmarks or listed(config, "moe_require") or value_of(config, "moe_compare"):
            from .record import read_records
            from .requirements import findings_of

            records = read_records(self._attached)
            findings += findings_of(config, records, self._found_benchmarks)
        # pytest has judged the tests themselves, but to it a test that judged no kernel is a failure too.
        unjudged = sum(not record.was_judged for record in records)
        only_those_failed = unjudged > 0 and session.testsfailed == unjudged
        tests_failed = session.exitstatus == pytest.ExitCode.TESTS_FAILED and not only_those_failed
        findings.append(Finding(Outcome.WRONG if tests_failed else Outcome.CORRECT))
        allowances = allowed(config)
        return Report(records, [finding for finding in findings if finding.outcome not in allowances])

    @pytest.hookimpl(trylast=True)
    def pytest_terminal_summary(self, terminalreporter: pytest.TerminalReporter, exitstatus: int) -> None:
        for launcher, _, output in self._launched:
            if output:
                terminalreporter.write_sep("=", f"moeperf: output of {launcher}")
                terminalreporter.write_line(output)
        found_ours = self._config.pluginmanager.has_plugin(SESSION)
        if self._report and (self._report.result or self._report.remarks()):
            from .summary import write_summary

            write_summary(terminalreporter, self._report.result, self._report.remarks("--moe-"))
        elif exitstatus == pytest.ExitCode.NO_TESTS_COLLECTED and any_given(self._config) and not found_ours:
            terminalreporter.write_line("moeperf: no MoE test is here; add --pyargs pytest_moeperf.suite for ours")
