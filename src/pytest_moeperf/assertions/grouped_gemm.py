"""The check of one grouped GEMM. However its rows are grouped, it is judged as the suite's routed GEMM."""

from dataclasses import replace

import torch
from torch import Tensor

from ..core.arithmetic import Arithmetic
from ..core.errors import BadInput
from ..models.model import Model
from ..ops import Case
from ..ops.base import among
from ..ops.routed_gemm import RoutedBatch, RoutedGemm
from ..ops.weights import GemmWeights
from .arguments import (
    FLOATS,
    INTEGERS,
    described,
    expert_ids,
    factors_of,
    output_of,
    require_shape,
    tensor_of,
    with_shape,
)
from .inputs import arithmetic_of, layer_dtype, read_input, read_rows, static_scales
from .judging import Wording, assertion, common_advice, kernel_error
from .matrices import Given, Reading, read_together
from .scale_layouts import PACKINGS


@assertion
def assert_grouped_gemm_close(
    output: Tensor,
    x: Tensor,
    w: Tensor,
    *,
    offsets: Tensor | None = None,
    masked_m: Tensor | None = None,
    topk_ids: Tensor | None = None,
    topk_weights: Tensor | None = None,
    alpha: Tensor | float | None = None,
    format: str | None = None,
    w_scale: Tensor | float | None = None,
    w_zp: Tensor | None = None,
    swizzled: bool = False,
    a_scale: Tensor | float | None = None,
    x_scale: Tensor | float | None = None,
    x_swizzled: bool = False,
    arithmetic: Arithmetic | None = None,
) -> float:
    """Assert that each row of `output` is a row of `x` times its expert's matrix, but for rounding.

        output = torch.nn.functional.grouped_mm(x, w.mT, offs=offsets)
        assert_grouped_gemm_close(output, x, w, offsets=offsets)

    The tensors may be on any device. Give one of `offsets`, `masked_m` and `topk_ids`. Rows that belong to no expert
    are not checked, but some row must belong to one.

    Args:
        output, x: see the next three. `x` may be quantized, with `x_scale`.
        w: [E, N, K], or its codes packed along K.
        offsets: [E], where each expert's rows end in `x` [M, K] and `output` [M, N]. A leading 0 makes it [E + 1].
        masked_m: [E], the valid rows of each expert in `x` [E, M, K] and `output` [E, M, N].
        topk_ids: [M, top_k] or [M], the experts of each row of `x` [M, K]. `output` is [M, top_k, N] or [M * top_k, N].
        topk_weights: like `topk_ids`, if they multiply the output.
        alpha: one number or [E], which multiplies the output. NVFP4's global scales go here.
        format, w_scale, w_zp, swizzled, a_scale, x_scale, x_swizzled, arithmetic: as in `assert_moe_close`.

    Returns:
        The kernel error: the relative L2 error against a float64 reference on the same quantized weights.

    Raises:
        AssertionError: the output is wrong. The message says by how much and where, and why if that is found.
        ValueError: the arguments do not fit together, or nothing can be judged from them.
    """
    x = tensor_of("x", x, PACKINGS)
    output = output_of(output, x)
    if sum(grouping is not None for grouping in (offsets, masked_m, topk_ids)) != 1:
        raise BadInput("give one of offsets, masked_m and topk_ids, to say which rows each expert has")
    if x.dim() != (2 if masked_m is None else 3):
        raise BadInput(f"x is {[*x.shape]}, and must be {'[M, K]' if masked_m is None else '[E, M, K]'}")
    weights = _read_weights(Given.of("w", w, w_scale, w_zp, swizzled), x, format)
    matrices = weights.matrices()
    experts, width, depth = len(matrices.data), matrices.rows, matrices.columns
    factors = None if alpha is None else factors_of("alpha", alpha, experts)[:, 0]
    static, is_quantized = static_scales("a_scale", a_scale, experts), x.dtype not in FLOATS
    if is_quantized and static is not None:
        # The input has been divided by it, so it multiplies the output.
        factors, static = static * (1 if factors is None else factors), None
        x_scale = 1.0 if x_scale is None else x_scale
    matrices = replace(matrices, global_scales=factors, input_scales=static)

    if masked_m is None:
        ids = _ids_of_rows(offsets, topk_ids, len(x), experts)
        require_shape(output, [(ids.numel(), width), (*ids.shape, width)])
    else:
        counts = _counts(masked_m, x, experts)
        ids = torch.repeat_interleave(counts)[:, None]
        require_shape(output, [(*x.shape[:2], width)])
    if not x.numel():
        return 0.0
    if not among(ids, range(experts)).any():
        raise BadInput("nothing can be judged: no row of x belongs to an expert")
    if masked_m is None:
        reading = read_rows(x, x_scale, x_swizzled, depth)
        values, got = reading.matrices().decode(0), output.reshape(-1, width).cpu()
    else:
        reading = read_input(x, x_scale, x_swizzled, depth)
        sizes = [(expert, count) for expert, count in enumerate(counts.tolist()) if count]
        values = torch.cat([reading.matrices(slice(count)).decode(expert) for expert, count in sizes])
        got = torch.cat([output[expert, :count].cpu() for expert, count in sizes])

    dtype = layer_dtype(x, output)
    mix, out = _mix(topk_weights, topk_ids, ids), torch.empty(got.shape, dtype=dtype)
    batch = RoutedBatch(values, ids, mix, out, 0, topk_weights is not None, "plain", range(experts))
    case = Case(op=RoutedGemm.name, model=Model(experts, 1, depth, width), format=matrices.format.name)
    quantized_x = reading.format if is_quantized else None
    declared = arithmetic_of(arithmetic, matrices.format, dtype, static is not None, quantized_x, depth)
    if is_quantized:
        # The only input that the kernel could quantize is that already.
        declared = replace(declared.with_exact_input(), quantized_input=False)
    unit = "row" if masked_m is None and batch.served.all() else "valid row"
    wording = Wording(unit, weights, [*common_advice(matrices.format, declared, dtype)])
    has_work = bool((among(ids, batch.experts) * mix * values.any(1, keepdim=True)).any())
    return kernel_error(case, GemmWeights(matrices), batch, got[batch.served], declared, wording, has_work)


def _read_weights(given: Given, x: Tensor, format: str | None) -> Reading:
    # Where both hold bytes, only the dtype of the scales tells codes of four bits from those of eight.
    has_nibbles = x.dtype != torch.int8 and 2 in PACKINGS[x.dtype]
    depth = 2 * x.shape[-1] if has_nibbles else x.shape[-1]
    if given.data.shape[2] not in (widths := given.widths(depth, format)):
        fitting = " or ".join(f"[{len(given.data)}, N, {width}]" for width in widths) or "of another width"
        advice = "; give w.mT" if given.data.shape[1] in widths else ""
        raise BadInput(f"w is {described(given.data)}, and for x in {described(x)} must be {fitting}{advice}")
    return read_together([given], [depth], [format])[0]


def _ids_of_rows(offsets: object, topk_ids: object, rows: int, experts: int) -> Tensor:
    """[rows, top_k]"""
    if offsets is None:
        ids = expert_ids("topk_ids", topk_ids, experts)
        if ids.dim() not in (1, 2) or len(ids) != rows:
            raise BadInput(f"topk_ids is {[*ids.shape]}, and must be [{rows}, top_k] or [{rows}], as x has those rows")
        return ids if ids.dim() == 2 else ids[:, None]
    ends = tensor_of("offsets", offsets, INTEGERS).cpu().long()
    ends = ends[1:] if ends.shape == (experts + 1,) and ends[0] == 0 else ends
    with_shape("offsets", ends, [experts], f"where each expert's rows end, or {[experts + 1]} with a leading 0")
    # Equal counts would pass for offsets that leave all but the first expert's rows unchecked.
    are_counts = ends[0] > 0 and ends[-1] < ends.sum() <= rows and (ends.sum() == rows or ends[0] == ends[-1])
    if ends[0] < 0 or (ends.diff() < 0).any() or ends[-1] > rows or are_counts:
        raise BadInput(f"offsets must rise from 0 to at most the {rows} rows of x; for counts, give their cumsum")
    return torch.searchsorted(ends.contiguous(), torch.arange(rows), right=True)[:, None]


def _counts(masked_m: object, x: Tensor, experts: int) -> Tensor:
    counts = with_shape("masked_m", tensor_of("masked_m", masked_m, INTEGERS), [experts], "one for each expert").cpu()
    with_shape("x", x, (experts, *x.shape[1:]), "rows for each expert")
    if counts.long().min() < 0 or counts.long().max() > x.shape[1]:
        raise BadInput(f"masked_m must be from 0 to the {x.shape[1]} rows that x has for each expert")
    return counts.long()


def _mix(topk_weights: object, topk_ids: Tensor | None, ids: Tensor) -> Tensor:
    if topk_weights is None:
        return torch.ones(ids.shape)
    if topk_ids is None:
        raise BadInput("topk_weights go with topk_ids; alpha is the factor of a whole expert")
    mix = with_shape("topk_weights", tensor_of("topk_weights", topk_weights, FLOATS), topk_ids.shape, "one for each id")
    return mix.cpu().float().reshape(ids.shape)
