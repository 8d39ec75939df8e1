"""A layer's weights as the keywords of a function, in the layouts that vLLM and SGLang hold."""

from collections.abc import Iterator
from dataclasses import replace

import torch
from torch import Tensor

from ..core.arithmetic import Arithmetic
from ..formats.base import Format
from ..formats.fp4 import Mxfp4, Nvfp4
from ..formats.fp8 import Fp8Block, Fp8Tensor
from ..formats.int4 import Int4
from ..formats.matrices import Matrices
from ..ops.weights import LayerWeights
from .stacking import gate_and_up


def layer_values(weights: LayerWeights, arithmetic: Arithmetic, order: str, device: str) -> dict[str, object]:
    """By the names of `signature.OTHER_NAMES`. What the layer does not have is None."""
    w2, layer, interleaved = weights.down, weights.layer, order == "interleaved"
    is_swapped = order == "up_gate" and layer.gated
    w13 = gate_and_up(replace(weights, gate=weights.up, up=weights.gate) if is_swapped else weights, interleaved)
    is_mapped = not torch.equal(weights.expert_map, torch.arange(weights.experts))
    values = {
        **_matrix_values("w13", w13),
        **_matrix_values("w2", w2),
        **_format_values(w2.format, arithmetic),
        "a1_scale": _static_scales(w13, arithmetic),
        "a2_scale": _static_scales(w2, arithmetic),
        "activation": layer.activation,
        "limit": layer.limit or None,
        "up_limit": layer.up_limit or None,
        "alpha": layer.alpha if layer.activation == "swiglu_oai" else None,
        "is_gated": layer.gated,
        "w13_order": order,
        "gate_up_interleaved": interleaved,
        "apply_router_weight_on_input": layer.weights_on_input,
        # A server on one rank gives no map.
        "expert_map": weights.expert_map.int() if is_mapped else None,
        "global_num_experts": len(weights.expert_map),
        "top_k": weights.top_k,
        "inplace": False,
    }
    return {name: value.to(device) if isinstance(value, Tensor) else value for name, value in values.items()}


def needed_for(weight_format: Format) -> Iterator[str]:
    """The values without which its codes mean nothing."""
    if weight_format.scale_dtype is not None:
        yield from ("w13_scale", "w2_scale")
    if isinstance(weight_format, Nvfp4):
        yield from ("w13_global_scale", "w2_global_scale")


def _matrix_values(name: str, matrices: Matrices) -> dict[str, object]:
    weight_format, codes, scales = matrices.format, matrices.data, matrices.scales
    if isinstance(weight_format, Int4) and not weight_format.transposed:
        codes = codes.view(torch.uint8)
    if scales is not None and isinstance(weight_format, Mxfp4):
        # E8M0 is the exponent of a bf16.
        scales = (scales.view(torch.int16) >> 7).to(torch.uint8)
    if scales is not None and isinstance(weight_format, Fp8Tensor):
        scales = scales.flatten()
    return {
        name: codes,
        f"{name}_scale": scales,
        f"{name}_global_scale": matrices.global_scales,
        f"{name}_bias": matrices.bias,
    }


def _static_scales(matrices: Matrices, arithmetic: Arithmetic) -> Tensor | None:
    if matrices.input_scales is None or not arithmetic.static_scales:
        return None
    return matrices.input_scales.max() if arithmetic.per_tensor else matrices.input_scales


def _format_values(weight_format: Format, arithmetic: Arithmetic) -> dict[str, object]:
    is_int8, group = weight_format.data_dtype == torch.int8, weight_format.group
    block_rows = weight_format.row_group if isinstance(weight_format, Fp8Block) else 0
    has_row_scales = weight_format.scale_dtype is not None and not group and weight_format.row_group == 1
    return {
        "format": weight_format.name,
        "block_shape": [block_rows, group] if group and weight_format.scale_dtype is not None else None,
        "use_fp8_w8a8": weight_format.data_dtype == torch.float8_e4m3fn,
        "use_int8_w8a8": is_int8 and arithmetic.quantizes,
        "use_int8_w8a16": is_int8 and not arithmetic.quantizes,
        "use_int4_w4a16": isinstance(weight_format, Int4),
        "per_channel_quant": has_row_scales,
    }
