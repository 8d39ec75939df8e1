"""E2M1 weights: a sign bit and three bits of magnitude, two to a byte."""

from functools import cache

import torch
from torch import Tensor

from . import nibbles
from .base import EncodedRows, Format, ScaledFormat, look_up

MAGNITUDES = (0, 0.5, 1, 1.5, 2, 3, 4, 6)


@cache
def byte_values() -> Tensor:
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
        size = values.abs().nan_to_num_(0).clamp_(max=self.top)
        codes = torch.where(
            size < 2, (size * 2).round_(), torch.where(size < 4, size.round() + 2, (size / 2).round_() + 4)
        )
        return nibbles.pack(codes.add_(values.signbit() * 8))

    def values(self, data: Tensor) -> Tensor:
        return look_up(byte_values(), data).flatten(-2)


class Mxfp4(E2m1):
    """Scales are powers of two, held as bf16."""

    name = "mxfp4"
    scale_dtype = torch.bfloat16
    styles = (*Format.styles, "extreme_codes")

    def store_scales(self, scales: Tensor) -> Tensor:
        return scales.log2().ceil_().clamp_(-126, 127).exp2_().bfloat16()


class Nvfp4(E2m1):
    """An e4m3 scale per 16. A global scale for each matrix keeps those in range."""

    name = "nvfp4"
    scale_dtype = torch.float8_e4m3fn
    styles = (*Format.styles, "extreme_codes")
    largest = 448 * 6

    def store_scales(self, scales: Tensor) -> Tensor:
        return scales.clamp(max=448).to(torch.float8_e4m3fn)

    def quantize_tensor(self, values: Tensor) -> tuple[EncodedRows, float]:
        """Also gives the global scale: the decoded rows times that scale are near `values`."""
        global_scale = float(values.abs().max()) / self.largest or 1.0
        return self.quantize(values.float() / global_scale), global_scale
