"""Saving each side of `ab` or `history` as a run."""

from dataclasses import replace
from functools import partial
from pathlib import Path

from ..builds.sides import Side
from ..core.outcome import Outcome
from ..measure.results import Result
from ..measure.sides import NOT_RIGHT
from ..plugin.bridge import run_of_commit, saved_benchmark
from ..plugin.finding import Benchmark, Found
from ..runs.journal import Destination, Journal
from ..runs.saved import Failure, case_name


class SideJournal:
    """One side's run, which is saved again after each result."""

    def __init__(self, found: Found, side: Side, label: str, is_last: bool) -> None:
        numbered = [Destination(found.runs_folder, label)] if found.runs_folder else []
        self._journal = Journal(numbered + found.destinations * is_last, found.selection, ab_side=True)
        self._found, self._benchmarks = found, list[dict[str, object]]()
        self._document = partial(run_of_commit, found.empty_run, side.commit, self._benchmarks)

    def add(self, benchmark: Benchmark, result: Result) -> None:
        if timing := result.timing:
            row = replace(timing.row, test_file=benchmark.test_file)
            self._benchmarks.append(saved_benchmark(benchmark.described, row, timing.samples))
        elif result.outcome in NOT_RIGHT:
            name = case_name(benchmark.described["name"])
            self._journal.status.failed.append(Failure(name, result.reason, benchmark.test_file))
        elif result.outcome in (Outcome.UNCHECKED, Outcome.STOPPED):
            name = f"{benchmark.test_file}::{case_name(benchmark.described['name'])}"
            self._journal.status.stopped.append(name)
        self._journal.write(self._document)

    def finish(self, complete: bool) -> list[Path]:
        self._journal.status.complete = complete
        self._journal.write(self._document, last=True)
        self._found.problems |= dict.fromkeys(self._journal.problems(), Outcome.BROKEN)
        return self._journal.saved()
