"""Symmetric int4 with a scale per group of columns. A nibble holds code + 8."""

from typing import ClassVar

import torch
from torch import Tensor

from . import nibbles
from .base import EncodedRows, ScaledFormat


class Int4(ScaledFormat):
    """compressed-tensors' `pack-quantized`: int32 [N, K/8], and bf16 scales [N, K/g]."""

    name = "int4"
    data_dtype = torch.int32
    scale_dtype: ClassVar[torch.dtype] = torch.bfloat16
    values_per_element = 8
    top = 7
    code_rms = 4.64
    extremes: ClassVar[tuple[float, float]] = (-8, 7)

    def quantize_real(self, values: Tensor) -> EncodedRows:
        # compressed-tensors and GPTQ spread all 15 steps over a group's range, and clip its largest positive weight.
        return self.quantize_to(values, (self.extremes[1] - self.extremes[0]) / 2)

    def encode(self, values: Tensor) -> Tensor:
        return nibbles.pack(values.round().clamp_(*self.extremes).add_(8)).view(torch.int32)

    def values(self, data: Tensor) -> Tensor:
        return nibbles.unpack(data).view(torch.int8).sub_(8).float()


class Gptq(Int4):
    """GPTQ without reordering: int32 [K/8, N], and float32 scales [K/g, N]."""

    name = "gptq"
    scale_dtype = torch.float32
    transposed = True


class Int4Fp16(Int4):
    name = "int4_fp16"
    scale_dtype = activation_dtype = torch.float16
    styles = tuple(style for style in Int4.styles if style != "wide_scales")
