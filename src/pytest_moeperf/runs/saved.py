"""Reading saved runs, which are pytest-benchmark's JSON."""

import json
import math
from collections import Counter
from collections.abc import Collection, Iterable
from dataclasses import dataclass, replace
from datetime import UTC, datetime
from pathlib import Path
from typing import Annotated, Any

import msgspec
import numpy as np

from ..builds.git import Commit
from ..core.counts import Counted
from ..core.errors import BadInput
from ..core.row import SCHEMA, Row
from .migration import read_row, unsaved_options, with_files
from .provenance import Machine

# A run of the full sweep takes a few megabytes, so anything near this is some other file.
MAX_FILE_BYTES = 1 << 30
# Dates outside these overflow in Python's and matplotlib's arithmetic.
FIRST_YEAR, LAST_YEAR = 1970, 2999
MOST = 1e30
_Amount = Annotated[float, msgspec.Meta(ge=0, le=MOST)]


class Failure(msgspec.Struct, frozen=True, omit_defaults=True):
    name: str
    message: str
    test_file: str | None = None


class Selection(msgspec.Struct):
    """What a run was meant to time."""

    options: dict[str, str] = {}
    """Those of its options that choose cases or workloads."""
    benchmarks: dict[str, str] = {}
    """By file and name, with the reason if the benchmark was skipped."""


class Status(msgspec.Struct):
    """The top-level `moeperf` object."""

    schema: int = SCHEMA
    complete: bool = True
    gate_failed: bool = False
    failed: list[Failure] = []
    stopped: list[str] = []
    """The benchmarks that the machine kept from running, named as in the selection. None is lost or has passed."""
    ab_side: bool = False
    """It is one build's run from `ab` or `history`."""
    selection: Selection = msgspec.field(default_factory=Selection)
    counted: list[Counted] = []
    """The benchmarks on the emulated GPU. They stay out of pytest-benchmark's list, since they have no time."""


class _Stats(msgspec.Struct):
    median: float
    data: Annotated[list[Annotated[float, msgspec.Meta(gt=0, le=1e9)]], msgspec.Meta(min_length=1)]


class _SavedBenchmark(msgspec.Struct):
    name: str
    extra_info: dict[str, object]
    stats: _Stats


class _MachineInfo(msgspec.Struct):
    moeperf: Machine = {}


class _SavedRun(msgspec.Struct):
    machine_info: _MachineInfo
    commit_info: Commit
    datetime: datetime
    benchmarks: list[dict[str, Any]]
    moeperf: dict[str, object] | None = None


@dataclass(frozen=True, eq=False)
class SavedResult:
    """One benchmark of a saved run."""

    name: str
    row: Row
    samples: np.ndarray

    @property
    def key(self) -> tuple[str, str]:
        """Results are matched on this. It holds no path, so that it survives a moved file."""
        return self.name, self.row.workload


@dataclass(frozen=True, eq=False)
class Run:
    path: Path
    saved: datetime
    commit: Commit
    machine: Machine
    status: Status
    results: list[SavedResult]

    @property
    def label(self) -> str:
        number = self.path.name.partition("_")[0]
        return number if number.isdecimal() else self.path.name


def case_name(test: str) -> str:
    """The suite's own benchmark has one function, so its cases go by their ids."""
    return test.removeprefix("test_speed[").removesuffix("]") if test.startswith("test_speed[") else test


def repeated_names(runs: Iterable[Run]) -> set[str]:
    """The names that more than one test of a run has."""
    entries = ((*run.results, *run.status.failed, *run.status.counted) for run in runs)
    counts = (Counter(entry.name for entry in own) for own in entries)  # type: ignore[attr-defined]
    return {name for count in counts for name in count if count[name] > 1}


def qualified(name: str, test_file: str | None, repeated: Collection[str]) -> str:
    return f"{test_file or ''}::{name}" if name in repeated else name


def told_apart(runs: Iterable[Run], repeated: Collection[str]) -> list[Run]:
    """Put the test's file before each repeated name."""
    renamed = []
    for run in runs:
        results = [replace(entry, name=qualified(entry.name, entry.row.test_file, repeated)) for entry in run.results]
        failed = [
            Failure(qualified(entry.name, entry.test_file, repeated), entry.message) for entry in run.status.failed
        ]
        counted = [
            replace(entry, name=qualified(entry.name, entry.test_file, repeated)) for entry in run.status.counted
        ]
        status = msgspec.structs.replace(run.status, failed=failed, counted=counted)
        renamed.append(replace(run, results=results, status=status))
    return renamed


def read_run(path: Path) -> Run:
    try:
        if path.stat().st_size > MAX_FILE_BYTES:
            raise BadInput("it is over 1 GiB")
        return _parse(path, json.loads(path.read_bytes()))
    except OSError as error:
        raise BadInput(f"cannot read {path}: {error.strerror}") from error
    except BadInput as error:
        raise BadInput(f"cannot use {path}: {error}") from error
    except (ValueError, OverflowError, RecursionError, msgspec.ValidationError) as error:
        raise BadInput(f"{path} is damaged, or is not a saved run: {error}") from error


def is_our_result(benchmark: dict[str, Any]) -> bool:
    """A run may also hold a project's ordinary benchmarks."""
    return isinstance(benchmark.get("extra_info"), dict) and "workload" in benchmark["extra_info"]


def name_of_test(benchmark: dict[str, Any]) -> str:
    """A result's `name` is its label in pytest-benchmark's histograms, once it has a `test_name`."""
    name: str = benchmark.get("test_name") or benchmark.get("name", "")
    return name


def _parse(path: Path, document: object) -> Run:
    saved = msgspec.convert(document, _SavedRun)
    ours = list(filter(is_our_result, saved.benchmarks))
    if saved.moeperf is None:
        raise BadInput("it is a pytest-benchmark run, but not one of pytest-moeperf's")
    unsaved = {"options": unsaved_options(bool(saved.moeperf.get("complete", True)), path.name)}
    status = msgspec.convert({**saved.moeperf, "selection": saved.moeperf.get("selection") or unsaved}, Status)
    for schema in (status.schema, *(benchmark["extra_info"].get("schema") for benchmark in ours)):
        if schema != SCHEMA:
            raise BadInput(f"its schema is {schema}, and this release reads {SCHEMA}; upgrade pytest-moeperf")
    time = saved.commit_info.time and saved.commit_info.time.astimezone(UTC)
    commit, when = msgspec.structs.replace(saved.commit_info, time=time), saved.datetime.astimezone(UTC)
    if strange := [date for date in (time, when) if date and not FIRST_YEAR <= date.year <= LAST_YEAR]:
        raise ValueError(f"its date, {strange[0].date()}, is not between the years {FIRST_YEAR} and {LAST_YEAR}")
    for counted in status.counted:
        _check_counts(counted)
    results = [*map(_result, ours)]
    rows = with_files([entry.name for entry in results], [entry.row for entry in results])
    results = [replace(entry, row=row) for entry, row in zip(results, rows, strict=True)]
    return Run(path, when, commit, saved.machine_info.moeperf, status, results)


def _check_counts(counted: Counted) -> None:
    parts = [counts for call in counted.calls for counts in call.kernels.values()]
    amounts = [counted.rel_error, counted.needed_flops, counted.needed_bytes]
    amounts += [call.torch_operators for call in counted.calls]
    amounts += [value for counts in parts for value in vars(counts).values() if value is not None]
    if not counted.calls or not all(0 <= amount <= MOST for amount in amounts):
        raise ValueError(f"{counted.name} has no counts, or one that cannot be")


def _result(benchmark: dict[str, Any]) -> SavedResult:
    try:
        saved = msgspec.convert({**benchmark, "name": name_of_test(benchmark)}, _SavedBenchmark)
        row = read_row(saved.extra_info, saved.stats.median)
        amounts = [row.rel_error, row.bytes, row.flops, row.peak_gb_per_s, row.peak_tflops]
        msgspec.convert([*amounts, row.threads - 1, row.scale, row.experts], list[_Amount])
    except msgspec.ValidationError as error:
        raise ValueError(f"in {name_of_test(benchmark)}: {error}") from error
    if not all(math.isfinite(value) and value > 0 for value in (row.layer_seconds, row.controls_spread or 1)):
        raise ValueError(f"{saved.name} has a time that is not a positive number")
    samples = np.array(saved.stats.data)
    if not math.isclose(np.median(samples), saved.stats.median, rel_tol=1e-3):
        raise ValueError(f"the median of {saved.name} is not that of its samples")
    return SavedResult(case_name(saved.name), row, samples)
