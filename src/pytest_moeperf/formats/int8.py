"""Symmetric int8 with a float32 scale per row."""

from typing import ClassVar

import torch
from torch import Tensor

from .base import ScaledFormat


class Int8(ScaledFormat):
    name = "int8"
    data_dtype = torch.int8
    scale_dtype: ClassVar[torch.dtype] = torch.float32
    top = 127
    code_rms = 73.9
    extremes: ClassVar[tuple[float, float]] = (-128, 127)

    def encode(self, values: Tensor) -> Tensor:
        return values.round().clamp_(*self.extremes).to(torch.int8)

    def values(self, data: Tensor) -> Tensor:
        return data.float()


class Int8Grouped(Int8):
    """A bf16 scale per group of columns."""

    name = "int8_k"
    scale_dtype: ClassVar[torch.dtype] = torch.bfloat16


class Int8GroupedFp16(Int8Grouped):
    name = "int8_k_fp16"
    scale_dtype = activation_dtype = torch.float16
    styles = tuple(style for style in Int8.styles if style != "wide_scales")
