"""One matrix as a checkpoint stores it. Every tensor has a row for each output, whatever the file's own order."""

import math
from abc import ABC, abstractmethod
from dataclasses import dataclass, replace
from typing import Self

import torch
from torch import Tensor

from ..formats import nibbles
from ..formats.base import EncodedRows, Format
from ..formats.fp4 import Mxfp4, Nvfp4
from ..formats.fp8 import Fp8Tensor
from ..formats.gguf import Gguf, decode_blocks
from ..formats.int4 import Int4

SYMMETRIC_ZERO = 8


@dataclass(frozen=True, eq=False)
class Stored(ABC):
    data: Tensor

    @abstractmethod
    def decode(self) -> Tensor:
        """The weights, as a new float32 tensor."""

    @abstractmethod
    def fits(self, wanted: Format) -> bool:
        """Whether the format can hold these very codes."""

    def codes(self, wanted: Format, columns: int) -> EncodedRows:
        """The first columns, in a format that fits."""
        (_, width), _ = wanted.layout(len(self.data), columns)[0]
        return EncodedRows(self.data[:, :width])

    def of_rows(self, rows: slice) -> Self:
        by_row = {
            name: value[rows] for name, value in vars(self).items() if isinstance(value, Tensor) and value.dim() > 1
        }
        return replace(self, **by_row)


@dataclass(frozen=True, eq=False)
class Floats(Stored):
    def decode(self) -> Tensor:
        return self.data.to(torch.float32, copy=True, memory_format=torch.contiguous_format)

    def fits(self, wanted: Format) -> bool:
        return wanted.data_dtype in (self.data.dtype, torch.float32)


@dataclass(frozen=True, eq=False)
class Blocks(Stored):
    """Any of GGUF's quantized types."""

    type_id: int

    def decode(self) -> Tensor:
        return decode_blocks(self.data, self.type_id)

    def fits(self, wanted: Format) -> bool:
        return isinstance(wanted, Gguf) and wanted.type_id == self.type_id


@dataclass(frozen=True, eq=False)
class Scaled(Stored):
    """Codes of a byte each, fp8 or int8, times a scale for each group of columns."""

    scales: Tensor
    group: int
    row_group: int = 1
    """Rows that share their scales, which are repeated for each here."""

    def values(self) -> Tensor:
        return self.data.float()

    def decode(self) -> Tensor:
        values = self.values()
        return values * self.scales.float().repeat_interleave(self.group, 1)[:, : values.shape[1]]

    def fits(self, wanted: Format) -> bool:
        if isinstance(wanted, Fp8Tensor):
            return wanted.data_dtype == self.data.dtype and bool((self.scales == self.scales[0, 0].abs()).all())
        exact_scales = wanted.scale_dtype == torch.float32 and self.row_group % wanted.row_group == 0
        return wanted.data_dtype == self.data.dtype and exact_scales and self._has_groups_of(wanted)

    def codes(self, wanted: Format, columns: int) -> EncodedRows:
        groups = torch.arange(0, columns, wanted.group or columns) // self.group
        return EncodedRows(super().codes(wanted, columns).data, self.scales[:: wanted.row_group, groups])

    def of_rows(self, rows: slice) -> Self:
        # Up may begin inside a block of the tensor that it shares with gate.
        return replace(super().of_rows(rows), row_group=math.gcd(self.row_group, rows.start or 0))

    def _has_groups_of(self, wanted: Format) -> bool:
        """A wider group's scale can be repeated."""
        return self.scales.shape[1] == 1 or (wanted.group > 0 and self.group % wanted.group == 0)


@dataclass(frozen=True, eq=False)
class E2m1(Scaled):
    """The scales are NVFP4's if they are e4m3, and else powers of two."""

    def values(self) -> Tensor:
        return Mxfp4().values(self.data.contiguous())

    def fits(self, wanted: Format) -> bool:
        names = ("nvfp4",) if self.scales.dtype == torch.float8_e4m3fn else ("mxfp4", "gguf_mxfp4")
        return wanted.name in names and self.group % (wanted.group or 32) == 0

    def codes(self, wanted: Format, columns: int) -> EncodedRows:
        if not isinstance(wanted, Gguf):
            return super().codes(wanted, columns)
        # GGUF puts the exponent before each block, and the second half of the block in the high nibbles.
        halves = nibbles.unpack(self.data[:, : columns // 2]).unflatten(1, (-1, 2, 16))
        exponents = self.scales[:, : columns // 32, None].to(torch.float8_e8m0fnu).view(torch.uint8)
        return EncodedRows(torch.cat([exponents, halves[:, :, 0] | halves[:, :, 1] << 4], 2).flatten(1))


@dataclass(frozen=True, eq=False)
class Nibbles(Scaled):
    """weight = (code - zero) * scale, with eight codes to an int32."""

    zeros: Tensor | None = None
    """Without these, every zero is 8."""
    groups: Tensor | None = None
    """Each column's group, where the columns of a group are not neighbours."""

    def decode(self) -> Tensor:
        codes = nibbles.unpack(self.data).float()
        groups = torch.arange(codes.shape[1]) // self.group if self.groups is None else self.groups
        zeros = SYMMETRIC_ZERO if self.zeros is None else self.zeros[:, groups]
        return (codes - zeros) * self.scales[:, groups].float()

    def fits(self, wanted: Format) -> bool:
        plain = self.zeros is None and self.groups is None and bool(wanted.group)
        return isinstance(wanted, Int4) and plain and self._has_groups_of(wanted)


@dataclass(frozen=True, eq=False)
class Rescaled(Stored):
    """Any stored matrix times a global scale, which only NVFP4 has a place for."""

    inner: Stored
    factors: Tensor
    """[rows, 1], since gate and up may share a tensor and still differ."""

    def decode(self) -> Tensor:
        return self.inner.decode() * self.factors

    def fits(self, wanted: Format) -> bool:
        return isinstance(wanted, Nvfp4) and self.inner.fits(wanted)

    def codes(self, wanted: Format, columns: int) -> EncodedRows:
        return self.inner.codes(wanted, columns)

    def of_rows(self, rows: slice) -> Self:
        return replace(super().of_rows(rows), inner=self.inner.of_rows(rows))


def rescaled(inner: Stored, factors: Tensor) -> Stored:
    """The factors are one for the whole matrix, or one for each half of its rows."""
    by_row = factors.float().reshape(-1, 1).repeat_interleave(len(inner.data) // factors.numel(), 0)
    return inner if (factors == 1).all() else Rescaled(inner.data, inner, by_row)


def int4(data: Tensor, scales: Tensor, zeros: Tensor | None, groups: Tensor | None, group: int) -> Nibbles:
    """Many files store zeros and groups that say nothing, and must then still count as plain."""
    if zeros is not None and (zeros == SYMMETRIC_ZERO).all():
        zeros = None
    if groups is not None and torch.equal(groups, torch.arange(len(groups)) // group):
        groups = None
    return Nibbles(data.contiguous(), scales, group, 1, zeros, groups)
