"""What one test found. It travels with the test's report, which is how it reaches xdist's controller."""

from typing import Literal

import msgspec
import pytest

from ..history.comparison import Compared
from ..row import L1Errors, Row
from .items import RECORD


class Shape(msgspec.Struct, array_like=True):
    """Those facts of a case on which a fault tends to depend."""

    format: str
    experts: int
    top_k: int
    hidden: int
    intermediate: int
    tokens: int
    variations: list[str]


class Record(msgspec.Struct, omit_defaults=True):
    outcome: Literal["passed", "failed", "skipped", "xfailed"] = "passed"
    hardware: list[str] = []
    kernel: str = ""
    op: str = ""
    format: str = ""
    skip: str | None = None
    unsupported: bool = False
    """The skip is the case's doing, and says nothing about the machine."""
    build: str | None = None
    """The library's instruction set. It is known once the test has reached its kernel."""
    isas: list[str] = []
    emulated: bool = False
    tiles: dict[str, int] = {}
    """The emulated tile instructions of its calls, by kind."""
    arithmetics: list[str] = []
    rel_error: float | None = None
    share_of_limit: float = 0
    quantization_error: float | None = None
    pattern: tuple[str, str, L1Errors] | None = None
    """The model, the pattern of its weights, and the errors on them."""
    wrong: str | None = None
    cause: str | None = None
    shape: Shape | None = None
    """For a test that judged its own case and no other."""
    faults: list[str] = []
    """The known faults that this case meets."""
    listed_faults: list[str] = []
    """All the known faults of this kernel's version."""
    timed: bool = False
    refused_timing: bool = False
    """It passed its check, and was skipped or failed because it could not be timed."""
    row: Row | None = None
    judged_by_gate: bool = False
    compared: Compared | None = None
    unmatched: str | None = None

    @property
    def idle(self) -> bool:
        """The test took a kernel, and passed without ever calling it."""
        return bool(self.kernel) and self.outcome == "passed" and not self.isas


def record_of(item: pytest.Item) -> Record:
    record: Record = item.stash.setdefault(RECORD, Record())
    return record


def attach_record(item: pytest.Item, report: pytest.TestReport) -> None:
    record = record_of(item)
    record.outcome = "xfailed" if hasattr(report, "wasxfail") and report.skipped else report.outcome
    report.moeperf = msgspec.to_builtins(record)  # type: ignore[attr-defined]


def read_records(attached: list[object]) -> list[Record]:
    return msgspec.convert(attached, list[Record])
