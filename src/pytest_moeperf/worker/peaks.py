"""The roofline's peaks: the best that plain torch reaches here, with the kernels' threads."""

import torch

from ..kernels.base import Call
from ..ops.emulation import DTYPES
from ..units import MIB
from .timers import on_host

SECONDS = 0.2
ROWS, WIDTH = 256, 1024


def measure(kind: str, cache: int) -> float:
    """Bytes per second for `read` and `copy`, and operations per second for a number type."""
    if kind in ("read", "copy"):
        return _bandwidth(kind, min(max(4 * cache, 256 * MIB), 1024 * MIB))
    # Enough rows to keep every thread busy.
    rows = ROWS * torch.get_num_threads()
    dtype = torch.int8 if kind == "int8" else DTYPES[kind]
    left, right = torch.ones(rows, WIDTH, dtype=dtype), torch.ones(WIDTH, WIDTH, dtype=dtype).T
    product = torch._int_mm if kind == "int8" else torch.mm
    return 2 * rows * WIDTH * WIDTH / _best(lambda: product(left, right))


def _bandwidth(kind: str, size: int) -> float:
    buffer = torch.ones(size // 4)
    if kind == "read":
        return size / _best(buffer.sum)
    source, target = buffer.chunk(2)
    return source.nbytes / _best(lambda: target.copy_(source))


def _best(call: Call) -> float:
    call()
    return min(on_host([call], 0, SECONDS, 1000, disable_gc=True))
