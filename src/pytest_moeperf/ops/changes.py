"""New contents for an input, in place, that cost a kernel as much as the original ones.

A timed call never sees the same inputs twice, so remembering results cannot pay. The work is done in numpy, because
torch would wake its own threads, and they would then take cores from the kernel.
"""

from abc import ABC, abstractmethod
from functools import cache

import numpy as np
import torch
from torch import Tensor

# Each change takes its random bits from one of this many places in a fixed supply.
PLACES = 1 << 18
_INTEGERS = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64}


def bits_of(tensor: Tensor) -> np.ndarray:
    """The elements as unsigned integers, which numpy has for every dtype. On the CPU this is a view."""
    return tensor.detach().view(_INTEGERS[tensor.element_size()]).cpu().numpy().view(f"u{tensor.element_size()}")


def same_bits(one: Tensor, other: Tensor) -> bool:
    """On the CPU, numpy compares several times faster than torch."""
    if one.dtype != other.dtype:
        return False
    if one.is_cpu:
        return np.array_equal(bits_of(one), bits_of(other))
    return torch.equal(one.view(_INTEGERS[one.element_size()]), other.view(_INTEGERS[one.element_size()]))


class Change(ABC):
    def __init__(self, tensor: Tensor) -> None:
        self.tensor = tensor
        self._bits = bits_of(tensor)
        self._original = self._bits.copy()

    @abstractmethod
    def _draw(self, rng: np.random.Generator) -> None: ...

    @property
    def differs(self) -> bool:
        return not np.array_equal(self._bits, self._original)

    def randomize(self, rng: np.random.Generator) -> None:
        self._draw(rng)
        self._upload()

    def write(self, bits: np.ndarray) -> None:
        self._bits[...] = bits
        self._upload()

    def write_near(self, bits: np.ndarray, rng: np.random.Generator) -> None:
        """These contents but for a few columns, which are enough to make the output wrong."""
        self._draw(rng)
        width = bits.shape[-1]
        columns = rng.integers(width, size=max(width // 64, 4))
        near = bits.copy()
        near[..., columns] = self._bits[..., columns]
        self.write(near)

    def transform(self, experts: int) -> None:
        """Change what `randomize` always keeps, such as the sizes of the values. Only untimed calls get this."""
        if self.tensor.dtype in (torch.bfloat16, torch.float16, torch.float32):
            self.restore()
            self.write(bits_of(self.tensor * 4))

    def restore(self) -> None:
        self.write(self._original)

    def _upload(self) -> None:
        if not self.tensor.is_cpu:
            bits = self.tensor.view(_INTEGERS[self.tensor.element_size()])
            bits.copy_(torch.from_numpy(self._bits).view(bits.dtype))

    def _noise(self, mask: int, rng: np.random.Generator) -> np.ndarray:
        """Random bits within the mask, one element for each column."""
        width, start = self._bits.shape[-1], int(rng.integers(PLACES))
        return _supply(self._bits.dtype, mask, width)[start : start + width]


class Signs(Change):
    """Flips the signs of about half the columns. Bytes are taken for pairs of 4-bit floats."""

    def _draw(self, rng: np.random.Generator) -> None:
        mask = 0x88 if self.tensor.dtype == torch.uint8 else 1 << (8 * self._bits.itemsize - 1)
        np.bitwise_xor(self._original, self._noise(mask, rng), out=self._bits)


class Mantissas(Change):
    """Clears some bits of each mantissa, which makes a number smaller by up to half."""

    def _draw(self, rng: np.random.Generator) -> None:
        mask = round(1 / torch.finfo(self.tensor.dtype).eps) - 1
        np.bitwise_and(self._original, ~self._noise(mask, rng), out=self._bits)


class Order(Change):
    """Shuffles the rows, and the elements within each. Every expert thus keeps its load."""

    def _draw(self, rng: np.random.Generator) -> None:
        self._bits[...] = rng.permuted(rng.permutation(self._original), axis=1)

    def transform(self, experts: int) -> None:
        ids = self._original
        self.write(np.where(ids < experts, (ids + 1) % experts, ids))


Changes = dict[str, list[Change]]
"""By the name of an input, a change for each part of it that counts."""


@cache
def _supply(dtype: np.dtype, mask: int, width: int) -> np.ndarray:
    random = np.frombuffer(np.random.default_rng(0).bytes((PLACES + width) * dtype.itemsize), dtype)
    masked: np.ndarray = random & dtype.type(mask)
    return masked
