"""Saving each build of `ab` or `history` as a run."""

from dataclasses import replace
from functools import partial
from pathlib import Path

from ...builds.prepare import Build
from ...core.outcome import Outcome
from ...measure.across_builds import NOT_CORRECT
from ...measure.results import Result
from ...plugin.bridge import run_of_commit, saved_benchmark
from ...runner.benchmarks import Benchmark
from ...runner.collection import Collection
from ...runs.journal import Destination, Journal
from ...runs.saved import Failure, case_name


class BuildJournal:
    """One build's run, which is saved again after each result."""

    def __init__(self, collection: Collection, build: Build, label: str, is_last: bool) -> None:
        destinations = [Destination(collection.runs_folder, label)] if collection.runs_folder else []
        if is_last:
            destinations += collection.destinations
        self._journal = Journal(destinations, collection.selection, interleaved=True)
        self._benchmarks: list[dict[str, object]] = []
        self._document = partial(run_of_commit, collection.empty_run, build.commit, self._benchmarks)

    def add(self, benchmark: Benchmark, result: Result) -> None:
        name = case_name(benchmark.described["name"])
        if timing := result.timing:
            row = replace(timing.row, test_file=benchmark.test_file)
            self._benchmarks.append(saved_benchmark(benchmark.described, row, timing.samples))
        elif result.counted:
            self._journal.status.counted.append(replace(result.counted, name=name, test_file=benchmark.test_file))
        elif result.outcome in NOT_CORRECT:
            self._journal.status.failed.append(Failure(name, result.reason, benchmark.test_file))
        elif result.outcome in (Outcome.UNCHECKED, Outcome.STOPPED):
            self._journal.status.stopped.append(f"{benchmark.test_file}::{name}")
        self._journal.write(self._document)

    def finish(self, complete: bool) -> list[Path]:
        self._journal.status.complete = complete
        self._journal.write(self._document, last=True)
        return self._journal.saved()

    def problems(self) -> list[str]:
        return self._journal.problems()
