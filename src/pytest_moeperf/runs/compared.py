"""One case of a comparison."""

from dataclasses import dataclass
from typing import TypeVar

from ..core.counts import Figures
from ..core.outcome import Outcome

# Inputs are the same bytes for both builds. Rounding in another order moves the error of one narrow token by about a
# tenth, and the least further rounding step adds two fifths. The floor is float32's own noise.
ACCURACY_FACTOR, ACCURACY_FLOOR = 1.25, 1e-6


@dataclass(frozen=True)
class Compared:
    """One case. Its fields are the keys of the JSON and the columns of the CSV."""

    case: str
    verdict: Outcome
    ratio: float | None = None
    low: float | None = None
    high: float | None = None
    base_seconds: float | None = None
    new_seconds: float | None = None
    base_error: float | None = None
    new_error: float | None = None
    base_runs: int = 0
    new_runs: int = 0
    note: str = ""
    paired: bool = False
    """The builds were interleaved. The counts of runs are then counts of repetitions."""
    base_arithmetic: str | None = None
    new_arithmetic: str | None = None
    coarser: bool = False
    """The candidate declares more rounding, and so is allowed a larger error."""
    base_declared: str | None = None
    new_declared: str | None = None
    """The arithmetic of each build in brief."""
    less_accurate: bool = False
    """Both are builds of one kernel, and its error clearly grew."""
    op: str | None = None
    model: str | None = None
    kernel: str | None = None
    format: str | None = None
    tokens: int | None = None
    threads: int | None = None
    device: str | None = None
    """The workload, as the candidate ran it."""
    swept: bool = False
    """It is a test of the accuracy sweep, which has no time."""
    emulated: bool = False
    """It is a benchmark on the emulated GPU, which has counts if both builds are correct."""
    base_counts: Figures | None = None
    new_counts: Figures | None = None
    """Those of one call."""
    base_counts_by_kernel: dict[str, Figures] | None = None
    new_counts_by_kernel: dict[str, Figures] | None = None

    @property
    def was_counted(self) -> bool:
        return bool(self.base_counts or self.new_counts)

    @property
    def accuracy(self) -> str:
        before, after = self.base_error or 0, self.new_error or 0
        return "less accurate" if error_grew(before, after) else "more accurate" if error_grew(after, before) else ""


def error_grew(before: float, after: float) -> bool:
    return after > before * ACCURACY_FACTOR + ACCURACY_FLOOR


ComparedT = TypeVar("ComparedT", bound=Compared)
