"""A masked grouped GEMM: out[g, :m] = alpha[g] * x[g, :m] @ W[g].T, where m = masked_m[g]."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ..checkpoints.layer import real_layer
from ..core.errors import BadInput, whole_number
from ..core.limits import MAX_TOKENS
from ..core.row import Detail, Row
from ..core.shared_memory import POISON, shared_empty
from ..core.units import show_time
from ..formats.base import EncodedRows, Format
from ..formats.fp4 import Nvfp4
from ..formats.matrices import Matrices
from .base import Cost, Operation, Progress, Wrong, format_of, generator
from .case import PATTERNS, USUAL_CAPACITY, Case
from .changes import Changes, Mantissas, Signs
from .diagnosis import explain
from .diagnosis.calls import Call, Subject
from .diagnosis.plain import GEMM
from .inputs import draw_activations
from .rounding import Emulation
from .rows import RowReference
from .verdict import Expected
from .weights import NVFP4_RMS, PATTERN_PEAK, GemmWeights, make_matrices

ALPHA_MISTAKES: dict[str, Callable[[Tensor], Tensor]] = {
    "alpha is left out; it multiplies the output in every format": torch.ones_like,
    "alpha is applied twice": torch.square,
    "alpha divides instead of multiplying": torch.reciprocal,
    "all groups get the alpha of group 0": lambda alpha: alpha[:1].expand_as(alpha),
    "all groups get the alpha of the last": lambda alpha: alpha[-1:].expand_as(alpha),
    "each group gets the alpha of the next": lambda alpha: alpha.roll(-1),
    "each group gets the alpha of the one before": lambda alpha: alpha.roll(1),
    "alpha is converted to fp16, whose range is too small": lambda alpha: alpha.half().float(),
}


@dataclass(frozen=True, eq=False)
class GroupedBatch:
    """The inputs of one call, and the buffer for its output."""

    x: Tensor
    """[groups, capacity, K] in bf16, or with NVFP4 weights its codes, uint8 [groups, capacity, K / 2]."""
    x_scales: Tensor | None
    """With NVFP4 weights, e4m3 [groups, capacity, K / 16]. Rows past `masked_m` are NaN, here or in `x`."""
    masked_m: Tensor
    """int32 [groups]"""
    alpha: Tensor
    """float32 [groups]. It holds the global scales of both operands."""
    out: Tensor
    """bf16 [groups, capacity, N]"""


class GroupedReference(RowReference):
    weights: GemmWeights
    batches: Sequence[GroupedBatch]

    def compute(self, emulation: Emulation) -> Expected:
        matrices = self.weights.matrices
        groups = torch.cat([torch.repeat_interleave(batch.masked_m.long()) for batch in self.batches])
        exact = torch.empty(len(groups), matrices.rows, dtype=torch.float64)
        emulated = torch.empty_like(exact, dtype=torch.bfloat16)
        start = 0
        for batch in self.batches:
            for group, rows in enumerate(batch.masked_m.tolist()):
                self.progress(f"computing the reference, group {group + 1} of {len(batch.masked_m)}")
                if rows:
                    x = _valid_input(batch, group, rows, matrices.format)
                    output, kernel_output = emulation.products(x.double(), x, matrices, group)
                    exact[start : start + rows] = output * batch.alpha[group]
                    emulated[start : start + rows] = kernel_output * batch.alpha[group]
                    start += rows
        return Expected(
            exact=exact,
            emulated=emulated,
            size=exact.norm(dim=1) / matrices.rows**0.5,
            floor=emulation.rounding_noise(1, matrices.columns),
            experts=groups[:, None],
            calls=[int(batch.masked_m.sum()) for batch in self.batches],
            unit="valid row",
        )


@dataclass(frozen=True)
class GroupedGemm(Operation[GemmWeights, GroupedBatch]):
    name = "grouped_gemm"
    reference = GroupedReference
    default_format = "nvfp4"
    takes_checkpoint = True
    # The number of groups is the workload itself.
    may_drop_experts = False

    capacity: int = USUAL_CAPACITY
    """The rows that each group has room for. The case's `tokens` is the number expected."""
    rows: tuple[int, ...] = ()
    """Each group's valid rows, where they are not random."""

    def __post_init__(self) -> None:
        whole_number("capacity", self.capacity, 1, MAX_TOKENS)
        if not isinstance(self.rows, tuple):
            raise BadInput("rows takes a list of tuples, such as rows=[(128, 0)]")
        for count in self.rows:
            whole_number("a group's rows", count, 0, MAX_TOKENS)

    def variations(self) -> dict[str, object]:
        return {f"cap{self.capacity}": self.capacity != USUAL_CAPACITY, "m" + "_".join(map(str, self.rows)): self.rows}

    def normalized(self, case: Case) -> Case:
        return replace(case, routing="uniform") if self.rows else case

    def why_unsupported(self, case: Case) -> str | None:
        if case.routing == "repeated":
            return "grouped_gemm takes rows that are already grouped, so it has no repeated routing"
        if self.rows and (len(self.rows) != case.experts or max(self.rows) > self.capacity):
            return f"rows must give each of {case.experts} groups at most {self.capacity} rows"
        if case.tokens > self.capacity:
            return f"a group holds at most {self.capacity} rows"
        return super().why_unsupported(case)

    def weights(self, case: Case, progress: Progress) -> GemmWeights:
        name = "up" if case.source else "grouped"
        return GemmWeights(make_matrices(case, name, self.matrix_shapes(case)[0], progress, _weight_gains(case)))

    def batches(self, case: Case) -> list[GroupedBatch]:
        return [_batch(case, draw) for draw in range(case.plan.draws)]

    def cost(self, case: Case, batches: Sequence[GroupedBatch]) -> Cost:
        rows = torch.stack([batch.masked_m for batch in batches])
        valid, busy = int(rows.sum()) / len(batches), int(rows.count_nonzero()) / len(batches)
        return Cost(
            bytes=valid * (_row_bytes(case) + 2 * case.intermediate) + busy * self.expert_bytes(case),
            flops=2 * valid * case.intermediate * case.hidden,
            reach=int(rows.any(0).sum()) * self.expert_bytes(case),
        )

    def busiest(self, case: Case, batch: GroupedBatch) -> int:
        return int(batch.masked_m.max())

    def experts_reached(self, case: Case) -> int:
        return int(np.count_nonzero(draw_rows(case, 0)))

    def buffer_bytes(self, case: Case) -> int:
        # The worker keeps each input twice, to see that it is unchanged.
        return case.plan.draws * case.experts * self.capacity * 2 * (_row_bytes(case) + case.intermediate)

    def working_bytes(self, case: Case) -> int:
        rows = draw_rows(case, 0) if self.why_unsupported(case) is None else np.zeros(1)
        ours = case.experts * self.capacity * _row_bytes(case) + 40 * int(rows.sum()) * case.intermediate
        return case.plan.draws * ours + 24 * int(rows.max()) * case.hidden

    def details(self, case: Case, batches: Sequence[GroupedBatch]) -> dict[str, Detail]:
        valid = round(sum(int(batch.masked_m.sum()) for batch in batches) / len(batches))
        return {"tokens": case.tokens, "routing": case.routing, "capacity": self.capacity, "valid_rows": valid}

    def results(self, row: Row) -> dict[str, float]:
        """The time for exactly the expected rows. It misleads where weights dominate, so nothing compares on it."""
        valid = row.number("valid_rows")
        return {"scaled_seconds": row.seconds * row.number("tokens") * row.experts / valid} if valid else {}

    def columns(self, row: Row) -> dict[str, str | None]:
        return {"valid rows": str(row.details["valid_rows"]), "scaled": show_time(row.number("scaled_seconds"))}

    def changes(self, batch: GroupedBatch) -> Changes:
        rows = list(enumerate(batch.masked_m.tolist()))
        changes: Changes = {"x": [Signs(batch.x[g, :count]) for g, count in rows], "alpha": [Mantissas(batch.alpha)]}
        if batch.x_scales is not None:
            changes["x_scales"] = [Mantissas(batch.x_scales[g, :count]) for g, count in rows]
        return changes

    def explain(self, case: Case, weights: GemmWeights, wrong: Wrong) -> str | None:
        def with_alpha(change: Callable[[Tensor], Tensor], batch: GroupedBatch) -> GroupedBatch:
            return replace(batch, alpha=change(batch.alpha))

        subject = Subject(
            matrices={GEMM: weights.matrices},
            expert_map=torch.arange(case.experts),
            call=partial(_as_call, weights.matrices),
            probe=partial(_probe, weights.matrices),
            noise=Emulation(wrong.arithmetic, torch.bfloat16).typical_error(1, self.products, case.hidden),
            is_routed=False,
            mistakes={cause: partial(with_alpha, change) for cause, change in ALPHA_MISTAKES.items()},
        )
        return explain(case, weights, subject, wrong)

    def without_padding(self, batch: GroupedBatch) -> GroupedBatch:
        most = int(batch.masked_m.max())
        return replace(
            batch, x=batch.x[:, :most], x_scales=None if batch.x_scales is None else batch.x_scales[:, :most]
        )

    def judged_part(self, batch: GroupedBatch, output: Any) -> Any:
        """A kernel may leave anything in the rows that are not valid."""
        return torch.cat([group[:rows] for group, rows in zip(output, batch.masked_m.tolist(), strict=True)])


def draw_rows(case: Case, draw: int) -> np.ndarray:
    """Valid rows in each group. `tokens` is the expected number."""
    if case.rows:
        return np.array(case.rows)
    rng = generator(case, "rows", case.routing, case.experts, case.tokens, draw)
    rows = case.tokens * rng.uniform(0.7, 1.3, case.experts)
    order = rng.permutation(case.experts)
    if case.routing == "skewed":
        rows *= case.experts / (1 + order) / (1 / (1 + order)).sum()
    elif case.routing == "same":
        rows *= case.experts * (order == 0)
    elif case.routing == "overloaded":
        rows[order == 0] = case.capacity
    elif case.routing == "skipped":
        rows[order % 2 == 1] = 0
    return np.asarray(rows.round().clip(max=case.capacity), np.int64)


def _row_bytes(case: Case) -> int:
    return format_of(case).matrix_bytes(1, case.hidden) if isinstance(format_of(case), Nvfp4) else 2 * case.hidden


def _weight_gains(case: Case) -> list[float]:
    """Each group's global scale, which brings NVFP4's encoded scales into e4m3's range. Alpha takes it out again."""
    spread = generator(case, "gains", case.experts).uniform(0.5, 1, case.experts)
    if isinstance(format_of(case), Nvfp4):
        if case.source:
            return [1 / real_layer(case.source).global_scale("up", group) for group in range(case.experts)]
        if case.weights in PATTERNS:
            spread *= Nvfp4.largest / PATTERN_PEAK
        else:
            # `wide_scales` goes from subnormal scales in the first group to the largest in the last.
            rms = np.geomspace(2**-4, 800, case.experts) if case.weights == "wide_scales" else NVFP4_RMS
            spread *= rms * case.hidden**0.5
    return [float(gain) for gain in spread]


def _batch(case: Case, draw: int) -> GroupedBatch:
    weight_format, rows, shape = format_of(case), draw_rows(case, draw), (case.experts, case.capacity)
    layout = (
        weight_format.layout(1, case.hidden)
        if isinstance(weight_format, Nvfp4)
        else [((1, case.hidden), torch.bfloat16)]
    )
    operands = [shared_empty((*shape, width), dtype) for (_, width), dtype in layout]
    alpha = 1 / torch.tensor(_weight_gains(case))
    for operand in operands:
        operand.view(torch.uint8).fill_(POISON)
    for group, count in enumerate(rows.tolist()):
        if count:
            x = draw_activations(case, count, torch.bfloat16, draw * case.experts + group)
            encoded = EncodedRows(x)
            if isinstance(weight_format, Nvfp4):
                encoded, global_scale = weight_format.quantize_tensor(x)
                alpha[group] *= global_scale
            for operand, values in zip(operands, (part for part in encoded if part is not None), strict=True):
                operand[group, :count] = values
    out = torch.empty((*shape, case.intermediate), dtype=torch.bfloat16)
    return GroupedBatch(operands[0], operands[1] if operands[1:] else None, torch.from_numpy(rows).int(), alpha, out)


def _valid_input(batch: GroupedBatch, group: int, rows: int, weight_format: Format) -> Tensor:
    if batch.x_scales is None:
        return batch.x[group, :rows].float()
    return weight_format.decode(EncodedRows(batch.x[group, :rows], batch.x_scales[group, :rows]))


def _as_call(matrices: Matrices, batch: GroupedBatch) -> Call:
    """Each valid row is a token, whose one expert is its group."""
    counts, groups = batch.masked_m.tolist(), torch.repeat_interleave(batch.masked_m.long())[:, None]
    rows = [_valid_input(batch, group, count, matrices.format) for group, count in enumerate(counts) if count]
    x = torch.cat([torch.empty(0, matrices.columns), *rows])
    call = Call.of(x, groups, batch.alpha[groups], torch.arange(len(counts)), sums=False)
    if batch.x_scales is None:
        return call
    return replace(call, quantized_x=replace(matrices, rows=batch.x.shape[1], data=batch.x, scales=batch.x_scales))


def _probe(matrices: Matrices, like: GroupedBatch, group: int, chance: torch.Generator) -> GroupedBatch:
    rows = int(like.masked_m[group])
    x, values = like.x.clone(), torch.randn(rows, matrices.columns, generator=chance)
    if like.x_scales is None:
        x[group, :rows] = values
        return replace(like, x=x)
    x_scales = like.x_scales.clone()
    x[group, :rows], x_scales[group, :rows], _ = matrices.format.quantize(values * NVFP4_RMS)  # type: ignore[assignment]
    return replace(like, x=x, x_scales=x_scales)
