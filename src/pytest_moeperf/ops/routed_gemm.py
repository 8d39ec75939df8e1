"""Marlin's routed product: slot t * top_k + j is token t times the matrix of its j-th expert. Nothing is summed."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal, get_args

import torch
from torch import Tensor

from ..errors import one_of, true_or_false
from ..row import Detail
from ..verdict import Expected
from .base import Cost, Operation, Progress, format_of
from .case import Case
from .changes import Changes, Mantissas, Order, Signs
from .emulation import Emulation
from .inputs import draw_activations, draw_ids, draw_routing_weights, draws_to_cover, routing_details
from .layouts import laid_out
from .rows import RowReference
from .weights import GemmWeights, make_matrices

BLOCKS = (8, 16, 32, 48, 64)
Reduction = Literal["atomic", "fp32", "plain"]


@dataclass(frozen=True, eq=False)
class RoutedBatch:
    """The inputs of one call, and the buffer for its output. A slot is one token with one of its experts."""

    x: Tensor
    """[tokens, K]"""
    ids: Tensor
    """int64 [tokens, top_k]"""
    routing_weights: Tensor
    """float32 [tokens, top_k]. They scale the slots if `multiply` is set."""
    out: Tensor
    """[tokens * top_k, N]"""
    block: int
    """Slots to a block, for kernels that align them."""
    multiply: bool
    reduce: Reduction
    """How a kernel that splits K should add the parts: `atomic`, `fp32` or `plain`."""


def production_block(tokens: int, top_k: int, experts: int) -> int:
    """SGLang's rule: the first size that an average expert does not fill."""
    return next((block for block in BLOCKS if tokens * top_k / experts / block < 0.9), BLOCKS[-1])


@dataclass(frozen=True)
class RoutedGemm(Operation[GemmWeights, RoutedBatch]):
    name = "routed_gemm"
    takes_ids = True
    roundings = 3

    block: int = 0
    """The slots in a block. 0 stands for what SGLang chooses for the token count."""
    multiply: bool = False
    """Whether each slot is scaled by its routing weight."""
    reduce: Reduction = "atomic"

    def __post_init__(self) -> None:
        one_of("block size", str(self.block), [str(block) for block in (0, *BLOCKS)])
        true_or_false("multiply", self.multiply)
        one_of("reduction", self.reduce, get_args(Reduction))

    def variations(self) -> dict[str, object]:
        return {
            f"b{self.block}": self.block,
            "multiply": self.multiply,
            f"{self.reduce}_reduce": self.reduce != "atomic",
        }

    def why_unsupported(self, case: Case) -> str | None:
        if case.routing == "skipped":
            return "routed_gemm has an output for every slot, so it has no ids to skip"
        return super().why_unsupported(case)

    def matrix_shapes(self, case: Case) -> list[tuple[int, int]]:
        return [(case.intermediate, case.hidden)]

    def weights(self, case: Case, progress: Progress) -> GemmWeights:
        return GemmWeights(make_matrices(case, "up", self.matrix_shapes(case)[0], progress))

    def batches(self, case: Case) -> list[RoutedBatch]:
        dtype = format_of(case).activation_dtype
        return [
            RoutedBatch(
                *laid_out(
                    case,
                    draw_activations(case, case.tokens, dtype, draw),
                    draw_ids(case, draw),
                    draw_routing_weights(case, draw),
                ),
                out=torch.empty(case.tokens * case.top_k, case.intermediate, dtype=dtype),
                block=self._block(case),
                multiply=self.multiply,
                reduce=self.reduce,
            )
            for draw in range(case.plan.draws)
        ]

    def reference(
        self, case: Case, weights: GemmWeights, batches: Sequence[RoutedBatch], progress: Progress
    ) -> "RoutedReference":
        return RoutedReference(weights, batches, progress)

    def cost(self, case: Case, batches: Sequence[RoutedBatch]) -> Cost:
        distinct = sum(len(batch.ids.unique()) for batch in batches) / len(batches)
        return Cost(
            bytes=distinct * self.expert_bytes(case) + batches[0].x.nbytes + batches[0].out.nbytes,
            flops=2 * case.hidden * case.intermediate * case.tokens * case.top_k,
            reach=len(torch.cat([batch.ids for batch in batches]).unique()) * self.expert_bytes(case),
        )

    def changes(self, batch: RoutedBatch) -> Changes:
        changes: Changes = {"x": [Signs(batch.x)], "ids": [Order(batch.ids)]}
        return changes | ({"routing_weights": [Mantissas(batch.routing_weights)]} if batch.multiply else {})

    def buffer_bytes(self, case: Case) -> int:
        return case.plan.draws * case.tokens * 4 * (case.hidden + case.top_k * case.intermediate)

    def working_bytes(self, case: Case) -> int:
        per_token = 24 * (case.hidden + case.experts) + 56 * case.top_k * case.intermediate
        return case.plan.draws * case.tokens * per_token

    def planned_draws(self, case: Case, timed: bool) -> int:
        return draws_to_cover(case) if timed else math.ceil(8 / max(case.tokens * case.top_k, 1))

    def details(self, case: Case, batches: Sequence[RoutedBatch]) -> dict[str, Detail]:
        return {"top_k": case.top_k, "tokens": case.tokens, **routing_details(case), "block": self._block(case)}

    def _block(self, case: Case) -> int:
        return self.block or production_block(case.tokens, case.top_k, case.experts)


class RoutedReference(RowReference):
    def __init__(self, weights: GemmWeights, batches: Sequence[RoutedBatch], progress: Progress) -> None:
        super().__init__(batches[0].out.dtype)
        self._matrices, self._batches, self._progress = weights.matrices, batches, progress

    def compute(self, emulation: Emulation) -> Expected:
        x, top_k = torch.cat([batch.x for batch in self._batches]), self._batches[0].ids.shape[1]
        ids = torch.cat([batch.ids for batch in self._batches]).flatten()
        mix = torch.cat([b.routing_weights if b.multiply else torch.ones(b.ids.shape) for b in self._batches]).flatten()
        exact = torch.zeros(len(ids), self._matrices.rows, dtype=torch.float64)
        emulated = torch.zeros_like(exact, dtype=x.dtype)
        for expert in ids.unique().tolist():
            self._progress(f"computing the reference, expert {expert + 1}")
            slots = (ids == expert).nonzero()[:, 0]
            rows = x[slots // top_k]
            product, kernel_product = emulation.products(rows.double(), rows.float(), self._matrices, expert)
            exact[slots] = product * mix[slots, None]
            emulated[slots] = (kernel_product * emulation.round(mix[slots, None])).to(x.dtype)
        return Expected(
            exact=exact,
            emulated=emulated,
            size=exact.square().mean(1).sqrt(),
            # With `multiply`, the routing weight and the scaled product are rounded too.
            floor=emulation.rounding_noise(3 if self._batches[0].multiply else 1, self._matrices.columns),
            experts=ids[:, None],
            calls=[batch.ids.numel() for batch in self._batches],
            unit="slot",
        )
