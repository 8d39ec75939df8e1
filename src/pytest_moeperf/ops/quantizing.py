"""Activations as a kernel quantizes them, and then reads them."""

import math

import torch
from torch import Tensor

from ..core.arithmetic import POWER_OF_TWO, POWERS_OF_TWO, Arithmetic
from ..formats.fp4 import Nvfp4

LARGEST_CODES = {"int8": 127, "fp8": 448, "mxfp8": 448, "nvfp4": 6, "mxfp4": 6}
SCALE_DTYPES = {"bf16": torch.bfloat16, "fp16": torch.float16}
# Of float32's 23 bits of mantissa, tensor cores read the first 10.
TF32_MASK = -1 << 13


def quantized(
    values: Tensor, arithmetic: Arithmetic, static_scales: Tensor | None = None, peaks: Tensor | None = None
) -> Tensor:
    """`values` is float32 [rows, channels]. The other tensors have a number for each row, as a column.

    `peaks` has the largest magnitude in each row's call, for a scale per tensor. Without it, the rows are one call.
    """
    kind, width = arithmetic.activations or "", values.shape[1]
    if not values.numel():
        return values
    group = min(arithmetic.group_size or width, width)
    groups = torch.nn.functional.pad(values, (0, -width % group)).unflatten(1, (-1, group))
    largest = groups.abs().amax(2, keepdim=True)
    if not arithmetic.per_tensor:
        peaks = largest.amax(1)
    elif peaks is None:
        peaks = row_peaks(values).max().expand(len(values), 1)

    if kind == "nvfp4":
        global_scales = (peaks / Nvfp4.largest if static_scales is None else static_scales)[..., None]
        scales = _nearest(_divided(largest / LARGEST_CODES[kind], global_scales), "fp8") * global_scales
    elif static_scales is not None:
        scales = static_scales[..., None]
    else:
        scales = _dynamic_scales(peaks[..., None] if arithmetic.per_tensor else largest, kind, arithmetic.scale_type)
    codes = _nearest(_divided(groups, scales), kind)
    scales = scales.to(SCALE_DTYPES.get(arithmetic.activation_scales or "", torch.float32))
    return torch.flatten(codes * scales, 1)[:, :width]


def saturated(values: Tensor, arithmetic: Arithmetic, static_scales: Tensor) -> Tensor:
    """A static scale cuts large values off. That is part of what the layer computes, and no noise to hide a bug in."""
    kind = arithmetic.activations or ""
    limits = static_scales.to(values.dtype) * (Nvfp4.largest if kind == "nvfp4" else LARGEST_CODES[kind])
    return values.clamp(-limits, limits)


def row_peaks(values: Tensor) -> Tensor:
    """Each row's largest magnitude. A NaN is passed over, or it would spoil the other tokens that share its scale."""
    return values.abs().nan_to_num(0).amax(1).float()


def call_peaks(peaks: Tensor, calls: list[int]) -> Tensor:
    """For each row, the largest of the peaks in its call, as a column. `calls` has the number of rows in each."""
    return torch.cat([own.max().expand(len(own)) if len(own) else own for own in peaks.split(calls)])[:, None]


def as_tf32(values: Tensor) -> Tensor:
    """Triton cuts the bits off. cuBLAS rounds them, which errs half as much."""
    return (values.view(torch.int32) & TF32_MASK).view(torch.float32)


def _dynamic_scales(largest: Tensor, kind: str, scale_type: str | None) -> Tensor:
    top = LARGEST_CODES[kind]
    if scale_type not in POWERS_OF_TWO:
        return largest / top
    # Unlike a logarithm, this is exact. The fractions are from a half up to 1.
    fractions, exponents = largest.frexp()
    top_fraction, top_exponent = math.frexp(top)
    # The scale puts the largest value among the codes of the top exponent, where it may clip, or else one lower.
    if scale_type == POWER_OF_TWO:
        exponents = exponents + (fractions > top_fraction)
    return (exponents - top_exponent).clamp(min=-127).float().exp2()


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
