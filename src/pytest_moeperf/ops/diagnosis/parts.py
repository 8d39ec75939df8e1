"""A stored matrix taken apart, in the same way for every format: weight = (value * scale + offset) * global scale."""

from dataclasses import dataclass, replace
from functools import lru_cache

import torch
from torch import Tensor

from ...formats.base import EncodedRows, Format, ScaledFormat
from ...formats.gguf import Gguf
from ...formats.matrices import Matrices

# This many weights of one name are kept, both in parts and decoded.
KEPT_WEIGHTS = 1 << 23


@dataclass(frozen=True)
class Block:
    """What it takes to get the parts of a GGUF block out of its decoder."""

    codes: slice
    """The bytes that hold the codes."""
    group: int
    at_zero: float
    """The value of a code when all those bytes are 0."""
    at_ones: float
    """Its value when all their bits are set."""
    nibble_distance: int = 0
    """The columns from a byte's low nibble to its high one."""
    has_offsets: bool = False


BLOCKS = {
    "q4_0": Block(slice(2, 18), 32, -8, 7, 16),
    "q4_1": Block(slice(4, 20), 32, 0, 15, 16, has_offsets=True),
    "q5_0": Block(slice(2, 22), 32, -16, 15, 16),
    "q5_1": Block(slice(4, 24), 32, 0, 31, 16, has_offsets=True),
    "q8_0": Block(slice(2, 34), 32, 0, -1),
    "q2_k": Block(slice(16, 80), 16, 0, 3, has_offsets=True),
    "q3_k": Block(slice(0, 96), 16, -4, 3),
    "q4_k": Block(slice(16, 144), 32, 0, 15, 32, has_offsets=True),
    "q5_k": Block(slice(16, 176), 32, 0, 31, 32, has_offsets=True),
    "q6_k": Block(slice(0, 192), 16, -32, 31, 64),
    "iq4_nl": Block(slice(2, 18), 32, -127, 113, 16),
    "iq4_xs": Block(slice(8, 136), 32, -127, 113, 16),
    "gguf_mxfp4": Block(slice(1, 17), 32, 0, -6, 16),
}
# In every field of scales of those blocks, this byte gives a finite scale that is not zero.
ANY_SCALE = 0x11


@dataclass(frozen=True, eq=False)
class Parts:
    values: Tensor
    """[N, K]: what the codes stand for, or the weights themselves if the format has no scales that we can tell."""
    scales: Tensor | None = None
    """One for each block, with N outermost."""
    offsets: Tensor | None = None
    block: tuple[int, int] = (1, 1)
    """The rows and columns that share a scale."""
    global_scale: float = 1
    block_scales: Tensor | None = None
    """In a GGUF block of several groups, the factor `d` of `scales`, in their shape. The rest is a small integer."""
    block_offsets: Tensor | None = None
    """The same for `offsets`: `dmin`."""

    def spread(self, by_block: Tensor) -> Tensor:
        """A value for each weight."""
        (down, across), (rows, columns) = by_block.shape, self.values.shape
        whole = by_block[:, None, :, None].expand(down, self.block[0], across, self.block[1])
        return whole.reshape(down * self.block[0], -1)[:rows, :columns]

    def matrix(self) -> Tensor:
        if self.scales is None:
            return self.values
        scaled = self.values * self.spread(self.scales * self.global_scale)
        return scaled if self.offsets is None else scaled + self.spread(self.offsets)


class Stack:
    """One matrix of every expert, by its place in the weights."""

    def __init__(self, stored: Matrices, slots: int = 1) -> None:
        """The matrices of a row with so many slots are kept, however large they are."""
        self.stored, self.experts = stored, len(stored.data)
        self.kept = max(KEPT_WEIGHTS // (stored.rows * stored.columns), slots, 2)
        self.parts = lru_cache(self.kept)(lambda place: _parts(stored, place))
        self.matrix = lru_cache(self.kept)(stored.decode)


def nibble_distance(weight_format: Format) -> int:
    """It is 0 for a format without nibbles."""
    if weight_format.name in BLOCKS:
        return BLOCKS[weight_format.name].nibble_distance
    return int(weight_format.values_per_element > 1)


def _parts(stored: Matrices, place: int) -> Parts:
    weight_format, encoded = stored.format, stored.encoded_rows(place, slice(0, stored.rows))
    if isinstance(weight_format, Gguf) and weight_format.name in BLOCKS:
        return _block_parts(weight_format, encoded.data)
    if not isinstance(weight_format, ScaledFormat) or encoded.scales is None:
        return Parts(stored.decode(place))
    parts = Parts(
        weight_format.values(encoded.data),
        weight_format.read_scales(encoded.scales).contiguous(),
        encoded.offsets,
        (min(weight_format.row_group, stored.rows), weight_format.group or stored.columns),
    )
    return parts if stored.global_scales is None else replace(parts, global_scale=float(stored.global_scales[place]))


def _block_parts(weight_format: Gguf, data: Tensor) -> Parts:
    """The decoder is linear in a code's value, so two fillings of the codes' bytes give the scales and offsets."""
    block, blocks = BLOCKS[weight_format.name], data.reshape(-1, weight_format.block_bytes)

    def decoded(around: Tensor, codes: Tensor | int) -> Tensor:
        changed = around.clone()
        changed[:, block.codes] = codes
        return weight_format.decode(EncodedRows(changed.view(data.shape))).view(len(data), -1, block.group)

    def scales_and_offsets(around: Tensor) -> tuple[Tensor, Tensor]:
        at_zero, at_ones = (decoded(around, byte)[..., :1] for byte in (0, 0xFF))
        scales = (at_ones - at_zero) / (block.at_ones - block.at_zero)
        return scales, at_zero - block.at_zero * scales

    # A block's own scale may be zero, which would hide its codes.
    plain = torch.full_like(blocks, ANY_SCALE)
    scales, offsets = scales_and_offsets(plain)
    values = ((decoded(plain, blocks[:, block.codes]) - offsets) / scales * 2).round().flatten(1) / 2
    scales, offsets = scales_and_offsets(blocks)
    parts = Parts(values, scales[..., 0], offsets[..., 0] if block.has_offsets else None, (1, block.group))
    if weight_format.block == block.group:
        return parts

    def half_at(byte: int) -> Tensor:
        halves = blocks[:, byte : byte + 2].contiguous().view(torch.float16).float()
        return halves.view(len(data), -1).repeat_interleave(weight_format.block // block.group, 1)

    block_offsets = half_at(weight_format.scale_at + 2) if block.has_offsets else None
    return replace(parts, block_scales=half_at(weight_format.scale_at), block_offsets=block_offsets)
