"""What the steps before the GEMM have in common: they know the experts only by their number."""

from dataclasses import dataclass, fields, replace
from typing import Self

from ..core.row import Row
from ..models.model import Model
from .base import BatchT, Operation, Progress
from .case import Case

# A call on a few tokens meets few values, so a check makes calls until it has had this many tokens.
CHECKED_TOKENS, MOST_CHECKED_CALLS = 16, 8
# The fields of a case that are about weights or activations.
UNUSED = ("group", "weights", "mixing", "activations", "neighbour", "reloaded", "source")


@dataclass(frozen=True)
class NoWeights:
    def rolled(self) -> Self:
        return self


@dataclass(frozen=True)
class Weightless(Operation[NoWeights, BatchT]):
    has_weights = False
    may_drop_experts = False
    default_format = "fp32"

    def matrix_shapes(self, case: Case) -> list[tuple[int, int]]:
        return []

    def weights(self, case: Case, progress: Progress) -> NoWeights:
        return NoWeights()

    def planned_draws(self, case: Case, timed: bool) -> int:
        return min(-(-CHECKED_TOKENS // max(case.tokens, 1)), MOST_CHECKED_CALLS)

    def columns(self, row: Row) -> dict[str, str | None]:
        """Such a call is bound by latency, and not by a peak."""
        return super().columns(row) | dict.fromkeys(("GB/s", "TFLOP/s", "roofline"))


def without_weights(case: Case, experts: int, top_k: int) -> Case:
    """The case on so many experts of one rank. Its widths are 1, and its id leaves them out."""
    name = case.model.name or f"e{experts}k{top_k}"
    model = Model(experts, top_k, 1, 1, name, facts=case.model.facts)
    defaults = {field.name: field.default for field in fields(Case) if field.name in UNUSED}
    return replace(case, model=model, layers=1, **defaults)  # type: ignore[arg-type]
