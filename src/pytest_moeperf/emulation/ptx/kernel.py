"""Launching a kernel from its PTX."""

import ctypes
import math
import pickle
import random
import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import cache, partial
from pathlib import Path

import numpy as np
from torch import Tensor

from ...core.counts import Counts
from ...core.errors import KernelFailure, NotEmulated
from ...core.row import digest
from ...core.source_lines import SourceLines
from ..building import cached
from .addresses import Span, describe_address, span_of
from .assembler import Resources, assembled
from .cards import Card
from .gpu import GPU
from .translation.forms import address_of, machine
from .translation.program import FIRST_SHARED, LANES, SPECIAL_REGISTERS, Program, translate
from .translation.syntax import Variable, read_entry

FAULT, UNKNOWN = 1, 2
LARGEST_GRID, LARGEST_BLOCK = (2**31 - 1, 65535, 65535), (1024, 1024, 64)
# These are the fields of `Counts` in machine.h.
COUNTS = ["warp_instructions", "lane_instructions", "tensor_flops", "global_loads"]
COUNTS += ["bytes_read", "bytes_written", "sectors_read", "sectors_written"]
# The order of blocks and of warps is shuffled by this, anew for each launch.
orders = random.Random(0)


@cache
def _own_source() -> list[str]:
    """These are the files that decide what a kernel is translated to."""
    return [file.read_text() for file in sorted(Path(__file__).with_name("translation").rglob("*.py"))]


class PtxKernel:
    """A kernel that runs on the CPU. It takes PTX, the GPU to emulate, and an entry's name, or else the first.

    Kernels that are given the same dict as `variables` share their `__device__` and `__constant__` variables.
    """

    def __init__(
        self, ptx: str, card: Card, name: str | None = None, variables: dict[str, np.ndarray] | None = None
    ) -> None:
        def make(file: Path) -> None:
            file.write_bytes(pickle.dumps(translate(read_entry(ptx, name))))

        try:
            self.program: Program = pickle.loads(cached("program", (ptx, name, _own_source()), make).read_bytes())
            addresses = np.array([address_of(form.source) for form in self.program.forms])
        except NotEmulated as gap:
            raise GPU.keep(gap) from None
        except (LookupError, StopIteration, ValueError) as error:
            raise GPU.lacks(f"the emulator cannot read this PTX: {error!r}") from error
        GPU.programs.add(digest(self.program.opcodes, self.program.table.tobytes(), self.program.operands.tobytes()))
        self.program.table[:, 0] = addresses[self.program.table[:, 0]]
        GPU.sources.update(line.path for lines in self.program.lines for line in lines)
        self.executed = np.zeros(len(self.program.table), np.uint8)
        """For each statement, whether a launch has run it since its lines were last taken."""
        self.read_source_lines: Callable[[PtxKernel], Iterable[SourceLines]] | None = None
        """For a compiler that can say more about the lines that ran than its PTX does."""
        self.read_resources: Callable[[], Resources] = partial(assembled, ptx, self.program.name)
        """A compiler that has options or an assembler of its own replaces this."""
        self._card, self._variables = card, {} if variables is None else variables
        for variable, places in self.program.constants:
            self.program.operands[places] = memory_of(variable, self._variables).ctypes.data

    @property
    def parameter_sizes(self) -> list[int]:
        return [size for _, size in self.program.parameters]

    @property
    def static_shared_bytes(self) -> int:
        return self.program.sizes["shared"] - FIRST_SHARED

    def launch(
        self,
        grid: Sequence[int],
        block: Sequence[int],
        shared_bytes: int,
        arguments: Sequence[bytes],
        tensors: Mapping[str, Tensor] = {},
    ) -> None:
        """`arguments` has the bytes of each parameter. The kernel may touch what is on the GPU, and the `tensors`.

        A failure calls those by their names.
        """
        program, threads = self.program, math.prod(block)
        if reason := self._why_invalid(tuple(grid), tuple(block), self.static_shared_bytes + shared_bytes):
            raise GPU.keep(KernelFailure(reason))
        parameters = _aligned(b"", program.sizes["param"])
        for (offset, size), given in zip(program.parameters, arguments, strict=True):
            parameters[offset : offset + size] = np.frombuffer(given, np.uint8)
        named = {name: span_of(tensor) for name, tensor in tensors.items() if tensor.numel()}
        for name, memory in self._variables.items():
            named[name] = (memory.ctypes.data, memory.ctypes.data + memory.nbytes)
        live = GPU.live_spans()
        spans = np.array([*named.values(), *live], np.uint64)
        registers = _special_registers(tuple(grid), tuple(block))
        arrays = (program.table, program.operands, registers, parameters, spans, self.executed)
        sizes = (
            len(spans),
            registers[0].nbytes,
            program.sizes["registers"],
            program.sizes["local"] + -program.sizes["local"] % 16,
            program.sizes["shared"] + shared_bytes,
            len(parameters),
            self._card.multiprocessors,
        )
        counts = np.zeros(len(COUNTS), np.uint64)
        addresses = [*(array.ctypes.data for array in arrays), 0 if GPU.counted is None else counts.ctypes.data]
        fields = [*addresses, *sizes, *grid, threads, orders.getrandbits(64)]
        GPU.launches += 1
        GPU.launched.add(self)
        if status := machine()[0].ptx_launch((ctypes.c_uint64 * len(fields))(*fields)):
            message = self._message(named, live)
            if status == UNKNOWN:
                raise GPU.lacks(f"the emulator does not know {message}")
            raise GPU.keep(KernelFailure(message))
        if GPU.counted is not None:
            executed = dict(zip(COUNTS, counts.tolist(), strict=True))
            shape = {"block_threads": threads, "shared_bytes": self.static_shared_bytes + shared_bytes}
            GPU.counted.append((self, Counts(launches=1, blocks=math.prod(grid), **shape, **executed)))

    def _why_invalid(self, grid: tuple[int, ...], block: tuple[int, ...], shared_bytes: int) -> str | None:
        program, threads = self.program, math.prod(block)
        if program.required_block not in (None, block):
            return f"the kernel takes blocks of {program.required_block} threads, not {block}"
        if threads > program.most_threads:
            return f"the kernel takes blocks of at most {program.most_threads} threads, not {threads}"
        sizes_fit = all(0 < size <= most for size, most in zip(grid + block, LARGEST_GRID + LARGEST_BLOCK, strict=True))
        if not sizes_fit or shared_bytes > self._card.shared_bytes:
            asked = f"a grid of {grid} blocks of {block} threads and {shared_bytes} shared bytes"
            return f"an {self._card.name} cannot launch {asked}"
        return None

    def _message(self, named: Mapping[str, Span], unnamed: Sequence[Span]) -> str:
        message = ctypes.string_at(ctypes.addressof(ctypes.c_char.in_dll(machine()[0], "ptx_message"))).decode()
        message = re.sub(r"<i (\d+)>", lambda match: self.program.descriptions[int(match[1])], message)
        return re.sub(r"<a (\w+)>", lambda match: describe_address(int(match[1], 16), named, unnamed), message)


def memory_of(variable: Variable, variables: dict[str, np.ndarray]) -> np.ndarray:
    if variable.name not in variables:
        variables[variable.name] = _aligned(variable.content, variable.size)
    return variables[variable.name]


def _special_registers(grid: tuple[int, ...], block: tuple[int, ...]) -> np.ndarray:
    threads = math.prod(block)
    numbers = np.arange(threads + -threads % LANES).reshape(-1, LANES)
    special = [np.broadcast_to(of(numbers, block, grid), numbers.shape) for of in SPECIAL_REGISTERS.values()]
    return np.stack(special, 1).astype(np.uint32, order="C")


def _aligned(content: bytes, size: int) -> np.ndarray:
    room = np.zeros(size + 256, np.uint8)
    memory = room[-room.ctypes.data % 256 :][:size]
    memory[: len(content)] = np.frombuffer(content, np.uint8)
    return memory
