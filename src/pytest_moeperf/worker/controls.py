"""Controls are fixed pieces of work. They are timed between a kernel's turns, and show how fast the machine was.

Saved runs are compared through them, so a control whose work changes must get a new name.
"""

from itertools import cycle
from statistics import median
from timeit import repeat

import torch

from ..core.units import MIB
from ..kernels.base import Call

# These make one expert's int4 matrix, and a matmul that stays in the cache. Both are brief, to fit between turns.
ROWS, COLUMNS, GROUP, SQUARE = 2048, 1024, 32, 192


class Controls:
    def __init__(self, cache: int) -> None:
        threads = torch.get_num_threads()
        part = 4 * MIB * threads
        memory = torch.ones(max(min(3 * cache, 1024 * MIB) // part, 2), part // 4)
        left, right = torch.ones(SQUARE * threads, SQUARE), torch.ones(SQUARE, SQUARE)
        # Both streams go through more memory than the cache holds, from opposite ends.
        parts, matrices = cycle(memory), cycle(memory.view(torch.uint8).view(-1, ROWS, COLUMNS // 2).unbind()[::-1])
        x, scales = (torch.ones(shape, dtype=torch.bfloat16) for shape in ((1, COLUMNS), (COLUMNS // GROUP, ROWS, 2)))
        self._work: dict[str, Call] = {
            "read": lambda: next(parts).sum(),
            "product": lambda: left @ right,
            "int4": lambda: torch.ops.aten._weight_int4pack_mm_for_cpu(x, next(matrices), GROUP, scales),
        }

    def time(self) -> dict[str, float]:
        # The first of the three calls also wakes the threads, so the median tends to leave it out.
        return {name: median(repeat(work, number=1, repeat=3)) for name, work in self._work.items()}
