"""Reading saved runs, which are pytest-benchmark's JSON."""

import json
import math
from dataclasses import dataclass
from datetime import UTC, datetime
from pathlib import Path
from typing import Annotated, Any

import msgspec
import numpy as np

from ..errors import BadInput

SCHEMA = 1
# Everything that makes two times incomparable, and nothing about the kernel that is being compared.
WORKLOAD_FIELDS = (
    *("op", "format", "group", "experts", "top_k", "hidden", "intermediate", "tokens", "routing", "ranks", "block"),
    *("capacity", "valid_rows", "variations", "source", "draws", "seed", "threads", "timer", "cache"),
)
MAX_FILE_BYTES = 1 << 30
_Amount = Annotated[float, msgspec.Meta(ge=0, le=1e30)]


class Commit(msgspec.Struct, frozen=True):
    id: str
    dirty: bool = False
    time: datetime | None = None
    message: str | None = None


class Failure(msgspec.Struct, frozen=True):
    name: str
    message: str


class Status(msgspec.Struct):
    """The top-level `moeperf` object."""

    schema: int = SCHEMA
    complete: bool = True
    gate_failed: bool = False
    failed: list[Failure] = []
    ab_side: bool = False


class _Facts(msgspec.Struct):
    """What readers rely on in `extra_info`."""

    workload: str
    op: str
    kernel: str
    kernel_version: str
    isa: str
    format: str
    model: str
    experts: int
    threads: int
    variations: list[str]
    rel_error: _Amount
    bytes: _Amount
    flops: _Amount
    peak_gb_per_s: _Amount
    peak_tflops: _Amount
    tokens: int = 0


class _Stats(msgspec.Struct):
    median: float
    data: Annotated[list[Annotated[float, msgspec.Meta(gt=0, le=1e9)]], msgspec.Meta(min_length=1)]


class _SavedRow(msgspec.Struct):
    name: str
    extra_info: _Facts
    stats: _Stats


class _Machine(msgspec.Struct):
    moeperf: dict[str, str | int | bool | None] = {}


class _SavedRun(msgspec.Struct):
    machine_info: _Machine
    commit_info: Commit
    datetime: datetime
    benchmarks: list[dict[str, Any]]
    moeperf: Status | None = None


@dataclass(frozen=True, eq=False)
class Row:
    name: str
    facts: dict[str, Any]
    samples: np.ndarray
    median: float

    @property
    def key(self) -> tuple[str, str]:
        return self.name, self.facts["workload"]


@dataclass(frozen=True, eq=False)
class Run:
    path: Path
    saved: datetime
    commit: Commit
    machine: dict[str, Any]
    status: Status
    rows: list[Row]

    @property
    def label(self) -> str:
        number = self.path.name.partition("_")[0]
        return number if number.isdecimal() else self.path.name


def case_name(test: str) -> str:
    """The suite's own benchmark has one function, so its cases go by their ids."""
    return test.removeprefix("test_speed[").removesuffix("]") if test.startswith("test_speed[") else test


def read_run(path: Path) -> Run:
    try:
        if path.stat().st_size > MAX_FILE_BYTES:
            raise BadInput("it is over 1 GiB")
        return _parse(path, json.loads(path.read_bytes()))
    except OSError as error:
        raise BadInput(f"cannot read {path}: {error.strerror}") from error
    except BadInput as error:
        raise BadInput(f"cannot use {path}: {error}") from error
    except (ValueError, RecursionError, msgspec.ValidationError) as error:
        raise BadInput(f"{path} is damaged, or is not a saved run: {error}") from error


def _parse(path: Path, document: Any) -> Run:
    saved = msgspec.convert(document, _SavedRun)
    ours = [
        row for row in saved.benchmarks if isinstance(row.get("extra_info"), dict) and "workload" in row["extra_info"]
    ]
    if saved.moeperf is None:
        raise BadInput("it is a pytest-benchmark run, but not one of pytest-moeperf's")
    for schema in (saved.moeperf.schema, *(row["extra_info"].get("schema") for row in ours)):
        if schema != SCHEMA:
            raise BadInput(f"its schema is {schema}, and this release reads {SCHEMA}; upgrade pytest-moeperf")
    commit = msgspec.structs.replace(saved.commit_info, time=saved.commit_info.time and _utc(saved.commit_info.time))
    return Run(path, _utc(saved.datetime), commit, saved.machine_info.moeperf, saved.moeperf, [*map(_row, ours)])


def _row(saved: dict[str, Any]) -> Row:
    try:
        row = msgspec.convert(saved, _SavedRow)
    except msgspec.ValidationError as error:
        raise ValueError(f"in {saved.get('name')}: {error}") from error
    samples = np.array(row.stats.data)
    if not math.isclose(np.median(samples), row.stats.median, rel_tol=1e-3):
        raise ValueError(f"the median of {row.name} is not that of its samples")
    return Row(case_name(row.name), saved["extra_info"], samples, row.stats.median)


def _utc(moment: datetime) -> datetime:
    return moment.astimezone(UTC)
