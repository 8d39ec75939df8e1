"""E2M1 weights: a sign bit and three bits of magnitude, two to a byte."""

from functools import cache

import torch
from torch import Tensor

from . import nibbles
from .base import Format, ScaledFormat, look_up

MAGNITUDES = (0, 0.5, 1, 1.5, 2, 3, 4, 6)


@cache
def _pairs() -> Tensor:
    """Both values of every byte."""
    values = torch.tensor([sign * magnitude for sign in (1.0, -1.0) for magnitude in MAGNITUDES])
    return values[nibbles.unpack(torch.arange(256, dtype=torch.uint8)[:, None]).long()]


class E2m1(ScaledFormat):
    data_dtype = torch.uint8
    values_per_element = 2
    top = 6
    code_rms = 2.93
    extremes = (-6, 6)

    def encode(self, values: Tensor) -> Tensor:
        # Steps are 0.5 up to 2, 1 up to 4 and 2 above. Rounding in each range sends ties to the even code.
        size = values.abs().clamp_(max=self.top)
        codes = torch.where(
            size < 2, (size * 2).round_(), torch.where(size < 4, size.round() + 2, (size / 2).round_() + 4)
        )
        return nibbles.pack(codes.add_(values.signbit() * 8))

    def values(self, data: Tensor) -> Tensor:
        return look_up(_pairs(), data).flatten(-2)


class Mxfp4(E2m1):
    """Scales are powers of two, held as bf16."""

    name = "mxfp4"
    scale_dtype = torch.bfloat16
    styles = (*Format.styles, "extreme_codes")

    def store_scales(self, scales: Tensor) -> Tensor:
        return scales.log2().ceil_().clamp_(-126, 127).exp2_().bfloat16()
