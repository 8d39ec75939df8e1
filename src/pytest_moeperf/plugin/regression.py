"""--moe-compare and --benchmark-compare-fail, which fail a benchmark that got slower or less accurate."""

from collections.abc import Collection
from contextlib import suppress
from dataclasses import replace
from datetime import UTC, datetime
from pathlib import Path

import numpy as np
import pytest

from ..builds.git import Commit
from ..core.errors import BadInput
from ..core.outcome import Outcome
from ..core.report import Finding, Report
from ..core.row import Row
from ..core.text import printable
from ..core.units import parse_percent
from ..render.comparison import cells
from ..runs.compared import Compared
from ..runs.comparison import check_hardware, compare_results, results_by_key
from ..runs.findings import objections, stopped_in
from ..runs.losses import failures, unmatched_cases
from ..runs.provenance import machine_facts
from ..runs.saved import Run, SavedResult, Status, case_name, qualified, read_run, repeated_names, told_apart
from ..runs.separate import Repeats
from ..runs.storage import Storage, numbered_files
from ..stats.intervals import THRESHOLD
from .bridge import BenchmarkBridge
from .items import FINDINGS
from .options import allowed, value_of
from .record import record_of


class RegressionCheck:
    def __init__(self, config: pytest.Config, bridge: BenchmarkBridge, repeated: Collection[str]) -> None:
        self._config, self._bridge, self._is_stock = config, bridge, bool(config.getoption("benchmark_compare_fail"))
        self._threshold = parse_percent(text) if (text := value_of(config, "moe_threshold")) else THRESHOLD
        if config.getoption("benchmark_compare") is True:
            self._pass_over_unfit_baselines()
        runs, others = self._named_runs()
        self._repeated = repeated_names(runs) | set(repeated)
        self._repeats = Repeats(told_apart([*others, *runs], self._repeated))
        self._baseline = results_by_key(told_apart(runs, self._repeated))
        if self._is_stock:
            bridge.take_over_regression_check()
            runs += Storage(Path(), lambda _: None).readable(bridge.baselines())
        self._baseline_runs = told_apart(runs, self._repeated)
        self._any_baseline = results_by_key(self._baseline_runs)
        self._results: list[SavedResult] = []
        self.is_inconclusive = False
        """Some case neither passed nor failed."""

    def complaint(self, item: pytest.Item, row: Row) -> str | None:
        """Why the test that was just timed fails."""
        record, complaints = record_of(item), []
        self._results.append(SavedResult(case_name(item.name), row, np.empty(0)))
        new = SavedResult(qualified(case_name(item.name), row.test_file, self._repeated), row, np.empty(0))
        if self._is_stock and (stock_complaints := self._bridge.compare_fail_complaints()) is not None:
            record.checked_for_regression, complaints = True, stock_complaints
        if new.key in self._baseline:
            record.checked_for_regression = True
            record.compared = compare_results(self._baseline[new.key], [new], self._threshold, self._repeats)
            if record.compared.verdict is Outcome.SLOWER:
                _, before, after, ratio, interval, *_ = cells(record.compared)
                complaints.append(f"{before} -> {after}, {ratio} times as long ({interval})")
        record.checked_for_regression |= new.name in failures(self._baseline_runs)
        if self._baseline_runs and not record.checked_for_regression:
            unmatched = unmatched_cases(self._baseline_runs, self._this_run(Status(), self._results[-1:]))
            record.unmatched = next((f"{gap.case}, {gap.reason}" for gap in unmatched if gap.case == new.name), None)
        lines = [f"{new.name} is slower than the baseline: {'; '.join(complaints)}"] if complaints else []
        return "\n".join(lines + self._objections(new, record.compared)) or None

    def _objections(self, new: SavedResult, compared: Compared | None) -> list[str]:
        """An error that grew fails the test. An inconclusive case leaves it passed, and the run undecided."""
        if not compared and new.key in self._any_baseline:
            # --benchmark-compare-fail has the user's own rule for the time.
            compared = replace(compare_results(self._any_baseline[new.key], [new], 0), verdict=Outcome.CORRECT)
        findings = objections([compared] if compared else [], self._threshold)
        findings = [finding for finding in findings if finding.outcome not in allowed(self._config)]
        undecided = [finding for finding in findings if finding.outcome is Outcome.INCONCLUSIVE]
        self._config.stash[FINDINGS] += undecided
        self.is_inconclusive |= bool(undecided)
        return Report(compared, [finding for finding in findings if finding not in undecided]).remarks("--moe-")

    def gaps(self, status: Status) -> list[Finding]:
        """The cases of the baseline that this run should have timed."""
        if not self._baseline_runs:
            return []
        findings = []
        for unmatched in unmatched_cases(self._baseline_runs, self._this_run(status, self._results)):
            if unmatched.lost and Outcome.LOST not in allowed(self._config):
                findings.append(Finding(Outcome.LOST, printable(f"{unmatched.case} was lost: {unmatched.reason}")))
        return findings + stopped_in(status)

    def _this_run(self, status: Status, results: list[SavedResult]) -> list[Run]:
        run = Run(Path("this"), datetime.now(UTC), Commit(""), machine_facts(), status, results)
        return told_apart([run], self._repeated)

    def _named_runs(self) -> tuple[list[Run], list[Run]]:
        """Those that --moe-compare names, and further ones from which this machine's noise is learnt."""
        if not (baseline := value_of(self._config, "moe_compare")):
            return [], []
        storage, machine = Storage(self._bridge.folder, self._say), machine_facts()
        override = None if value_of(self._config, "moe_allow_other_hardware") else "--moe-allow-other-hardware"
        try:
            check_hardware(runs := storage.baseline(baseline.strip()), machine, override)
        except BadInput as error:
            raise pytest.UsageError(f"--moe-compare: {error}") from None
        return runs, [run for run in storage.latest() if run.machine == machine and not run.status.gate_failed]

    def _pass_over_unfit_baselines(self) -> None:
        """Otherwise a failed regression check would pass when it is retried, against its own slow run."""
        if not (chosen := self._bridge.baselines()) or not (reason := _why_unfit(chosen[0])):
            return
        self._say(f"{chosen[0].name} {reason}, so it is not the baseline")
        earlier = (file for _, file in reversed(numbered_files(chosen[0].parent)) if not _why_unfit(file))
        self._bridge.compare_with(next(earlier, None))

    def _say(self, message: str) -> None:
        if terminal := self._config.pluginmanager.get_plugin("terminalreporter"):
            terminal.write_line(f"moeperf: {message}")


def _why_unfit(file: Path) -> str | None:
    # A file that we cannot read is left for pytest-benchmark to judge.
    with suppress(BadInput):
        status = read_run(file).status
        if status.ab_side:
            return "was saved by `moeperf ab` or `moeperf history`"
        if status.counted:
            return "has counts from the emulator, and no times"
        return "failed its regression check" if status.gate_failed else None if status.complete else "is incomplete"
    return None
