"""The check of a whole layer's output."""

import math
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from ..core.arithmetic import Arithmetic
from ..core.errors import BadInput, one_of, size_up_to
from ..formats import mix_of
from ..formats.base import Format
from ..formats.matrices import Matrices
from ..models.model import ACTIVATION_SETTINGS, ACTIVATION_SYNONYMS, MAX_LIMIT, Model
from ..ops import Case
from ..ops.diagnosis.calls import places_of
from ..ops.forward import ACTIVATIONS, w13_order_of
from ..ops.layer import LayerBatch
from ..ops.weights import LayerWeights
from .arguments import FLOATS, described, expert_ids, output_of, require_shape, tensor_of, with_shape
from .inputs import arithmetic_of, layer_dtype, read_rows
from .judging import Wording, assertion, common_advice, kernel_error
from .layer_weights import expert_places, read_weights, split
from .matrices import Given
from .scale_layouts import PACKINGS

GPT_OSS_LIMIT = 7.0


@assertion
def assert_moe_close(
    output: Tensor,
    x: Tensor,
    w13: Tensor,
    w2: Tensor,
    topk_weights: Tensor,
    topk_ids: Tensor,
    *,
    format: str | None = None,
    w13_scale: Tensor | float | None = None,
    w2_scale: Tensor | float | None = None,
    arithmetic: Arithmetic | None = None,
    w13_zp: Tensor | None = None,
    w2_zp: Tensor | None = None,
    w13_global_scale: Tensor | float | None = None,
    w2_global_scale: Tensor | float | None = None,
    swizzled: bool = False,
    a1_scale: Tensor | float | None = None,
    a2_scale: Tensor | float | None = None,
    x_scale: Tensor | float | None = None,
    x_swizzled: bool = False,
    w13_bias: Tensor | None = None,
    w2_bias: Tensor | None = None,
    activation: str = "silu",
    limit: float | None = None,
    up_limit: float | None = None,
    alpha: float | None = None,
    w13_order: str | None = None,
    expert_map: Tensor | None = None,
    apply_router_weight_on_input: bool = False,
) -> float:
    """Assert that `output` is an MoE layer's, but for the rounding that its arithmetic explains.

        output = fused_experts(x, w13, w2, topk_weights, topk_ids)
        assert_moe_close(output, x, w13, w2, topk_weights, topk_ids)

    The tensors may be on any device. With E experts, T tokens, a hidden size H and an intermediate size I:

    Args:
        output: [T, H], as the kernel gave it.
        x: [T, H], the layer's input. It may be the quantized one, with `x_scale`.
        w13, w2: [E, 2I, H] and [E, H, I], or both transposed. Codes of four bits are packed along H and I, with the
            lowest first. Integer codes are signed in int8, and offset by 8 or 128 in other dtypes. Give them as they
            are before a kernel's own repacking.
        topk_weights, topk_ids: [T, top_k]. An id of -1 or E is skipped.
        format: the weights' format, such as "int4". It is inferred from the dtypes and shapes.
        w13_scale, w2_scale: what the codes are multiplied by, for each expert, row, group or block.
        arithmetic: how the kernel rounds. The default is the format's usual one.
        w13_zp, w2_zp: the zero points of integer codes, in the shape of the scales or packed along the rows.
        w13_global_scale, w2_global_scale: [E], or [E, 2] for gate and up. They multiply the weights, as
            ModelOpt's `weight_scale_2` does. In vLLM's terms that is `g1_alphas * a1_gscale`.
        swizzled: the weights' scales are in tiles of 128 x 4, as Blackwell's matmul takes them.
        a1_scale, a2_scale: the static scales of the inputs of `w13` and `w2`, as one number or [E]. They multiply the
            codes. For NVFP4 they are the activations' global scales, such as `input_scale` or `1 / a1_gscale`.
        x_scale, x_swizzled: the scales of a quantized `x`, and whether they are swizzled.
        w13_bias, w2_bias: [E, 2I] and [E, H].
        activation, limit, up_limit, alpha: the activation's name, here or in vLLM, and its settings. Without a gate,
            `w13` is [E, I, H].
        w13_order: "gate_up", "up_gate" or "interleaved". The default is the first, but the last for "swiglu_oai".
        expert_map: for each id, the expert's place in the weights, or -1 if another rank has it.
        apply_router_weight_on_input: the routing weights multiply an expert's input, and not its output.

    Returns:
        The kernel error: the relative L2 error against a float64 reference on the same quantized weights.

    Raises:
        AssertionError: the output is wrong. The message says by how much and where, and why if that is found.
        ValueError: the arguments do not fit together, or nothing can be judged from them.
    """
    x = tensor_of("x", x, PACKINGS)
    output = output_of(output, x)
    name = _activation_name(activation)
    gate_up = Given.of("w13", w13, w13_scale, w13_zp, swizzled)
    gate_up = replace(gate_up, parts=2 if ACTIVATIONS[name].gated else 1)
    hidden = _hidden_size(x, output)
    readings = read_weights(gate_up, Given.of("w2", w2, w2_scale, w2_zp, swizzled), hidden, format)
    order = w13_order_of(w13_order, name)
    has_biases = w13_bias is not None or w2_bias is not None
    *gates, up = split(readings[0], order, w13_global_scale, w13_bias, has_biases, ("a1_scale", a1_scale))
    gate = gates[0] if gates else readings[0].matrices(slice(0))
    (down,) = split(readings[1], order, w2_global_scale, w2_bias, has_biases, ("a2_scale", a2_scale))

    places = expert_places(expert_map, len(up.data))
    ids, routing_weights = _routing(topk_ids, topk_weights, x, len(places), expert_map is not None)
    require_shape(output, [(*x.shape[:-1], hidden), (len(ids), hidden)])
    if not len(ids):
        return 0.0
    values, quantized_x = _input_values(x, x_scale, x_swizzled, hidden, up.input_scales)
    dtype = layer_dtype(x, output)
    batch = LayerBatch(values, ids, routing_weights, torch.empty(values.shape, dtype=dtype))

    model = Model(
        experts=len(up.data),
        top_k=min(ids.shape[1], len(up.data)),
        hidden=hidden,
        intermediate=up.rows,
        activation=name,
        biases=has_biases,
        weights_on_input=bool(apply_router_weight_on_input),
        **_activation_settings(name, limit=limit, up_limit=up_limit, alpha=alpha),
    )
    case = Case(model=model, format=mix_of([up.format.name, up.format.name, down.format.name]))
    weights = LayerWeights(gate, up, down, ids.shape[1], places, case.description)
    # The scale of an input that comes quantized says nothing of how the kernel quantizes.
    is_static = a2_scale is not None or (a1_scale is not None and not quantized_x)
    declared = arithmetic_of(arithmetic, up.format, dtype, is_static, quantized_x, max(up.columns, down.columns))
    has_work = bool(((places_of(ids, places) >= 0) * routing_weights * values.any(1, keepdim=True)).any())
    advice = [*_advice(up, declared, dtype)]
    got = output.reshape(values.shape).cpu()
    return kernel_error(case, weights, batch, got, declared, Wording("token", readings[0], advice), has_work)


def _advice(up: Matrices, arithmetic: Arithmetic, dtype: torch.dtype) -> Iterator[str]:
    if up.format.name == "nvfp4" and up.global_scales is None:
        yield "Without w13_global_scale and w2_global_scale, the weights' global scales are 1."
    if up.format.name == "nvfp4" and not arithmetic.quantizes:
        yield "It is judged as W4A16. If the kernel quantizes its activations, give a1_scale and a2_scale."
    yield from common_advice(up.format, arithmetic, dtype)


def _activation_name(activation: object) -> str:
    """vLLM's activations are an enum."""
    name = str(getattr(activation, "value", activation))
    return one_of("activation", ACTIVATION_SYNONYMS.get(name, name), ACTIVATIONS)


def _activation_settings(name: str, **settings: float | None) -> dict[str, Any]:
    given = {setting: _one_number(setting, value) for setting, value in settings.items() if value is not None}
    for setting in given.keys() - ACTIVATION_SETTINGS[name]:
        others = [other for other, own in ACTIVATION_SETTINGS.items() if setting in own]
        raise BadInput(f"the activation {name} has no {setting}; those with one are {', '.join(others)}")
    if name == "swiglu_oai":
        return {"limit": GPT_OSS_LIMIT, **given}
    if ACTIVATION_SETTINGS[name] and not given:
        raise BadInput(f"the activation {name} needs its limit")
    return given


def _one_number(name: str, value: object) -> float:
    """FlashInfer holds an activation's settings for each expert."""
    numbers = value.cpu().unique().tolist() if isinstance(value, Tensor) else [value]
    if len(numbers) != 1:
        raise BadInput(f"{name} must be the same for all the experts")
    return size_up_to(name, numbers[0], MAX_LIMIT)


def _hidden_size(x: Tensor, output: Tensor) -> int:
    """Only the output tells whether a quantized input has two codes in a byte."""
    if x.dim() < 2:
        raise BadInput(f"x is {[*x.shape]}, and must be [tokens, hidden]")
    is_packed = 2 in PACKINGS[x.dtype] and output.shape[-1:] != x.shape[-1:]
    return 2 * x.shape[-1] if is_packed else x.shape[-1]


def _routing(topk_ids: object, topk_weights: object, x: Tensor, experts: int, is_mapped: bool) -> tuple[Tensor, Tensor]:
    if isinstance(topk_ids, Tensor) and topk_ids.is_floating_point():
        raise BadInput(f"topk_ids is {described(topk_ids)}; the order of the arguments is topk_weights, then topk_ids")
    ids = expert_ids("topk_ids", topk_ids, experts, " in expert_map" if is_mapped else "; is expert_map missing?")
    tokens, top_k = math.prod(x.shape[:-1]), ids.shape[-1] if ids.dim() > 1 else 1
    if ids.numel() != tokens * top_k or not top_k:
        raise BadInput(f"topk_ids is {[*ids.shape]}, and for x in {[*x.shape]} must be [{tokens}, top_k]")
    routing_weights = tensor_of("topk_weights", topk_weights, (*FLOATS, torch.float64))
    with_shape("topk_weights", routing_weights, ids.shape, "one for each id")
    return ids.reshape(tokens, top_k), routing_weights.cpu().float().reshape(tokens, top_k)


def _input_values(
    x: Tensor, x_scale: object, swizzled: bool, hidden: int, static: Tensor | None
) -> tuple[Tensor, Format | None]:
    """With how it was quantized, if it was."""
    if x.dtype in FLOATS and x_scale is None and not swizzled:
        return x.reshape(-1, hidden).cpu(), None
    if static is not None and len(static.unique()) > 1:
        raise BadInput("a quantized x has one a1_scale for all the experts, and these differ")
    factor = None if static is None else float(static[0])
    reading = read_rows(x.flatten(0, -2), factor if x_scale is None else x_scale, swizzled, hidden)
    values = reading.matrices().decode(0)
    return values * factor if factor and reading.format.name == "nvfp4" else values, reading.format
