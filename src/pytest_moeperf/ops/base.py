"""What the suite needs to know of an operation. To add one, extend `Operation` in a file of this folder."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from typing import Any, ClassVar, Generic, Protocol, Self, TypeVar, cast

import numpy as np
import torch

from ..core.arithmetic import Arithmetic
from ..core.row import Detail, Row, digest
from ..core.units import show_rate
from ..formats import MATRICES, get_format
from ..formats.base import Format
from .case import PATTERNS, Case, Parameters
from .changes import Change, Changes, Mantissas, Order, Signs, bits_of
from .verdict import Verdict


class Weights(Protocol):
    def rolled(self) -> Self:
        """Other weights of the same shapes, for a neighbouring layer."""


WeightsT = TypeVar("WeightsT", bound=Weights)
BatchT = TypeVar("BatchT")
Progress = Callable[[str], None]
# Kernels are loaded for at least this many tokens, so that one load serves a sweep of token counts.
USUAL_MAX_TOKENS = 256


@dataclass(frozen=True)
class Cost:
    bytes: float
    """Moved by one call, on average. An expert counts once, however many tokens it serves."""
    flops: float
    reach: int
    """Weight bytes of one layer that the batches touch between them."""


@dataclass(frozen=True, eq=False)
class Wrong:
    """Calls that gave a wrong result, and the means to make more, if there are any."""

    batches: Sequence[Any]
    outputs: Sequence[Any]
    arithmetic: Arithmetic
    run: Callable[[Sequence[Any]], list[Any]] | None = None
    """It is None where there is only the output, and no kernel to call."""
    reference: "Reference | None" = None
    """That of these batches, if it is at hand."""


@dataclass(eq=False)
class Reference(ABC):
    """The expected outputs for some batches."""

    case: Case
    weights: Any
    batches: Sequence[Any]
    progress: Progress

    @abstractmethod
    def judge(self, outputs: Iterable[Any], arithmetic: Arithmetic, first: int = 0) -> Verdict:
        """Judge the outputs of the batches in order, from number `first`. There may be fewer outputs than batches."""

    def prepare(self, arithmetic: Arithmetic) -> object:
        """Do the part of judging that needs no output."""
        return None

    def noise(self, arithmetic: Arithmetic) -> torch.Tensor:
        """For each row of the outputs, the relative error that the arithmetic explains. Moving bytes explains none."""
        return torch.zeros(1)

    @abstractmethod
    def first_exact(self) -> Any:
        """The expected output for the first batch."""


@dataclass(frozen=True)
class Operation(Parameters, ABC, Generic[WeightsT, BatchT]):
    """An operation with its parameters, which are the fields of the subclass. A batch is a dataclass with an `out`."""

    reference: ClassVar[type[Reference]]
    default_format: ClassVar[str] = "int4"
    """The format for a test that names none, and has no kernel to take one from."""
    takes_checkpoint: ClassVar[bool] = False
    may_drop_experts: ClassVar[bool] = True
    """Whether experts may be left out to fit the memory budget."""
    computes: ClassVar[bool] = True
    """An operation that only moves bytes must be bit-exact, and is ranked only within one format."""
    products: ClassVar[int] = 1
    """How many of the matmuls between the input and the output may quantize their input."""
    operand: ClassVar[str] = "x"
    """The input that all the work depends on."""

    def matrix_shapes(self, case: Case) -> list[tuple[int, int]]:
        """Rows and columns of each matrix that an expert has."""
        return [(case.intermediate, case.hidden)]

    @abstractmethod
    def weights(self, case: Case, progress: Progress) -> WeightsT: ...

    @abstractmethod
    def batches(self, case: Case) -> list[BatchT]: ...

    def cost(self, case: Case, batches: Sequence[Any]) -> Cost:
        """An operation whose batches have no `ids` must give its own."""
        served = [batch.ids[among(batch.ids, case.own_experts)] for batch in batches]
        distinct = sum(len(ids.unique()) for ids in served) / len(batches)
        slots = sum(map(len, served)) / len(batches)
        return Cost(
            bytes=distinct * self.expert_bytes(case) + batches[0].x.nbytes + batches[0].out.nbytes,
            flops=2 * len(self.matrix_shapes(case)) * case.hidden * case.intermediate * slots,
            reach=len(torch.cat(served).unique()) * self.expert_bytes(case),
        )

    @abstractmethod
    def working_bytes(self, case: Case) -> int:
        """Memory for the batches, their outputs and the reference."""

    def buffer_bytes(self, case: Case) -> int:
        """Memory for the batches on the kernel's device, where it is worth counting."""
        return 0

    def planned_draws(self, case: Case, timed: bool) -> int:
        return 1

    @abstractmethod
    def details(self, case: Case, batches: Sequence[BatchT]) -> dict[str, Detail]:
        """Counts and words that describe the inputs. They are saved in the row, and are part of its fingerprint."""

    def results(self, row: Row) -> dict[str, float]:
        """Further figures to save in the row."""
        return {}

    def columns(self, row: Row) -> dict[str, str | None]:
        """Cells for the speed table, by heading. They may replace the usual ones, and None hides one."""
        return {"tokens/s": show_rate(row.number("tokens") / row.layer_seconds)}

    def normalized(self, case: Case) -> Case:
        """The case without the fields that mean nothing here, so that an option does not multiply equal tests."""
        return case

    def why_unsupported(self, case: Case) -> str | None:
        """Why the case cannot be built."""
        if case.routing == "repeated" and min(case.top_k, case.experts) < 2:
            return "repeated routing needs a top_k of 2 or more"
        reasons = [format.why_unsupported(*shape) for format, shape in self._matrices(case)]
        reasons += [format.why_not_quantized() for format in formats_of(case) if case.weights in PATTERNS]
        return next(filter(None, reasons), None)

    def features(self, case: Case) -> Sequence[str]:
        """What the model needs of a kernel. One that does not declare it skips the case, and says so."""
        return case.description.features

    def cuts_a_block(self, case: Case) -> bool:
        return any(format.cuts_a_block(*shape) for format, shape in self._matrices(case))

    def busiest(self, case: Case, batch: Any) -> int:
        """The most rows that one expert gets in this batch."""
        return int(batch.ids[among(batch.ids, case.own_experts)].bincount(minlength=1).max()) if self.takes_ids else 0

    def token_count(self, case: Case, batch: Any) -> int:
        """A test may cut a batch, or make a longer one than its case has."""
        return len(batch.ids) if self.takes_ids else case.tokens

    def judged_part(self, batch: BatchT, output: Any) -> Any:
        return output

    def comparable(self, batch: BatchT, output: Any) -> Any:
        """The judged part as one tensor, in which outputs that mean the same are close."""
        return output

    def explain(self, case: Case, weights: WeightsT, wrong: Wrong) -> str | None:
        """Where a wrong result comes from, if that can be verified."""
        return None

    def changes(self, batch: BatchT) -> Changes:
        """How each input gets new contents between timed calls."""
        kinds: dict[str, type[Change]] = {self.operand: Signs, "ids": Order, "routing_weights": Mantissas}
        return {name: [kind(getattr(batch, name))] for name, kind in kinds.items() if hasattr(batch, name)}

    def nan_batch(self, case: Case) -> BatchT | None:
        """A batch that reaches every place in which the case's own batches could find something left over."""
        if not self.computes:
            return None
        batch = self.larger_batch(case)
        for name, tensor in vars(batch).items():
            # All bits set is NaN in every float format.
            if name.startswith(self.operand) and tensor is not None:
                bits_of(tensor)[...] = ~np.zeros((), f"u{tensor.itemsize}")
        return batch

    def larger_batch(self, case: Case) -> BatchT:
        tokens = max(case.tokens, min(2 * case.tokens + 64, USUAL_MAX_TOKENS))
        plain = replace(case, tokens=tokens, routing="uniform", source=None, trace=None)
        (batch,) = self.batches(plain.planned(draws=1, stand_in=False))
        return batch

    def without_padding(self, batch: BatchT) -> BatchT:
        """A batch with the same expected output, which is cheaper to copy."""
        return batch

    def experts_reached(self, case: Case) -> int:
        """At most how many experts the batches use between them."""
        return case.plan.draws * -(-case.top_k * (1 if case.routing == "same" else case.tokens) // case.ep)

    def expert_bytes(self, case: Case) -> int:
        return sum(format.matrix_bytes(*shape) for format, shape in self._matrices(case))

    def _matrices(self, case: Case) -> Iterable[tuple[Format, tuple[int, int]]]:
        """An ungated layer lacks the first."""
        return zip(reversed(formats_of(case)), reversed(self.matrix_shapes(case)), strict=False)


def operation_of(case: Case) -> Operation[Any, Any]:
    return cast(Operation[Any, Any], case.parameters)


def format_of(case: Case, matrix: str = "up") -> Format:
    """Takes a case and `gate`, `up` or `down`, and returns that matrix's format, with its `name` and `group`."""
    return get_format(case.format, case.group, matrix)


def formats_of(case: Case) -> list[Format]:
    """Takes a case, and returns the formats of gate, up and down."""
    return [format_of(case, matrix) for matrix in MATRICES]


def among(ids: torch.Tensor, experts: range) -> torch.Tensor:
    return (ids >= experts.start) & (ids < experts.stop)


def generator(case: Case, *purpose: object) -> np.random.Generator:
    return seeded(seed_of(case, *purpose))


def seed_of(case: Case, *purpose: object) -> int:
    return digest(case.seed, *purpose)


def seeded(seed: int) -> np.random.Generator:
    return np.random.Generator(np.random.SFC64(seed))
