"""Marlin's routed GEMM: slot t * top_k + j is token t times the matrix of its j-th expert. Nothing is summed."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import get_args

import torch
from torch import Tensor

from ..core.errors import one_of, true_or_false
from ..core.row import Detail
from .base import Operation, Progress, Wrong, among
from .case import Case, Reduction
from .changes import Changes
from .diagnosis import explain
from .diagnosis.calls import Call, Subject, routed_probe
from .diagnosis.plain import GEMM
from .inputs import draws_to_cover, routed_inputs, routing_details
from .quantizing import call_peaks, row_peaks
from .rounding import Emulation
from .rows import RowReference
from .verdict import Expected
from .weights import GemmWeights, make_matrices

# These are the block sizes that Marlin is compiled for.
BLOCKS = (8, 16, 32, 48, 64)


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
    experts: range = range(1 << 31)
    """The ids of the kernel's own experts, in order. It may leave anything in the rows of other slots."""

    @property
    def served(self) -> Tensor:
        return among(self.ids.flatten(), self.experts)


def production_block(tokens: int, top_k: int, experts: int) -> int:
    """Takes a call's sizes, and returns SGLang's block size: the first that an average expert does not fill."""
    return next((block for block in BLOCKS if tokens * top_k / experts / block < 0.9), BLOCKS[-1])


class RoutedReference(RowReference):
    weights: GemmWeights
    batches: Sequence[RoutedBatch]

    def compute(self, emulation: Emulation) -> Expected:
        matrices = self.weights.matrices
        x, top_k = torch.cat([batch.x for batch in self.batches]), self.batches[0].ids.shape[1]
        ids = torch.cat([batch.ids for batch in self.batches]).flatten()
        mix = torch.cat([b.routing_weights if b.multiply else torch.ones(b.ids.shape) for b in self.batches]).flatten()
        served = torch.cat([batch.served for batch in self.batches]).nonzero()[:, 0]
        ids, mix = ids[served], mix[served]
        exact = torch.zeros(len(ids), matrices.rows, dtype=torch.float64)
        emulated = torch.zeros_like(exact, dtype=emulation.dtype)
        peaks = call_peaks(row_peaks(x), [len(batch.x) for batch in self.batches])
        for expert in ids.unique().tolist():
            self.progress(f"computing the reference, expert {expert + 1}")
            slots = (ids == expert).nonzero()[:, 0]
            tokens = served[slots] // top_k
            rows = x[tokens]
            place = expert - self.case.first_expert
            output, kernel_output = emulation.products(rows.double(), rows.float(), matrices, place, peaks[tokens])
            exact[slots] = output * mix[slots, None]
            emulated[slots] = (kernel_output * emulation.round(emulation.mix(mix[slots, None]))).to(emulated.dtype)
        return Expected(
            exact=exact,
            emulated=emulated,
            size=exact.square().mean(1).sqrt(),
            # With `multiply`, the routing weight and the scaled output are rounded too.
            floor=emulation.rounding_noise(3 if self.batches[0].multiply else 1, matrices.columns),
            experts=ids[:, None],
            calls=[int(batch.served.sum()) for batch in self.batches],
            unit="slot",
            keeps_nan=emulation.arithmetic.keeps_nan,
        )


@dataclass(frozen=True)
class RoutedGemm(Operation[GemmWeights, RoutedBatch]):
    name = "routed_gemm"
    reference = RoutedReference
    takes_ids = True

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

    def weights(self, case: Case, progress: Progress) -> GemmWeights:
        return GemmWeights(make_matrices(case, "up", self.matrix_shapes(case)[0], progress))

    def batches(self, case: Case) -> list[RoutedBatch]:
        inputs = (routed_inputs(case, draw) for draw in range(case.plan.draws))
        shape, settings = (case.tokens * case.top_k, case.intermediate), (self._block(case), self.multiply, self.reduce)
        return [RoutedBatch(x, ids, mix, x.new_empty(shape), *settings, case.own_experts) for x, ids, mix in inputs]

    def judged_part(self, batch: RoutedBatch, output: Tensor) -> Tensor:
        return output if (served := batch.served).all() else output[served]

    def explain(self, case: Case, weights: GemmWeights, wrong: Wrong) -> str | None:
        ids = torch.arange(case.all_experts)
        expert_map = torch.where(among(ids, case.own_experts), ids - case.first_expert, -1)

        def call(batch: RoutedBatch) -> Call:
            mix = batch.routing_weights if batch.multiply else torch.ones(batch.ids.shape)
            return Call.of(batch.x, batch.ids, mix, expert_map, sums=False)

        noise = Emulation(wrong.arithmetic, wrong.batches[0].out.dtype).typical_error(3, self.products, case.hidden)
        mistakes = {"routing weights are applied although multiply is off": lambda batch: replace(batch, multiply=True)}
        subject = Subject({GEMM: weights.matrices}, expert_map, call, routed_probe, noise, mistakes=mistakes)
        return explain(case, weights, subject, wrong)

    def changes(self, batch: RoutedBatch) -> Changes:
        return {
            name: parts for name, parts in super().changes(batch).items() if batch.multiply or name != "routing_weights"
        }

    def buffer_bytes(self, case: Case) -> int:
        return case.plan.draws * case.tokens * 4 * (case.hidden + case.top_k * case.intermediate)

    def working_bytes(self, case: Case) -> int:
        per_token = 24 * (case.hidden + case.experts) + 56 * case.top_k * case.intermediate
        return case.plan.draws * case.tokens * per_token

    def planned_draws(self, case: Case, timed: bool) -> int:
        return draws_to_cover(case) if timed else math.ceil(8 / max(case.tokens * case.top_k, 1))

    def details(self, case: Case, batches: Sequence[RoutedBatch]) -> dict[str, Detail]:
        return routing_details(case) | {"block": self._block(case)}

    def _block(self, case: Case) -> int:
        return self.block or production_block(case.tokens, case.top_k, case.all_experts)
