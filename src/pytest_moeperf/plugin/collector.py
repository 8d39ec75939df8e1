"""Gathers the tests' records, prints their summary, and fails a run that did not meet its requirements."""

from collections.abc import Generator
from typing import Any

import pytest

from ..core.outcome import Outcome, exit_status, explained
from .items import FOUND, LAUNCHED, PROBLEMS, RECORD, SESSION, is_timed
from .options import allowed, any_given, listed, value_of

NOTHING_COMPARED = "the gate compared nothing: no benchmark was timed that the baseline has with the same workload"


class ResultCollector:
    def __init__(self, config: pytest.Config) -> None:
        self._config = config
        self._attached: list[object] = []
        self.problems = config.stash[PROBLEMS] = {}
        self._launched = config.stash[LAUNCHED] = []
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

    @pytest.hookimpl(optionalhook=True)
    def pytest_testnodedown(self, node: Any) -> None:
        """Under xdist, launchers run on the workers."""
        self._launched += getattr(node, "workeroutput", {}).get("moeperf_launched", [])

    @pytest.hookimpl(trylast=True)
    def pytest_sessionfinish(self, session: pytest.Session) -> None:
        config = self._config
        if hasattr(config, "workeroutput"):
            config.workeroutput["moeperf_launched"] = self._launched
            return
        self.problems |= {
            f"{name} exited with status {code}": Outcome.UNMET for name, code, _ in self._launched if code
        }
        if config.option.collectonly or FOUND in config.stash:
            return
        unjudged = 0
        if self._attached or self._found_benchmarks or listed(config, "moe_require") or value_of(config, "moe_compare"):
            from .record import read_records
            from .requirements import compared_nothing, not_shown, unmet_requirements

            records = read_records(self._attached)
            unmet = unmet_requirements(config, records)
            self.problems |= dict.fromkeys(unmet, Outcome.UNMET) | not_shown(config, records)
            if compared_nothing(config, records, self._found_benchmarks):
                self.problems[NOTHING_COMPARED] = Outcome.BROKEN
            unjudged = sum(record.stopped or record.broken for record in records)
        # pytest has judged the tests themselves, but to it a test that judged no kernel is a failure too.
        passed = session.exitstatus in (pytest.ExitCode.OK, pytest.ExitCode.NO_TESTS_COLLECTED)
        status = exit_status([Outcome.RIGHT, *self.problems.values()], allowed(config))
        if status and (
            passed or (session.exitstatus == pytest.ExitCode.TESTS_FAILED and session.testsfailed == unjudged > 0)
        ):
            session.exitstatus = status

    @pytest.hookimpl(trylast=True)
    def pytest_terminal_summary(self, terminalreporter: pytest.TerminalReporter, exitstatus: int) -> None:
        found_ours = self._config.pluginmanager.has_plugin(SESSION)
        for launcher, _, output in self._launched:
            if output:
                terminalreporter.write_sep("=", f"moeperf: output of {launcher}")
                terminalreporter.write_line(output)
        if FOUND in self._config.stash:
            return
        if self._attached or self.problems:
            from .record import read_records
            from .summary import write_summary

            counted = {text: each for text, each in self.problems.items() if each not in allowed(self._config)}
            write_summary(terminalreporter, read_records(self._attached), explained(counted, (), "--moe-"))
        elif exitstatus == pytest.ExitCode.NO_TESTS_COLLECTED and any_given(self._config) and not found_ours:
            terminalreporter.write_line("moeperf: no MoE test is here; add --pyargs pytest_moeperf.suite for ours")
