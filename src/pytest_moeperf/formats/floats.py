"""Unquantized weights."""

from functools import cache

import numpy as np
import torch
from torch import Tensor

from .base import EncodedRows, Format, draw_scales, look_up, random_bytes


def normal(rows: int, columns: int, rng: np.random.Generator) -> Tensor:
    """N(0, 1) through a table of 65,536 quantiles: faster than sampling, and independent of the CPU's vector width."""
    return look_up(_quantiles(), random_bytes(rows, 2 * columns, rng).view(torch.uint16))


@cache
def _quantiles() -> Tensor:
    quantiles: Tensor = torch.special.ndtri((torch.arange(1 << 16, dtype=torch.float64) + 0.5) / (1 << 16))
    return quantiles.float()


class _Float(Format):
    def draw(self, rows: int, columns: int, rms: float, style: str, rng: np.random.Generator) -> EncodedRows:
        return self.quantize(normal(rows, columns, rng).mul_(draw_scales((rows, 1), style, rng) * rms))

    def quantize(self, values: Tensor) -> EncodedRows:
        return EncodedRows(values.to(self.data_dtype))

    def decode(self, encoded: EncodedRows) -> Tensor:
        return encoded.data.to(torch.float32, copy=True)


class Bf16(_Float):
    name = "bf16"
    data_dtype = torch.bfloat16


class Fp16(_Float):
    name = "fp16"
    data_dtype = activation_dtype = torch.float16
    styles = ("drawn", "zero_scales")


class Fp32(_Float):
    name = "fp32"
    data_dtype = activation_dtype = torch.float32
