"""Activations as a kernel quantizes them, and then reads them."""

import torch
from torch import Tensor

from ..core.arithmetic import POWER_OF_TWO, Arithmetic
from ..formats.fp4 import Nvfp4

LARGEST_CODES = {"int8": 127, "fp8": 448, "mxfp8": 448, "nvfp4": 6, "mxfp4": 6}
SCALE_DTYPES = {"bf16": torch.bfloat16, "fp16": torch.float16}


def quantized(values: Tensor, arithmetic: Arithmetic, static_scales: Tensor | None = None) -> Tensor:
    """`values` is float32 [rows, channels], and `static_scales` has one for each row, as a column."""
    kind, width = arithmetic.activations or "", values.shape[1]
    group = min(arithmetic.group_size or width, width)
    groups = torch.nn.functional.pad(values, (0, -width % group)).unflatten(1, (-1, group))
    scales = groups.abs().amax(2, keepdim=True) / LARGEST_CODES[kind]
    if kind == "nvfp4":
        row_scales = values.abs().amax(1, keepdim=True) / Nvfp4.largest if static_scales is None else static_scales
        scales = _nearest(_divided(scales, row_scales[..., None]), "fp8") * row_scales[..., None]
    elif static_scales is not None:
        scales = static_scales[..., None]
    elif kind.startswith("mx") or arithmetic.activation_scales == POWER_OF_TWO:
        scales = scales.log2().ceil().exp2()
    codes = _nearest(_divided(groups, scales), kind)
    scales = scales.to(SCALE_DTYPES.get(arithmetic.activation_scales or "", torch.float32))
    return torch.flatten(codes * scales, 1)[:, :width]


def _divided(values: Tensor, scales: Tensor) -> Tensor:
    return values * torch.where(scales > 0, 1 / scales, 0)


def _nearest(units: Tensor, kind: str) -> Tensor:
    units = units.clamp(-LARGEST_CODES[kind], LARGEST_CODES[kind])
    if kind == "int8":
        return units.round()
    if kind.endswith("fp8"):
        return units.to(torch.float8_e4m3fn).float()
    steps = torch.where(units.abs() < 2, 0.5, torch.where(units.abs() < 4, 1, 2))
    return (units / steps).round() * steps
