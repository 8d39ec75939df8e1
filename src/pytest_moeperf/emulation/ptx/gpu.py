"""The state of this process's emulated GPU."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, TypeVar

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
    trials: int = 0
    """How often an autotuner has tried a config."""
    tunings: list[Tuning] = field(default_factory=list)
    """Whoever sets `choice` reads and clears these."""
    lasting_gap: str | None = None
    """It says why nothing that this process computes from now on can be judged."""
    error: Exception | None = None
    """It is the first fault or gap since the last `synchronize`."""

    def keep(self, error: Error) -> Error:
        """The program may catch a fault or a gap and go on, so `synchronize` raises it again."""
        self.error = self.error or error
        return error

    def lacks(self, reason: str) -> NotEmulated:
        return self.keep(NotEmulated(reason))

    def synchronize(self) -> None:
        """Raises the first error since the last time."""
        error, self.error = self.error, None
        if self.lasting_gap:
            raise NotEmulated(self.lasting_gap)
        if error:
            raise error


GPU = EmulatedGpu()
