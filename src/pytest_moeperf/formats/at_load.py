"""Weights for kernels that quantize bf16 as they load it, and never show the result.

Every group reaches its extreme codes, and those decode to bf16 values. Quantizing the decoded weights again, even
after a cast to bf16, therefore finds the same codes and scales, and the reference knows what the kernel holds.
A slice of a row may lack those codes, so a kernel that loads slices finds other scales, which we work out as it does.
"""

import numpy as np
import torch
from torch import Tensor

from . import nibbles
from .base import EncodedRows, Format, ScaledFormat, draw_scales, random_bytes
from .int4 import Int4
from .int8 import Int8


class _AtLoad(ScaledFormat):
    def loaded_in_slices(self, encoded: EncodedRows, slices: int) -> list[tuple[Tensor, Tensor | None]]:
        if slices == 1 or (self.group and self.decode(encoded).shape[1] % (slices * self.group) == 0):
            return super().loaded_in_slices(encoded, slices)
        return [self._quantized_again(part) for part in self.decode(encoded).bfloat16().float().chunk(slices, 1)]

    def _quantized_again(self, values: Tensor) -> tuple[Tensor, Tensor | None]:
        """Values are rounded to a byte, and a 4-bit code is that byte's upper half, rounded away from zero."""
        low = values.amin(1, keepdim=True) if self.has_offsets else None
        shifted = values if low is None else values - low
        steps = 16 if self.top < 16 else 1
        scale = shifted.abs().amax(1, keepdim=True) / (self.top * steps)
        units = (shifted * torch.where(scale > 0, 1 / scale, 0)).round()
        raised = units.abs() + steps // 2
        # kt-kernel adds the half step with signed saturation, even to unsigned bytes, so 120 to 127 are rounded down.
        raised = torch.where(units < 128, raised.clamp(max=127), raised)
        decoded = (raised / steps).floor() * units.sign() * (steps * scale)
        return (decoded, None) if low is None else (decoded + low, low)


class _Absmax(_AtLoad):
    styles = (*Format.styles, "extreme_codes")

    def store_scales(self, scales: Tensor) -> Tensor:
        return (scales * self.top).bfloat16().float() / self.top

    def draw_codes(self, rows: int, columns: int, rng: np.random.Generator) -> Tensor:
        values = self.values(super().draw_codes(rows, columns, rng))
        peaks = torch.from_numpy(rng.choice(np.array(self.extremes, np.float32), rows))
        values[torch.arange(rows), torch.from_numpy(rng.integers(columns, size=rows))] = peaks
        return self.encode(values)

    def quantize(self, values: Tensor) -> EncodedRows:
        return super().quantize(values.bfloat16())

    def quantize_real(self, values: Tensor) -> EncodedRows:
        """The kernel is this format's own tool."""
        return self.quantize(values)


class Int8Absmax(_Absmax, Int8):
    name = "int8_absmax"
    extremes = (-127, 127)


class Int4Absmax(_Absmax, Int4):
    name = "int4_absmax"
    scale_dtype = torch.float32
    extremes = (-7, 7)


class Int4Minmax(_AtLoad):
    """weight = code * scale + offset, with codes 0 to 15 spanning each group's range."""

    name = "int4_minmax"
    data_dtype = torch.uint8
    scale_dtype = torch.float32
    values_per_element = 2
    has_offsets = True
    top = 15
    code_rms = 4.61
    styles = Format.styles

    def encode(self, values: Tensor) -> Tensor:
        return nibbles.pack(values.round().clamp_(0, self.top))

    def values(self, data: Tensor) -> Tensor:
        return nibbles.unpack(data).float()

    def draw(self, rows: int, columns: int, rms: float, style: str, rng: np.random.Generator) -> EncodedRows:
        shape = self.scale_shape(rows, columns)
        data = random_bytes(rows, columns // 2, rng)
        groups = data.view(*shape, -1)
        # One byte of each group holds both codes 0 and 15.
        groups.scatter_(2, torch.from_numpy(rng.integers(groups.shape[2], size=(*shape, 1))), 0xF0)
        step = draw_scales(shape, style, rng) * (rms / self.code_rms)
        low = -step * (6.5 + 2 * torch.from_numpy(rng.random(shape, np.float32)))
        low, high = low.bfloat16().float(), (low + self.top * step).bfloat16().float()
        return EncodedRows(data, (high - low) / self.top, low)

    def quantize(self, values: Tensor) -> EncodedRows:
        groups = self.grouped(values.bfloat16().float())[:, 0]
        low, high = groups.amin(2), groups.amax(2)
        step = (high - low) / self.top
        codes = ((groups - low[..., None]) / step[..., None]).nan_to_num_(0)
        return EncodedRows(self.encode(codes.view(values.shape)), step, low)


class Int4MinmaxGrouped(Int4Minmax):
    name = "int4_minmax_k"
