"""Tensors that lie against memory which a kernel must not even read. In a server such a read can be a crash.

The pages there are never touched, and Linux says which pages have been. Unlike a crash, that names the tensor.
"""

import ctypes
import mmap
from dataclasses import dataclass
from functools import cache

import torch
from torch import Tensor

from ..core.shared_memory import POISON
from ..core.units import MIB

# This holds whole tiles of rows, and a matrix of any small layer. Untouched memory costs nothing.
WIDTH = 4 * MIB
LARGEST_ELEMENT = 8


@dataclass(frozen=True)
class GuardPage:
    """Where tensors are put, and how close the adapter lets the guard page come."""

    side: str = "none"
    alignment: int = 64
    padding: int = 0


class BetweenGuardPages:
    """Memory for a tensor of so many bytes, which starts `skew` bytes past an aligned address."""

    def __init__(self, guard_page: GuardPage, size: int, skew: int = 0) -> None:
        room = -(-max(skew + size + guard_page.padding, 1) // mmap.PAGESIZE) * mmap.PAGESIZE
        self._mapping = mmap.mmap(-1, room + 2 * WIDTH, flags=mmap.MAP_PRIVATE)
        # One touch would otherwise bring in a huge page.
        self._mapping.madvise(mmap.MADV_NOHUGEPAGE)
        spare = room - skew - size - guard_page.padding
        spare -= spare % max(guard_page.alignment, LARGEST_ELEMENT)
        self.memory = torch.frombuffer(self._mapping, dtype=torch.uint8, count=room, offset=WIDTH)
        """All that lies between the guard pages."""
        self.start = skew + spare if guard_page.side == "end" else skew

    def holding(self, tensor: Tensor) -> Tensor:
        place = self.memory.fill_(POISON)[self.start : self.start + tensor.nbytes]
        return place.view(tensor.dtype).view(tensor.shape).copy_(tensor)

    @property
    def _address(self) -> int:
        return ctypes.addressof(ctypes.c_char.from_buffer(self._mapping))

    def trespass(self) -> str | None:
        for side, start in (("past the end of", WIDTH + len(self.memory)), ("before", 0)):
            pages = (ctypes.c_char * (WIDTH // mmap.PAGESIZE))()
            ctypes.CDLL(None).mincore(ctypes.c_void_p(self._address + start), ctypes.c_size_t(WIDTH), pages)
            if any(bytes(pages)):
                return f"read or wrote {side}"
        return None


@cache
def are_watched() -> bool:
    """Some sandboxes call every page touched."""
    return BetweenGuardPages(GuardPage("end"), 1).trespass() is None
