"""The kernels that host code launches, with the limits that the CUDA runtime puts on a launch."""

import ctypes
from collections.abc import Callable, Mapping, Sequence
from functools import cache, partial
from math import prod

import numpy as np
from torch import Tensor

from ....core.errors import KernelFailure, NotEmulated
from ..assembler import assembled
from ..cards import REGISTERS, USUAL_SHARED_BYTES, Card
from ..kernel import LARGEST_BLOCK, LARGEST_GRID, PtxKernel
from ..translation.program import LANES
from ..translation.syntax import MOST_THREADS

NO_LIMIT_SET = 2**32 - 1
MOST_THREAD_REGISTERS, RESERVED_SHARED_BYTES = 256, 1024


class DeviceCode:
    """The two functions take the name of a kernel. The kernels share their `__device__` variables."""

    def __init__(
        self, card: Card, ptx: Callable[[str], str], registers: Callable[[str], int], options: Sequence[str] = ()
    ) -> None:
        """`options` are those of nvcc that concern the assembler."""
        self.variables: dict[str, np.ndarray] = {}
        self._card, self._options = card, options
        self.ptx, self.registers, self.kernel = ptx, cache(registers), cache(self._load)

    def _load(self, name: str) -> PtxKernel:
        kernel = PtxKernel(self.ptx(name), self._card, name or None, self.variables)
        kernel.read_resources = partial(assembled, self.ptx(name), kernel.program.name, self._options)
        return kernel

    def launch(self, name: str, sizes: Sequence[int], arguments: Sequence[int], tensors: Mapping[str, Tensor]) -> None:
        grid, block, (shared_bytes, cluster, shared_limit) = sizes[:3], sizes[3:6], sizes[6:9]
        if cluster > 1:
            raise NotEmulated("the emulator does not know clusters of blocks")
        kernel = self.kernel(name)
        if shared_limit == NO_LIMIT_SET:
            shared_limit = max(USUAL_SHARED_BYTES - kernel.static_shared_bytes, 0)
        if shared_bytes > shared_limit:
            limit = f"cudaFuncAttributeMaxDynamicSharedMemorySize is {shared_limit}"
            raise KernelFailure(f"a launch asks for {shared_bytes} bytes of shared memory, and the kernel's {limit}")
        # Counting a kernel's registers takes the assembler, and a small block fits with any number of them.
        if REGISTERS // MOST_THREAD_REGISTERS < prod(block) <= MOST_THREADS and prod(block) > self._fitting(name):
            asked = f"{prod(block)} threads of {self.registers(name)} registers each"
            raise KernelFailure(f"a launch asks for {asked}, and a block has {REGISTERS} registers")
        values = [ctypes.string_at(arguments[place], size) for place, size in enumerate(kernel.parameter_sizes)]
        kernel.launch(grid, block, shared_bytes, values, tensors)

    def most_threads(self, name: str) -> int:
        return min(self.kernel(name).program.most_threads, self._fitting(name))

    def _fitting(self, name: str) -> int:
        """Each quarter of a multiprocessor holds whole warps, and gives a thread its registers in eights."""
        registers = max(self.registers(name) + -self.registers(name) % 8, 8)
        return REGISTERS // 4 // (registers * LANES) * LANES * 4


def attribute(card: Card, which: int) -> int:
    # The keys are values of cudaDeviceAttr.
    known = {
        1: MOST_THREADS,
        **dict(enumerate(LARGEST_BLOCK + LARGEST_GRID, 2)),
        8: USUAL_SHARED_BYTES,
        9: 64 * 1024,  # TotalConstantMemory
        10: LANES,
        12: REGISTERS,
        16: card.multiprocessors,
        38: card.l2_bytes,
        39: card.resident_threads,
        41: 1,  # UnifiedAddressing
        75: card.capability[0],
        76: card.capability[1],
        81: card.shared_bytes + RESERVED_SHARED_BYTES,
        82: REGISTERS,
        97: card.shared_bytes,
        106: card.resident_threads // 64,  # MaxBlocksPerMultiprocessor
        111: RESERVED_SHARED_BYTES,
    }
    if which not in known:
        raise NotEmulated(f"the emulator does not know the device attribute {which}")
    return known[which]
