"""What the suite needs to know of an operation."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any, Generic, TypeVar

import numpy as np

from ..arithmetic import Arithmetic
from ..cases.case import Case, digest
from ..formats import get_format
from ..formats.base import Format
from ..verdict import Verdict

WeightsT = TypeVar("WeightsT")
BatchT = TypeVar("BatchT")
Progress = Callable[[str], None]


@dataclass(frozen=True)
class Cost:
    bytes: float
    """Moved by one call, on average. An expert counts once, however many tokens it serves."""
    flops: float
    reach: int
    """Weight bytes of one layer that the batches touch between them."""


class Reference(ABC):
    """The right answers for some batches."""

    @abstractmethod
    def judge(self, outputs: Iterable[Any], arithmetic: Arithmetic) -> Verdict:
        """Judge the outputs of the batches in order. There may be fewer outputs than batches."""

    def prepare(self, arithmetic: Arithmetic) -> object:
        """Do the part of judging that needs no output."""
        return None

    @abstractmethod
    def first_exact(self) -> Any:
        """The right output for the first batch."""


class Operation(ABC, Generic[WeightsT, BatchT]):
    may_hold_fewer = True
    """Whether experts may be left out to fit the budget."""
    roundings, products = 1, 1
    """How often a result is rounded, and how many products take a quantized input, on the way to the output."""

    @abstractmethod
    def matrix_shapes(self, case: Case) -> list[tuple[int, int]]:
        """Rows and columns of each matrix that an expert has."""

    @abstractmethod
    def weights(self, case: Case, progress: Progress) -> WeightsT: ...

    @abstractmethod
    def batches(self, case: Case) -> list[BatchT]: ...

    @abstractmethod
    def reference(self, case: Case, weights: WeightsT, batches: Sequence[BatchT], progress: Progress) -> Reference: ...

    @abstractmethod
    def cost(self, case: Case, batches: Sequence[BatchT]) -> Cost: ...

    @abstractmethod
    def working_bytes(self, case: Case) -> int:
        """Memory for the batches, their outputs and the reference."""

    def buffer_bytes(self, case: Case) -> int:
        """Memory for the batches on the kernel's device, where it is worth counting."""
        return 0

    @abstractmethod
    def planned_draws(self, case: Case, timed: bool) -> int: ...

    @abstractmethod
    def facts(self, case: Case, batches: Sequence[BatchT]) -> dict[str, object]:
        """What describes the inputs in a saved row, beyond the weights."""

    def misfit(self, case: Case) -> str | None:
        """Why the case cannot be built."""
        return next(filter(None, (format_of(case).misfit(*shape) for shape in self.matrix_shapes(case))), None)

    def experts_reached(self, case: Case) -> int:
        """At most how many experts the batches use between them."""
        return case.draws * case.top_k * (1 if case.routing == "same" else case.tokens)

    def expert_bytes(self, case: Case) -> int:
        return sum(format_of(case).matrix_bytes(*shape) for shape in self.matrix_shapes(case))


def format_of(case: Case) -> Format:
    return get_format(case.format, case.group)


def generator(case: Case, *purpose: object) -> np.random.Generator:
    return np.random.Generator(np.random.SFC64(digest(case.seed, *purpose)))
