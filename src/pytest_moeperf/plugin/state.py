"""What the hooks share, and the little that has to run in every pytest session."""

from typing import TYPE_CHECKING, Any

import pytest

from .options import any_given

if TYPE_CHECKING:
    from .session import LabSession

HARDWARE_MARKERS = ("amx", "cuda", "sm100")
Record = dict[str, Any]
"""What one test found, in plain values: its kernel, errors, timing, known faults, or why it was skipped."""
RECORD = pytest.StashKey[Record]()
TALLY = "moeperf-tally"
_SESSION = pytest.StashKey["LabSession"]()


def is_ours(item: pytest.Item) -> bool:
    return "moe_case" in getattr(item, "fixturenames", ())


def is_timed(item: pytest.Item) -> bool:
    return "moe_benchmark" in getattr(item, "fixturenames", ())


def started_session(config: pytest.Config) -> "LabSession | None":
    return config.stash.get(_SESSION, None)


def lab_session(config: pytest.Config) -> "LabSession":
    if _SESSION not in config.stash:
        from .session import LabSession

        config.stash[_SESSION] = LabSession(config)
    return config.stash[_SESSION]


def listed(config: pytest.Config, name: str, *, commas: bool = True) -> list[str]:
    """The values of a repeatable option, or else of its ini twin."""
    lines: list[object] = config.getoption(f"moe_{name}") or config.getini(f"moe_{name}")
    parts = [part.strip() for line in map(str, lines) for part in (line.split(",") if commas else [line])]
    # A stray comma is harmless, but an option that holds nothing else is a mistake to report.
    return [part for part in parts if part] or parts[:1]


class Tally:
    """Gathers the tests' records, on the controller under xdist, and has the last word on the run."""

    def __init__(self, config: pytest.Config) -> None:
        self._config = config
        self._records: list[Record] = []
        self._unmet: list[str] = []

    def fail_run(self, reason: str) -> None:
        self._unmet.append(reason)

    def pytest_runtest_logreport(self, report: pytest.TestReport) -> None:
        if (record := getattr(report, "moeperf", None)) is not None:
            outcome = "xfailed" if hasattr(report, "wasxfail") and report.skipped else report.outcome
            self._records.append({**record, "outcome": outcome})

    @pytest.hookimpl(trylast=True)
    def pytest_sessionfinish(self, session: pytest.Session) -> None:
        config = self._config
        if config.option.collectonly or hasattr(config, "workerinput"):
            return
        if required := listed(config, "require"):
            from .gates import unmet_requirements

            self._unmet += unmet_requirements(required, self._records)
        stock_gate = config.getoption("benchmark_compare_fail", None) and any("timed" in r for r in self._records)
        gated = stock_gate or config.getoption("moe_compare") or config.getini("moe_compare")
        if gated and not any("compared" in record for record in self._records):
            self.fail_run(
                "the gate compared nothing: no benchmark was timed that the baseline has with the same workload"
            )
        if self._unmet and session.exitstatus in (pytest.ExitCode.OK, pytest.ExitCode.NO_TESTS_COLLECTED):
            session.exitstatus = pytest.ExitCode.TESTS_FAILED

    @pytest.hookimpl(trylast=True)
    def pytest_terminal_summary(
        self, terminalreporter: pytest.TerminalReporter, exitstatus: int, config: pytest.Config
    ) -> None:
        if self._records or self._unmet:
            from .summary import write_summary

            write_summary(terminalreporter, self._records, self._unmet)
        elif exitstatus == pytest.ExitCode.NO_TESTS_COLLECTED and any_given(config) and not started_session(config):
            terminalreporter.write_line("moeperf: no MoE test is here; add --pyargs pytest_moeperf.suite for ours")
