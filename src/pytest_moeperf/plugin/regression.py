"""A gate fails a benchmark that got slower. There are two: --moe-compare and --benchmark-compare-fail."""

from collections import defaultdict
from collections.abc import Collection
from contextlib import suppress
from pathlib import Path

import numpy as np
import pytest

from ..errors import BadInput
from ..history.comparison import check_hardware, compare_results, results_by_key, workload_difference
from ..history.evidence import Conclusion
from ..history.losses import runs_with, why_lost
from ..history.provenance import machine_facts
from ..history.runs import Result, Status, case_name, qualified, read_run, repeated_names, told_apart
from ..history.separate import Repeats
from ..history.storage import DEFAULT_FOLDER, Storage, numbered_files
from ..history.tables import cells
from ..row import Row
from ..text import grouped, printable
from .bridge import BenchmarkBridge
from .options import value_of
from .record import record_of
from .settings import Settings


class RegressionGate:
    def __init__(
        self, config: pytest.Config, settings: Settings, bridge: BenchmarkBridge, repeated: Collection[str]
    ) -> None:
        self._config, self._settings, self._bridge = config, settings, bridge
        if config.getoption("benchmark_compare") is True:
            self._pass_over_unfit_baselines()
        if config.getoption("benchmark_compare_fail"):
            bridge.take_over_gate()
        runs, others = [], []
        if settings.baseline:
            try:
                storage = Storage(bridge.folder or Path(DEFAULT_FOLDER), self._say)
                runs = storage.baseline(settings.baseline)
                others = [
                    run for run in storage.latest() if run.machine == machine_facts() and not run.status.gate_failed
                ]
                override = None if settings.allow_other_hardware else "--moe-allow-other-hardware"
                check_hardware(runs, machine_facts(), override)
            except BadInput as error:
                raise pytest.UsageError(f"--moe-compare: {error}") from None
        self._repeated = repeated_names(runs) | set(map(case_name, repeated))
        self._repeats = Repeats(told_apart([*others, *runs], self._repeated))
        self._baseline = results_by_key(told_apart(runs, self._repeated))
        if config.getoption("benchmark_compare_fail"):
            runs = [*runs, *Storage(Path(), lambda _: None).readable(bridge.baselines())]
        self._gated_runs = told_apart(runs, self._repeated)
        self._timed: dict[str, set[str]] = defaultdict(set)
        """By name, the workloads that this run has timed."""

    def complaint(self, item: pytest.Item, row: Row) -> str | None:
        """Why the test that was just timed fails."""
        record, complaints = record_of(item), []
        new = Result(qualified(case_name(item.name), row.test_file, self._repeated), row, np.empty(0))
        self._timed[new.name].add(row.workload)
        if self._config.getoption("benchmark_compare_fail"):
            if (found := self._bridge.gate_complaints()) is None:
                record.unmatched = f"{new.name}, the baseline lacks it or has another workload"
            else:
                record.judged_by_gate, complaints = True, found
        if new.key in self._baseline:
            record.judged_by_gate = True
            record.compared = compare_results(self._baseline[new.key], [new], self._settings.threshold, self._repeats)
            if record.compared.verdict is Conclusion.SLOWER:
                _, before, after, ratio, interval, *_ = cells(record.compared)
                complaints.append(f"{before} -> {after}, {ratio} times as long ({interval})")
        elif self._settings.baseline:
            other = next((results[-1] for key, results in self._baseline.items() if key[0] == new.name), None)
            record.unmatched = f"{new.name}, {workload_difference(other.row, row) if other else 'not in the baseline'}"
        return f"{new.name} is slower than the baseline: {'; '.join(complaints)}" if complaints else None

    def lost(self, status: Status) -> list[str]:
        """A line for each case of the baseline that this run should have timed."""
        if value_of(self._config, "moe_allow_lost"):
            return []
        failed = {qualified(each.name, each.test_file, self._repeated) for each in status.failed}
        by_name = grouped((each for run in self._gated_runs for each in run.results), lambda each: each.name)
        lines = []
        for name, results in by_name.items():
            if name not in failed and not any(each.row.workload in self._timed[name] for each in results):
                other = bool(self._timed[name])
                had = [
                    run for run in runs_with(self._gated_runs, results) if not other or run.machine == machine_facts()
                ]
                if cause := why_lost(name, had, status.selection, status.complete, other):
                    lines.append(printable(f"{name} was lost: {cause}"))
        return [*lines, "A lost case fails the gate, unless you give --moe-allow-lost."] if lines else []

    def _pass_over_unfit_baselines(self) -> None:
        """Otherwise a failed gate would pass when it is retried, against its own slow run."""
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
            return f"is a side of `moeperf {'history' if '_history-' in file.name else 'ab'}`"
        return "failed its gate" if status.gate_failed else None if status.complete else "is incomplete"
    return None
