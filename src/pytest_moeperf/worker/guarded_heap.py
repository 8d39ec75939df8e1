"""Guard pages after the blocks that a kernel allocates itself. guarded_heap.c is the malloc that places them."""

import ctypes
import mmap
from collections.abc import Callable
from functools import cache
from pathlib import Path
from typing import TypeVar

import numpy as np

from ..core.errors import CouldNotRun, KernelFailure, NotEmulated
from ..core.units import GIB, MIB
from ..emulation.building import shared_library

T = TypeVar("T")
# Untouched memory costs nothing. With pages of 4 KiB, this is room for two million small blocks.
ARENA = 16 * GIB
# A load or a call may keep as many guarded blocks as there are pages in this.
KEPT_BYTES = 128 * MIB
# This is from sys/mman.h.
MAP_NORESERVE = 0x4000


class _State(ctypes.Structure):
    _fields_ = (
        *((name, ctypes.c_size_t) for name in ("arena", "sizes", "page", "pages", "used_pages", "padding")),
        *((name, ctypes.c_long) for name in ("budget", "is_on", "ran_out")),
    )


@cache
def built() -> Path | str:
    """The library to preload, or why there is none."""
    source = Path(__file__).with_suffix(".c").read_text()
    try:
        return shared_library("libmoeperf-heap", source, "-fno-builtin", "-Wl,-z,defs", "-ldl")
    except NotEmulated as error:
        return str(error)


class GuardedHeap:
    def __init__(self) -> None:
        self._state = _State.in_dll(ctypes.CDLL(None), "moeperf_heap")
        pages = ARENA // mmap.PAGESIZE
        self._arena, self._sizes = _reserved(ARENA, np.uint8), _reserved(8 * pages, np.uint64)
        self._state.arena, self._state.sizes = self._arena.ctypes.data, self._sizes.ctypes.data
        self._state.page, self._state.pages = mmap.PAGESIZE, pages

    def guard(self, padding: int) -> None:
        """From now on. Each time that this is called, more blocks may be kept."""
        self._state.padding, self._state.budget, self._state.is_on = padding, KEPT_BYTES // mmap.PAGESIZE, True

    def call(self, make_call: Callable[[], T], padding: int) -> T:
        """A first call may import modules, whose blocks leave no room for its own, so it gets a second try."""
        for _ in range(2):
            self._state.ran_out = False
            self.guard(padding)
            result = make_call()
            if not self._state.ran_out:
                return result
        raise CouldNotRun(f"a call keeps over {KEPT_BYTES // mmap.PAGESIZE:,} blocks from malloc, too many to guard")

    def stop(self) -> None:
        self._state.is_on = False

    def is_in_use(self) -> bool:
        """Another allocator that is preloaded, such as tcmalloc, comes before this one."""
        self.guard(padding=0)
        ctypes.create_string_buffer(mmap.PAGESIZE)
        self.stop()
        return bool(self._state.used_pages)

    def check(self) -> None:
        pages = self._state.used_pages
        if pages >= len(self._sizes):
            raise CouldNotRun(f"guard pages follow only the first {ARENA // GIB} GiB that a worker allocates")
        is_touched = np.zeros(pages, np.uint8)
        arguments = (self._arena.ctypes.data, pages * mmap.PAGESIZE, is_touched.ctypes.data)
        if ctypes.CDLL(None).mincore(*map(ctypes.c_size_t, arguments)):
            raise CouldNotRun("this system did not say which pages were read")
        touched = self._sizes[np.flatnonzero(is_touched)]
        if len(sizes := touched[touched > 0]):
            raise KernelFailure(f"the kernel read or wrote past the end of a block of {sizes[0]} bytes from malloc")


@cache
def guarded_heap() -> GuardedHeap | str:
    """That of this process, or why it has none."""
    try:
        heap = GuardedHeap()
    except (ValueError, OSError) as error:
        return f"this process cannot guard its malloc: {error}"
    return heap if heap.is_in_use() else "another allocator is preloaded, so guard pages cannot follow its blocks"


def _reserved(size: int, dtype: type[np.generic]) -> np.ndarray:
    mapping = mmap.mmap(-1, size, flags=mmap.MAP_PRIVATE | MAP_NORESERVE)
    # One touch would otherwise bring in a huge page.
    mapping.madvise(mmap.MADV_NOHUGEPAGE)
    return np.frombuffer(mapping, dtype)
