"""The state of this process's emulated GPU."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from typing import Any, TypeVar

from ...core.counts import Counts
from ...core.errors import NotEmulated
from .cards import Card

Error = TypeVar("Error", bound=Exception)


@dataclass(frozen=True)
class Tuning:
    """The config that an autotuned kernel ran with, and how many it could have run with."""

    kernel: str
    config: str
    count: int


@dataclass
class EmulatedGpu:
    card: Card | None = None
    """It is None until torch has been given the GPU."""
    live_spans: Callable[[], list[tuple[int, int]]] = list
    """The start and the end of each allocation."""
    choice: int = 0
    """Each autotuned kernel runs with the config of this number, counted round its own configs."""
    launches: int = 0
    launched: set[Any] = field(default_factory=set)
    """Each `PtxKernel` whose executed lines have not been taken yet."""
    programs: set[int] = field(default_factory=set)
    """For each kernel so far, a hash of its instructions. No path or line number goes into it."""
    sources: set[str] = field(default_factory=set)
    """The files that the lines of all kernels so far come from."""
    compiled_files: set[str] = field(default_factory=set)
    """All that nvcc and g++ have read for them, with host code and every header."""
    counted: list[tuple[Any, Counts]] | None = None
    """While this is a list, each launch adds its `PtxKernel` and its counts."""
    trials: int = 0
    """How often an autotuner has tried a config."""
    tunings: list[Tuning] = field(default_factory=list)
    """Whoever sets `choice` reads and clears these."""
    lasting_gap: str | None = None
    """It says why any failure in this process may from now on be no fault of the program's."""
    error: Exception | None = None
    """It is the first fault or gap since the last `synchronize`."""

    def note_tunings(self, tunings: Iterable[Tuning]) -> None:
        self.tunings += [tuning for tuning in tunings if tuning not in self.tunings]

    def keep(self, error: Error) -> Error:
        """The program may catch a fault or a gap and go on, so `synchronize` raises it again."""
        self.error = self.error or error
        return error

    def lacks(self, reason: str) -> NotEmulated:
        return self.keep(NotEmulated(reason))

    def synchronize(self) -> None:
        """Raises the lasting gap, or else the first error since the last time."""
        if self.lasting_gap:
            self.error = NotEmulated(self.lasting_gap)
        self.raise_kept_error()

    def raise_kept_error(self) -> None:
        error, self.error = self.error, None
        if error:
            raise error


GPU = EmulatedGpu()
