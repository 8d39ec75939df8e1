"""An input that may come quantized, and the arithmetic that follows from what a user gave."""

from dataclasses import replace

import torch
from torch import Tensor

from ..core.arithmetic import BLOCK_SCALED, Arithmetic
from ..core.errors import BadInput
from ..formats.base import Format
from ..ops.recipes import usual_arithmetic
from .arguments import FLOATS, described, factors_of
from .matrices import Given, Reading, read_together


def layer_dtype(x: Tensor, output: Tensor) -> torch.dtype:
    """The coarser of the two, since a test may have converted either."""
    dtypes = (tensor.dtype for tensor in (output, x) if tensor.dtype in FLOATS)
    return max(dtypes, key=lambda own: torch.finfo(own).eps, default=torch.float32)


def read_input(x: Tensor, x_scale: object, swizzled: bool, columns: int, is_single: bool = False) -> Reading:
    """`x` is [groups, rows, K], with its scales alike."""
    given = replace(Given.of("x", x, x_scale, None, swizzled), is_single=is_single)
    if x.shape[2] not in (widths := given.widths(columns, None)):
        raise BadInput(f"x has rows of {x.shape[2]}, and the weights need {' or '.join(map(str, widths))}")
    return read_together([given], [columns], [None])[0]


def read_rows(x: Tensor, x_scale: object, swizzled: bool, columns: int) -> Reading:
    """`x` is [rows, K]."""
    if isinstance(x_scale, Tensor):
        x_scale = x_scale.flatten(0, -2)[None] if x_scale.dim() > 2 else x_scale[None]
    return read_input(x[None], x_scale, swizzled, columns, is_single=True)


def static_scales(name: str, value: object, experts: int, parts: int = 1) -> Tensor | None:
    """Where gate and up each have one, libraries take the larger."""
    if value is None:
        return None
    scales = factors_of(name, value, experts, parts).amax(1)
    if not (scales.isfinite() & (scales > 0)).all():
        raise BadInput(f"{name} must be positive and finite, and is {described(scales)} from {float(scales.min()):g}")
    return scales


def arithmetic_of(
    declared: object,
    weights: Format,
    dtype: torch.dtype,
    has_static_scales: bool,
    quantized_x: Format | None,
    depth: int,
) -> Arithmetic:
    if declared is None:
        arithmetic = usual_arithmetic(weights, dtype, has_static_scales, depth)
        if quantized_x and not arithmetic.quantizes and weights.data_dtype not in FLOATS:
            arithmetic = _like(quantized_x)
    elif isinstance(declared, Arithmetic):
        arithmetic = declared
    else:
        raise BadInput(f"arithmetic must be an Arithmetic, such as Arithmetic(activations='fp8'), not {declared!r}")
    if has_static_scales:
        if not (arithmetic.activations == "nvfp4" or (arithmetic.quantizes and not arithmetic.group_size)):
            raise BadInput(
                f"there is no use for static scales with {arithmetic}; leave them out, or give an arithmetic that has "
                "them, such as Arithmetic(activations='fp8')"
            )
        arithmetic = replace(arithmetic, static_scales=True)
    elif arithmetic.static_scales and not quantized_x:
        raise BadInput(f"{arithmetic!r} needs its static scales, and none are given")
    return replace(arithmetic, quantized_input=True) if quantized_x and arithmetic.quantizes else arithmetic


def _like(quantized_x: Format) -> Arithmetic:
    """A kernel quantizes the input of down as its own input came."""
    if quantized_x.name in BLOCK_SCALED:
        return Arithmetic(activations=quantized_x.name)
    return Arithmetic(activations="fp8" if "fp8" in quantized_x.name else "int8", group=quantized_x.group or None)
