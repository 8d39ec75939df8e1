"""What every weight format can do: draw, quantize and decode some rows of a matrix."""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import ClassVar, NamedTuple

import numpy as np
import torch
from torch import Tensor

# Rows are handled this many at a time, so that they stay in the cache and no whole layer is ever held in floats.
ROWS_AT_ONCE = 128
# `extreme_codes` holds one sign for this many columns, as `flat` activations do, so that partial sums peak.
RUN = 32


class EncodedRows(NamedTuple):
    """Some rows of one [N, K] matrix."""

    data: Tensor
    scales: Tensor | None = None
    offsets: Tensor | None = None


@dataclass(frozen=True)
class Format(ABC):
    group: int = 0
    """Columns that share a scale. 0 is the whole row."""

    name: ClassVar[str]
    data_dtype: ClassVar[torch.dtype]
    scale_dtype: ClassVar[torch.dtype | None] = None
    activation_dtype: ClassVar[torch.dtype] = torch.bfloat16
    values_per_element: ClassVar[int] = 1
    row_group: ClassVar[int] = 1
    """Rows that share a scale."""
    has_offsets: ClassVar[bool] = False
    transposed: ClassVar[bool] = False
    """Data and scales are stored with K as the outer dimension."""
    probe_step: ClassVar[int] = 128
    """Most made-up widths are multiples of 128. A format with longer blocks has them widened to multiples of this."""
    styles: ClassVar[tuple[str, ...]] = ("drawn", "zero_scales", "wide_scales")
    """The kinds of synthetic weights that the format can express."""

    @abstractmethod
    def draw(self, rows: int, columns: int, rms: float, style: str, rng: np.random.Generator) -> EncodedRows:
        """Random codes and scales, for weights of about this root mean square."""

    @abstractmethod
    def quantize(self, values: Tensor) -> EncodedRows: ...

    def quantize_real(self, values: Tensor) -> EncodedRows:
        """As the format's own tools quantize a model. `quantize` may not follow them, since cases keep their bytes."""
        return self.quantize(values)

    @abstractmethod
    def decode(self, encoded: EncodedRows) -> Tensor:
        """The weights that these rows stand for, in float32."""

    def loaded_in_slices(self, encoded: EncodedRows, slices: int) -> list[tuple[Tensor, Tensor | None]]:
        """For each slice of the columns, the decoded weights and the offsets of a kernel that has loaded only it."""
        decoded = self.decode(encoded).chunk(slices, 1)
        offsets = [None] * len(decoded) if encoded.offsets is None else encoded.offsets.chunk(slices, 1)
        return list(zip(decoded, offsets, strict=True))

    def layout(self, rows: int, columns: int) -> list[tuple[tuple[int, int], torch.dtype]]:
        """Shape and dtype of the tensors of `EncodedRows`, in order."""
        data = ((rows, columns // self.values_per_element), self.data_dtype)
        if self.scale_dtype is None:
            return [data]
        scales = (self.scale_shape(rows, columns), self.scale_dtype)
        return [data, scales, scales] if self.has_offsets else [data, scales]

    def scale_shape(self, rows: int, columns: int) -> tuple[int, int]:
        return rows // self.row_group, columns // self.group if self.group else 1

    def matrix_bytes(self, rows: int, columns: int) -> int:
        return sum(n * k * dtype.itemsize for (n, k), dtype in self.layout(rows, columns))

    def why_not_quantized(self) -> str | None:
        """Why no weights can be quantized to it here."""
        return None

    def cuts_a_block(self, rows: int, columns: int) -> bool:
        """Whether the last block of scales is short. A kernel must declare that it takes those."""
        return False

    def why_unsupported(self, rows: int, columns: int) -> str | None:
        """Why a matrix of this shape cannot be stored."""
        for width, step in ((columns, max(self.group, self.values_per_element)), (rows, self.row_group)):
            if width % step:
                return f"{self.name} weights need widths in multiples of {step}, not {width}"
        return None


class ScaledFormat(Format):
    """weight = value(code) * scale, where `top` is the magnitude that quantizing maps a group's largest weight to."""

    top: ClassVar[float]
    code_rms: ClassVar[float]
    """Root mean square of the values of uniformly random codes."""
    extremes: ClassVar[tuple[float, float]]
    styles: ClassVar[tuple[str, ...]] = (*Format.styles, "signed_scales", "extreme_codes")

    @abstractmethod
    def encode(self, values: Tensor) -> Tensor:
        """The nearest codes, packed."""

    @abstractmethod
    def values(self, data: Tensor) -> Tensor:
        """The unscaled float32 values of packed codes, as a new tensor."""

    def store_scales(self, scales: Tensor) -> Tensor:
        return scales.to(self.scale_dtype)

    def read_scales(self, stored: Tensor) -> Tensor:
        return stored.float()

    def draw_codes(self, rows: int, columns: int, rng: np.random.Generator) -> Tensor:
        width = columns // self.values_per_element * self.data_dtype.itemsize
        return random_bytes(rows, width, rng).view(self.data_dtype)

    def draw(self, rows: int, columns: int, rms: float, style: str, rng: np.random.Generator) -> EncodedRows:
        scales = draw_scales(self.scale_shape(rows, columns), style, rng) * rms
        if style == "extreme_codes":
            runs = torch.from_numpy(rng.choice(np.array(self.extremes, np.float32), (rows, -(-columns // RUN))))
            data = self.encode(runs.repeat_interleave(RUN, 1)[:, :columns])
            return EncodedRows(data, self.store_scales(scales / self.top))
        return EncodedRows(self.draw_codes(rows, columns, rng), self.store_scales(scales / self.code_rms))

    def quantize(self, values: Tensor) -> EncodedRows:
        return self.quantize_to(values, self.top)

    def quantize_to(self, values: Tensor, top: float) -> EncodedRows:
        groups = self.grouped(values.float())
        stored = self.store_scales(groups.abs().amax((1, 3)).clamp_(min=1e-8) / top)
        return EncodedRows(
            self.encode((groups / self.read_scales(stored)[:, None, :, None]).view(values.shape)), stored
        )

    def decode(self, encoded: EncodedRows) -> Tensor:
        assert encoded.scales is not None
        values = self.values(encoded.data)
        self.grouped(values).mul_(self.read_scales(encoded.scales)[:, None, :, None])
        if encoded.offsets is not None:
            self.grouped(values).add_(encoded.offsets[:, None, :, None])
        return values

    def grouped(self, values: Tensor) -> Tensor:
        """[row groups, rows in a group, column groups, columns in a group]"""
        rows, columns = values.shape
        width = self.group or columns
        return values.reshape(rows // self.row_group, self.row_group, columns // width, width)


def random_bytes(rows: int, width: int, rng: np.random.Generator) -> Tensor:
    words = rng.bit_generator.random_raw(-(-rows * width // 8))
    return torch.from_numpy(np.asarray(words).view(np.uint8)[: rows * width].reshape(rows, width))


def draw_scales(shape: tuple[int, int], style: str, rng: np.random.Generator) -> Tensor:
    """Factors near 1 that differ enough for a scale taken from the wrong place to show."""
    scales = 0.4 + 1.1 * rng.random(shape, np.float32)
    if style == "signed_scales":
        scales *= rng.choice([-1, 1], shape)
    if style == "zero_scales":
        scales *= rng.random(shape) > 0.125
    return torch.from_numpy(scales)


def look_up(table: Tensor, indices: Tensor) -> Tensor:
    """table[indices] for 8- and 16-bit indices, several times faster than torch's indexing."""
    return torch.from_numpy(table.numpy().take(indices.numpy(), axis=0))
