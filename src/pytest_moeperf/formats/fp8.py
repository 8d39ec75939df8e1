"""e4m3fn weights, with a scale per block, per row, per matrix, or a power of two per 32 columns (MXFP8)."""

from functools import cache
from typing import ClassVar

import numpy as np
import torch
from torch import Tensor

from .base import EncodedRows, Format, ScaledFormat, draw_scales, look_up, random_bytes

_SIGN, _NAN = 0x80, 0x7F


@cache
def _e4m3_values() -> Tensor:
    return torch.arange(256, dtype=torch.uint8).view(torch.float8_e4m3fn).float()


class Fp8Channel(ScaledFormat):
    name = "fp8_channel"
    data_dtype = torch.float8_e4m3fn
    scale_dtype: ClassVar[torch.dtype] = torch.float32
    top = 448
    code_rms = 108
    extremes = (-448, 448)
    styles: ClassVar[tuple[str, ...]] = (*ScaledFormat.styles, "code_bands", "subnormal_codes")

    def encode(self, values: Tensor) -> Tensor:
        # Some torch releases cast an overflow to NaN.
        return values.clamp(*self.extremes).to(torch.float8_e4m3fn)

    def values(self, data: Tensor) -> Tensor:
        return look_up(_e4m3_values(), data.view(torch.uint8))

    def draw_codes(self, rows: int, columns: int, rng: np.random.Generator) -> Tensor:
        return _without_nan(random_bytes(rows, columns, rng))

    def draw(self, rows: int, columns: int, rms: float, style: str, rng: np.random.Generator) -> EncodedRows:
        if style not in ("code_bands", "subnormal_codes"):
            return super().draw(rows, columns, rms, style, rng)
        # Among all codes the small ones carry no weight, so a group keeps to one exponent and its scale makes up.
        shape = self.scale_shape(rows, columns)
        exponents = torch.from_numpy(rng.integers(*((1, 16) if style == "code_bands" else (0, 1)), shape, np.uint8))
        codes = random_bytes(rows, columns, rng) & (_SIGN | 7)
        self.grouped(codes).bitwise_or_(exponents[:, None, :, None] << 3)
        middle = look_up(_e4m3_values(), exponents << 3 | 4)
        return EncodedRows(_without_nan(codes), self.store_scales(draw_scales(shape, style, rng) * rms / middle))


class Fp8Tensor(Fp8Channel):
    """One scale for each matrix. In a layer gate has that of up, since kernels multiply by both at once."""

    name = "fp8_tensor"
    # No matrix has more rows.
    row_group = 1 << 30
    styles = ("drawn", "extreme_codes", "subnormal_codes")
    largest = 448

    def scale_shape(self, rows: int, columns: int) -> tuple[int, int]:
        return min(rows, 1), 1

    def why_unsupported(self, rows: int, columns: int) -> str | None:
        return None

    def grouped(self, values: Tensor) -> Tensor:
        return values[None, :, None]

    def draw(self, rows: int, columns: int, rms: float, style: str, rng: np.random.Generator) -> EncodedRows:
        """The scale follows from `rms` alone, so that all the rows of a matrix agree on it."""
        typical_code = {"extreme_codes": self.top, "subnormal_codes": 2**-7}.get(style, self.code_rms)
        return EncodedRows(super().draw(rows, columns, rms, style, rng).data, torch.full((1, 1), rms / typical_code))

    def quantize_with(self, values: Tensor, scale: float) -> EncodedRows:
        """Some rows of a matrix whose scale is settled."""
        return EncodedRows(self.encode(values / scale), torch.full((1, 1), scale))


class Fp8Block(Fp8Channel):
    """A tensor-parallel slice may end within a block, whose codes are then those of a whole one, cut short."""

    name = "fp8_block"
    row_group = 128

    def scale_shape(self, rows: int, columns: int) -> tuple[int, int]:
        return -(-rows // self.row_group), -(-columns // (self.group or columns))

    def cuts_a_block(self, rows: int, columns: int) -> bool:
        return self._whole_blocks(rows, columns) != (rows, columns)

    def why_unsupported(self, rows: int, columns: int) -> str | None:
        return None

    def draw(self, rows: int, columns: int, rms: float, style: str, rng: np.random.Generator) -> EncodedRows:
        whole = super().draw(*self._whole_blocks(rows, columns), rms, style, rng)
        return whole._replace(data=whole.data[:rows, :columns])

    def quantize(self, values: Tensor) -> EncodedRows:
        whole = super().quantize(self._padded(values))
        return whole._replace(data=whole.data[: len(values), : values.shape[1]])

    def decode(self, encoded: EncodedRows) -> Tensor:
        (rows, columns), padded = encoded.data.shape, self._padded(encoded.data.view(torch.uint8))
        return super().decode(encoded._replace(data=padded))[:rows, :columns].contiguous()

    def _whole_blocks(self, rows: int, columns: int) -> tuple[int, int]:
        down, across = self.scale_shape(rows, columns)
        return down * self.row_group, across * (self.group or columns)

    def _padded(self, values: Tensor) -> Tensor:
        (rows, columns), (more_rows, more_columns) = values.shape, self._whole_blocks(*values.shape)
        gaps = (0, more_columns - columns, 0, more_rows - rows)
        return torch.nn.functional.pad(values, gaps) if any(gaps) else values


class Mxfp8(Fp8Channel):
    """Scales are E8M0 bytes: 2 ** (s - 127)."""

    name = "mxfp8"
    scale_dtype = torch.uint8
    styles = (*Format.styles, "extreme_codes", "code_bands", "subnormal_codes")

    def store_scales(self, scales: Tensor) -> Tensor:
        return scales.log2().ceil_().clamp_(-127, 127).add_(127).to(torch.uint8)

    def read_scales(self, stored: Tensor) -> Tensor:
        return torch.exp2(stored.float() - 127)


def _without_nan(codes: Tensor) -> Tensor:
    is_nan = (codes & _NAN).add_(1) >> 7
    return codes.sub_(is_nan).view(torch.float8_e4m3fn)
