"""The gates that fail a slow benchmark itself: --moe-compare, and pytest-benchmark's --benchmark-compare-fail."""

from contextlib import suppress
from pathlib import Path

import numpy as np
import pytest

from ..errors import BadInput
from ..history.comparison import check_hardware, compare_rows, rows_by_key, workload_difference
from ..history.provenance import machine_facts
from ..history.runs import Row, case_name, read_run
from ..history.storage import DEFAULT_FOLDER, Storage, numbered_files
from ..history.tables import cells
from .bridge import StockSession
from .state import RECORD, lab_session


class Gate:
    def __init__(self, config: pytest.Config, stock: StockSession) -> None:
        self._config, self._settings = config, lab_session(config).settings
        if config.getoption("benchmark_compare") is True:
            self._pass_over_unfit_baselines(stock)
        self._stock_gate = stock.take_over_gate() if config.getoption("benchmark_compare_fail") else None
        self._baseline = {}
        if self._settings.baseline:
            try:
                runs = Storage(stock.folder or Path(DEFAULT_FOLDER), self._say).find(self._settings.baseline)
                override = None if self._settings.allow_other_hardware else "--moe-allow-other-hardware"
                check_hardware(runs, machine_facts(), override)
            except BadInput as error:
                raise BadInput(f"--moe-compare: {error}") from error
            self._baseline = rows_by_key(runs)

    def judge(self, item: pytest.Item) -> str | None:
        """Why the test that was just timed fails."""
        record, complaints = item.stash[RECORD], []
        row = Row(case_name(item.name), record["row"], np.empty(0), record["row"]["median"])
        if self._stock_gate:
            if (found := self._stock_gate()) is None:
                record["unmatched"] = f"{row.name}, the baseline lacks it or has another workload"
            else:
                record["compared"], complaints = [], found
        if row.key in self._baseline:
            compared = compare_rows(self._baseline[row.key], [row], self._settings.threshold)
            record["compared"] = _, base, new, ratio, interval, *_ = cells(compared)
            if compared.verdict == "slower":
                complaints.append(f"{base} -> {new}, {ratio} times as long ({interval})")
        elif self._settings.baseline:
            other = next((rows[-1] for key, rows in self._baseline.items() if key[0] == row.name), None)
            record["unmatched"] = f"{row.name}, {workload_difference(other, row) if other else 'not in the baseline'}"
        return f"{row.name} is slower than the baseline: {'; '.join(complaints)}" if complaints else None

    def _pass_over_unfit_baselines(self, stock: StockSession) -> None:
        """Or else a failed gate would pass when retried, against its own slow run."""
        if not (chosen := stock.baselines()) or not (reason := _unfit(chosen[0])):
            return
        self._say(f"{chosen[0].name} {reason}, so it is not the baseline")
        earlier = (file for _, file in reversed(numbered_files(chosen[0].parent)) if not _unfit(file))
        stock.compare_with(next(earlier, None))

    def _say(self, message: str) -> None:
        if terminal := self._config.pluginmanager.get_plugin("terminalreporter"):
            terminal.write_line(f"moeperf: {message}")


def _unfit(file: Path) -> str | None:
    # pytest-benchmark has the say on files that are not ours.
    with suppress(BadInput):
        status = read_run(file).status
        if status.ab_side:
            return "is a side of `moeperf ab`"
        return "failed its gate" if status.gate_failed else None if status.complete else "is incomplete"
    return None
