"""Boxes that Triton moves through tensor maps. It chooses the swizzle, and lays out the tile by its own rules."""

import math
from dataclasses import dataclass

import numpy as np
import torch
import triton
import triton.language as tl
from triton.tools.tensor_descriptor import TensorDescriptor

REDUCTIONS = {"store": lambda old, new: new, "scatter": lambda old, new: new, "add": np.add}
REDUCTIONS |= {"min": np.minimum, "max": np.maximum, "and": np.bitwise_and, "or": np.bitwise_or, "xor": np.bitwise_xor}
# A gather or a scatter moves so many rows.
ROWS = tl.constexpr(16)


@triton.jit(do_not_specialize=["column"])
def move(
    tensor, tile, rows, shape, strides, corner, column, box,
    TILE: tl.constexpr, COUNT: tl.constexpr, ACTION: tl.constexpr, FILL: tl.constexpr,
):  # fmt: skip
    descriptor = tensor if shape is None else tl.make_tensor_descriptor(tensor, shape, strides, box, FILL)
    places, place = tile + tl.arange(0, COUNT).reshape(TILE), corner + (column,)  # noqa: RUF005
    if ACTION == "load":
        tl.store(places, descriptor.load(place))
    elif ACTION == "gather":
        tl.store(places, descriptor.gather(tl.load(rows + tl.arange(0, ROWS)), column))
    elif ACTION == "scatter":
        descriptor.scatter(tl.load(places), tl.load(rows + tl.arange(0, ROWS)), column)
    elif ACTION == "store":
        descriptor.store(place, tl.load(places))
    else:
        getattr(descriptor, "atomic_" + ACTION)(place, tl.load(places))


@dataclass(frozen=True)
class Box:
    action: str
    dtype: torch.dtype
    shape: tuple[int, ...]
    box: tuple[int, ...]
    corner: tuple[int, ...]
    made_on: str = "host"
    fill: str = "zero"

    def run(self):
        """Returns what was written, numpy's, and the kernel. The tensor has gaps between its rows."""
        rng, has_rows = np.random.default_rng(0), self.action in ("gather", "scatter")
        tile_shape = (ROWS.value, self.box[-1]) if has_rows else self.box
        whole = rng.integers(100, size=(*self.shape[:-1], self.shape[-1] // 16 * 16 + 32))
        tile = rng.integers(100, size=tile_shape)
        rows = rng.permutation(self.shape[0] + ROWS.value)[: ROWS.value] - 2 * (self.action == "gather")
        on_gpu = [torch.tensor(values).to(self.dtype).cuda() for values in (whole, tile)]
        kernel = self._launch(on_gpu[0][..., : self.shape[-1]], on_gpu[1], torch.tensor(rows).int().cuda())

        indices = np.indices(tile_shape) + np.reshape(self.corner, (-1,) + (1,) * len(tile_shape))
        if has_rows:
            indices[0] = rows[:, None]
        sizes, piece = list(self.shape), 16 // self.dtype.itemsize
        if self.action in REDUCTIONS:
            # An H100 writes whole pieces of 16 bytes, even past the end of a row.
            sizes[-1] = math.ceil(sizes[-1] / piece) * piece
        inside = np.all([(index >= 0) & (index < size) for index, size in zip(indices, sizes, strict=True)], 0)
        places = tuple(index[inside] for index in indices)
        if self.action in REDUCTIONS:
            whole[places] = REDUCTIONS[self.action](whole[places], tile[inside])
            return on_gpu[0].cpu().double().numpy(), whole, kernel
        expected = np.full(tile_shape, math.nan if self.fill == "nan" else 0.0)
        expected[inside] = whole[places]
        return on_gpu[1].cpu().double().numpy(), expected, kernel

    def _launch(self, tensor, tile, rows):
        triton.set_allocator(lambda size, alignment, stream: torch.empty(size, dtype=torch.int8, device="cuda"))
        if self.made_on == "host":
            layout = (None, None)
            tensor = TensorDescriptor(tensor, list(self.shape), list(tensor.stride()), list(self.box), self.fill)
        else:
            layout = (self.shape, tensor.stride())
        box = tuple(map(tl.constexpr, self.box))
        constants = (box, tuple(tile.shape), tile.numel(), self.action, self.fill)
        return move[(1,)](tensor, tile, rows, *layout, self.corner[:-1], self.corner[-1], *constants)
