"""Which format some codes and scales are in, as far as their dtypes and shapes tell."""

import math
from collections.abc import Iterator
from dataclasses import dataclass

import torch
from torch import Tensor

from .arguments import FLOATS

E4M3, E8M0, E2M1 = torch.float8_e4m3fn, torch.float8_e8m0fnu, torch.float4_e2m1fn_x2
# For each dtype of weights, the numbers of them that an element may hold.
PACKINGS = {**dict.fromkeys((*FLOATS, E4M3), (1,)), torch.int8: (1, 2), torch.uint8: (1, 2), torch.int32: (8, 4)}
PACKINGS |= {E2M1: (2,), torch.int64: (16,)}
BLOCKS = ((128, 128), (64, 64), (64, 128), (128, 64), (32, 32))
GROUPS = (128, 64, 32, 16, 256, 512)
# Blackwell's matmul takes scales in tiles of this many rows and groups.
TILE_ROWS, TILE_GROUPS = 128, 4


@dataclass(frozen=True)
class ScaleLayout:
    """One way in which the scales of an [N, K] matrix may be held."""

    format: str
    shape: tuple[int, ...]
    """Without the experts."""
    meaning: str
    rows: int = 1
    """Rows that share a scale."""
    group: int = 0
    """Columns that share a scale, or 0 for all."""
    parts: int = 1
    """The blocks start anew in each of this many parts of the rows."""

    def fits(self, scales: Tensor, swizzled: bool) -> bool:
        if swizzled:
            return self.has_groups and scales[0].numel() == math.prod(self.padded_shape)
        # Dimensions of 1 at the end say nothing.
        shape, size = (*scales.shape[1:], 1, 1)[:2], math.prod(self.shape)
        is_flat = self.has_groups and shape == (size, 1)
        return scales[0].numel() == size and (is_flat or shape == (*self.shape, 1, 1)[:2])

    @property
    def has_groups(self) -> bool:
        return self.group > 0 and self.rows == 1

    @property
    def padded_shape(self) -> tuple[int, int]:
        return -(-self.shape[0] // TILE_ROWS) * TILE_ROWS, -(-self.shape[1] // TILE_GROUPS) * TILE_GROUPS

    def by_row(self, scales: Tensor, rows: int) -> Tensor:
        """[rows, groups], from the scales of one expert."""
        by_part = scales.reshape(self.parts, -1, (*self.shape, 1, 1)[1])
        return by_part.repeat_interleave(self.rows, 1)[:, : rows // self.parts].flatten(0, 1)

    def unswizzled(self, scales: Tensor) -> Tensor:
        rows, groups = self.padded_shape
        tiles = scales.reshape(rows // TILE_ROWS, groups // TILE_GROUPS, 32, TILE_ROWS // 32, TILE_GROUPS)
        return tiles.permute(0, 3, 2, 1, 4).reshape(rows, groups)[: self.shape[0], : self.shape[1]]


def scale_layouts(
    dtype: torch.dtype, bits: int, scale_dtype: torch.dtype, rows: int, columns: int, parts: int
) -> Iterator[ScaleLayout]:
    """Those that such codes may have. Where several fit the same shape, the first is the usual one."""

    def in_groups(name: str, *groups: int) -> Iterator[ScaleLayout]:
        for group in groups:
            if columns % group == 0:
                yield ScaleLayout(name, (rows, columns // group), f"per group of {group}", group=group)

    def in_blocks(name: str, *blocks: tuple[int, int]) -> Iterator[ScaleLayout]:
        for down, across in blocks:
            for count in dict.fromkeys((1, parts)):
                shape = (count * -(-rows // (count * down)), -(-columns // across))
                yield ScaleLayout(name, shape, f"per block of {down} x {across}", down, across, count)

    def whole(for_tensor: str, for_rows: str) -> Iterator[ScaleLayout]:
        yield ScaleLayout(for_tensor, (), "per tensor", rows)
        if parts > 1:
            yield ScaleLayout(for_tensor, (parts,), "per tensor, for gate and for up", rows // parts, parts=parts)
        yield ScaleLayout(for_rows, (rows, 1), "per row")

    # FlashInfer views E8M0 bytes as e4m3.
    are_powers, are_floats = scale_dtype in (torch.uint8, E8M0, E4M3), scale_dtype in FLOATS
    if dtype == scale_dtype == E4M3:
        yield from in_groups("mxfp8", 32)
    elif dtype == E4M3 and (are_powers or are_floats):
        yield from in_groups("mxfp8", 32) if are_powers else ()
        yield from in_blocks("fp8_block", BLOCKS[0])
        yield from whole("fp8_tensor", "fp8_channel")
        yield from in_blocks("fp8_block", *BLOCKS[1:], (1, 128), (1, 64))
    elif bits == 8 and are_floats:
        # Unsigned codes are those of kernels that leave the activations as they are.
        name = "int8" if dtype == torch.int8 else "int8_k"
        yield from whole(name, name)
        yield from (layout for layout in in_blocks(name, *BLOCKS) if columns % layout.group == 0)
        yield from in_groups("int8_k", *GROUPS)
    elif bits == 4:
        yield from in_groups("mxfp4", 32) if are_powers else ()
        yield from in_groups("nvfp4", 16) if scale_dtype == torch.uint8 else ()
        yield from in_groups("nvfp4", 16, 32) if scale_dtype == E4M3 else ()
        if are_floats and dtype != E2M1:
            yield from in_groups("int4", *GROUPS)
            yield ScaleLayout("int4", (rows, 1), "per row")
        yield from in_groups("mxfp4", 32) if are_floats else ()
