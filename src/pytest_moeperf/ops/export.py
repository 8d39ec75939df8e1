"""Export: one expert's weights, written into a set of buffers for each tensor-parallel rank."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, fields, replace

import torch
from torch import Tensor

from ..core.arithmetic import Arithmetic
from ..core.errors import whole_number
from ..core.limits import MAX_RANKS
from ..core.row import Detail, Row
from ..core.units import KERNEL_ERROR, show_time
from .base import Cost, Operation, Progress, Reference, format_of
from .case import Case
from .verdict import Verdict, first_different_byte
from .weights import LayerWeights, layer_shapes, layer_weights


@dataclass(frozen=True, eq=False)
class RankBuffers:
    """A rank's share S = I / ranks: gate's and then up's rows [rS, (r+1)S), and those columns of down."""

    w13: Tensor
    w2: Tensor
    w13_scales: Tensor | None = None
    w2_scales: Tensor | None = None


@dataclass(frozen=True, eq=False)
class ExportBatch:
    """The expert to write, and the buffers of each rank."""

    expert: int
    out: list[RankBuffers]


class ExportReference(Reference):
    weights: LayerWeights
    batches: Sequence[ExportBatch]

    def judge(self, outputs: Iterable[list[RankBuffers]], arithmetic: Arithmetic, first: int = 0) -> Verdict:
        for batch, output in zip(self.batches[first:], outputs, strict=False):
            for rank, buffers in enumerate(output):
                expected = self._share(batch, rank)
                for name in (field.name for field in fields(RankBuffers)):
                    wanted = getattr(expected, name)
                    if wanted is not None and (difference := first_different_byte(getattr(buffers, name), wanted)):
                        return Verdict(problems=[f"expert {batch.expert}, rank {rank}, {name}: {difference}"])
        return Verdict()

    def first_exact(self) -> list[RankBuffers]:
        batch = self.batches[0]
        return [self._share(batch, rank) for rank in range(len(batch.out))]

    def _share(self, batch: ExportBatch, rank: int) -> RankBuffers:
        expert, ranks = int(self.weights.expert_map[batch.expert]), len(batch.out)
        parts = []
        for name in ("data", "scales"):
            gate, up, down = (getattr(m, name) for m in (self.weights.gate, self.weights.up, self.weights.down))
            if gate is not None:
                parts.append(torch.cat([gate[expert].chunk(ranks)[rank], up[expert].chunk(ranks)[rank]]))
                # A scale that spans the whole row goes to every rank.
                whole = name == "scales" and not self.weights.down.format.group
                parts.append(down[expert] if whole else down[expert].chunk(ranks, 1)[rank])
        return RankBuffers(*parts)


@dataclass(frozen=True)
class Export(Operation[LayerWeights, ExportBatch]):
    name = "export"
    takes_checkpoint = True
    computes = False
    reference = ExportReference

    ranks: int = 1

    def __post_init__(self) -> None:
        whole_number("ranks", self.ranks, 1, MAX_RANKS)

    def size_label(self, tokens: int) -> str:
        return f"tp{self.ranks}"

    def normalized(self, case: Case) -> Case:
        return replace(case, tokens=1, routing="uniform").planned(draws=0)

    def matrix_shapes(self, case: Case) -> list[tuple[int, int]]:
        return list(layer_shapes(case).values())

    def why_unsupported(self, case: Case) -> str | None:
        if case.intermediate % self.ranks:
            return f"{self.ranks} ranks cannot share an intermediate width of {case.intermediate}"
        share = case.intermediate // self.ranks
        if format_of(case).cuts_a_block(share, case.hidden):
            return f"a rank's share of {share} x {case.hidden} would cut a block of scales"
        why_not = format_of(case).why_unsupported
        return why_not(share, case.hidden) or why_not(case.hidden, share)

    def weights(self, case: Case, progress: Progress) -> LayerWeights:
        return layer_weights(case, progress)

    def batches(self, case: Case) -> list[ExportBatch]:
        share = case.intermediate // self.ranks
        layouts = zip(
            format_of(case).layout(2 * share, case.hidden), format_of(case).layout(case.hidden, share), strict=True
        )
        buffers = [layout for pair in layouts for layout in pair]
        out = [RankBuffers(*(torch.empty(shape, dtype=dtype) for shape, dtype in buffers)) for _ in range(self.ranks)]
        return [ExportBatch(draw % case.experts, out) for draw in range(case.plan.draws)]

    def cost(self, case: Case, batches: Sequence[ExportBatch]) -> Cost:
        experts = len({batch.expert for batch in batches})
        return Cost(bytes=self.expert_bytes(case), flops=0, reach=experts * self.expert_bytes(case))

    def working_bytes(self, case: Case) -> int:
        return 6 * self.expert_bytes(case)

    def planned_draws(self, case: Case, timed: bool) -> int:
        return case.experts

    def details(self, case: Case, batches: Sequence[ExportBatch]) -> dict[str, Detail]:
        return {"ranks": self.ranks}

    def columns(self, row: Row) -> dict[str, str | None]:
        return {
            "per pass": show_time(row.seconds * row.model_experts),
            "TFLOP/s": None,
            KERNEL_ERROR: "none",
            "declared arithmetic": None,
        }
