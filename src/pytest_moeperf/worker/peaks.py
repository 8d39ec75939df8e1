"""The roofline's peaks: the best that plain torch reaches here, with the kernels' threads."""

import torch

from ..kernels.base import Call
from ..ops.emulation import DTYPES
from ..units import MIB
from .device import DeviceTimer
from .timers import on_host

SECONDS = 0.2
MOST_CALLS = 1000


def measure(kind: str, cache: int, device: str) -> float:
    """Bytes per second for `read` and `copy`, and operations per second for a number type."""
    if kind in ("read", "copy"):
        return _bandwidth(kind, 1024 * MIB if device == "cuda" else min(max(4 * cache, 256 * MIB), 1024 * MIB), device)
    # Enough rows to keep every thread busy.
    rows, width = (8192, 8192) if device == "cuda" else (256 * torch.get_num_threads(), 1024)
    dtype = torch.int8 if kind == "int8" else DTYPES[kind]
    left, right = (torch.ones(count, width, dtype=dtype, device=device) for count in (rows, width))
    product = torch._int_mm if kind == "int8" else torch.mm
    return 2 * rows * width * width / _best(lambda: product(left, right.T), device)


def _bandwidth(kind: str, size: int, device: str) -> float:
    buffer = torch.ones(size // 4, device=device)
    if kind == "read":
        return size / _best(buffer.sum, device)
    source, target = buffer.chunk(2)
    return source.nbytes / _best(lambda: target.copy_(source), device)


def _best(call: Call, device: str) -> float:
    call()
    if device == "cuda":
        return min(DeviceTimer(cold=False).sample([call], 0, SECONDS, MOST_CALLS))
    return min(on_host([call], 0, SECONDS, MOST_CALLS, disable_gc=True))
