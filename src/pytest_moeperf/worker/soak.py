"""Making the bound calls again and again in a random order, as a server does, and seeing what they leave behind."""

import ctypes
import gc
import mmap
import random
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch

from ..core.units import MIB
from .guards import checksum
from .rotation import Rotation
from .time_sharing import TimeSharing

# A stage ends early once it has taken this much more memory, so that a large leak is named before the machine runs out.
MOST_GROWTH = 64 * MIB


@dataclass(frozen=True)
class Stage:
    calls: int
    outputs: list[tuple[int, int, Any]]
    """Those whose bits are new for their batch, each after the number of its call and of its batch."""
    memory_before: dict[str, int]


class Soak:
    def __init__(self, rotation: Rotation, seed: int, sharing: TimeSharing | None) -> None:
        self._rotation, self._order = rotation, random.Random(seed)
        self._paced = sharing.paced if sharing else range
        self._first: dict[int, int] = {}

    def stage(self, calls: int) -> Stage:
        """Memory is read before the calls, when the outputs of the previous stage have been handed over."""
        rotation, memory, outputs, done = self._rotation, _memory(self._rotation.device.is_gpu), [], 0
        seen = set(self._first.items())
        for number in self._paced(calls):
            if number % 8 == 0 and _pages()["resident"] - memory["resident"] >= MOST_GROWTH:
                break
            place = self._order.randrange(len(rotation.calls))
            output, draw = rotation.repeat(place), rotation.draw_of(place)
            if (key := (draw, checksum(output))) not in seen:
                seen.add(key)
                self._first.setdefault(*key)
                outputs.append((number, draw, rotation.kept(place, output)))
            done += 1
        for held in rotation.batches:
            held.check()
        return Stage(done, outputs, memory)


class _Mallinfo(ctypes.Structure):
    _fields_ = (("counts", ctypes.c_uint * 10),)


def _memory(on_gpu: bool) -> dict[str, int]:
    """No one count sees every leak: a block may never be touched, or may lie in a library's own heap."""
    gc.collect()
    libc = ctypes.CDLL(None)
    # Free pages that stay resident would take in a leak unseen.
    libc.malloc_trim(0)
    mapped, in_use = (ctypes.CFUNCTYPE(_Mallinfo)(("mallinfo", libc))().counts[field] for field in (4, 7))
    gpu = {"GPU": torch.cuda.memory_allocated()} if on_gpu else {}
    return {"malloc's": mapped + in_use, **_pages(), **gpu}


def _pages() -> dict[str, int]:
    mapped, resident = Path("/proc/self/statm").read_text().split()[:2]
    return {"resident": int(resident) * mmap.PAGESIZE, "mapped": int(mapped) * mmap.PAGESIZE}
