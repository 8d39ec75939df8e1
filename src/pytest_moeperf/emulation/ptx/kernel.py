"""Launching a kernel from its PTX."""

import ctypes
import math
import pickle
import random
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cache
from pathlib import Path

import numpy as np
from torch import Tensor

from ...core.errors import KernelFailure, NotEmulated
from ..building import cached
from .forms import address_of, machine
from .program import FIRST_SHARED, LANES, SPECIAL_REGISTERS, Program, translate
from .syntax import read_entry

FAULT, UNKNOWN = 1, 2
LARGEST_GRID = (2**31 - 1, 65535, 65535)
# The order of blocks and of warps is shuffled by this, anew for each launch.
orders = random.Random(0)


@dataclass(frozen=True)
class Card:
    """A GPU, as far as libraries ask about it."""

    name: str
    capability: tuple[int, int]
    multiprocessors: int
    shared_bytes: int
    """The most that a block can ask for."""


H100 = Card("NVIDIA H100 80GB HBM3", (9, 0), 132, 232448)
B200 = Card("NVIDIA B200", (10, 0), 148, 232448)
L40S = Card("NVIDIA L40S", (8, 9), 142, 101376)


@cache
def _own_source() -> list[str]:
    return [file.read_text() for file in sorted(Path(__file__).parent.rglob("*.py"))]


class PtxKernel:
    """A kernel that runs on the CPU. It takes PTX, the GPU to emulate, and an entry's name, or else the first."""

    def __init__(self, ptx: str, card: Card, name: str | None = None) -> None:
        def make(file: Path) -> None:
            file.write_bytes(pickle.dumps(translate(read_entry(ptx, name))))

        self._gpu = card
        self._program: Program = pickle.loads(cached("program", (ptx, name, _own_source()), make).read_bytes())
        self._executed = np.zeros(len(self._program.table), np.uint8)
        table, self._constants = self._program.table, {}
        table[:, 0] = np.array([address_of(form.source) for form in self._program.forms])[table[:, 0]]
        for variable, places in self._program.constants:
            memory = self._constants[variable.name] = _aligned(variable.content, variable.size)
            self._program.operands[places] = memory.ctypes.data

    @property
    def parameter_sizes(self) -> list[int]:
        return [size for _, size in self._program.parameters]

    def launch(
        self,
        grid: Sequence[int],
        block: Sequence[int],
        shared_bytes: int,
        arguments: Sequence[bytes],
        tensors: Mapping[str, Tensor],
    ) -> None:
        """`arguments` has the bytes of each parameter. The kernel may touch the `tensors`, and no other memory."""
        program, threads = self._program, math.prod(block)
        shared_bytes += program.sizes["shared"]
        if program.required_block not in (None, tuple(block)):
            raise KernelFailure(f"the kernel takes blocks of {program.required_block} threads, not {tuple(block)}")
        if threads > program.most_threads:
            raise KernelFailure(f"the kernel takes blocks of at most {program.most_threads} threads, not {threads}")
        grid_fits = all(0 < size <= most for size, most in zip(grid, LARGEST_GRID, strict=True))
        if not grid_fits or shared_bytes - FIRST_SHARED > self._gpu.shared_bytes:
            asked = (
                f"a grid of {tuple(grid)} blocks of {threads} threads and {shared_bytes - FIRST_SHARED} shared bytes"
            )
            raise KernelFailure(f"an {self._gpu.name} cannot launch {asked}")
        parameters = _aligned(b"", program.sizes["param"])
        for (offset, size), given in zip(program.parameters, arguments, strict=True):
            parameters[offset : offset + size] = np.frombuffer(given, np.uint8)
        numbers = np.arange(threads + -threads % LANES).reshape(-1, LANES)
        special = [
            np.broadcast_to(of(numbers, tuple(block), tuple(grid)), numbers.shape) for of in SPECIAL_REGISTERS.values()
        ]
        registers = np.stack(special, 1).astype(np.uint32, order="C")
        spans = {name: _span(tensor) for name, tensor in tensors.items() if tensor.numel()}
        spans |= {
            name: (constant.ctypes.data, constant.ctypes.data + constant.nbytes)
            for name, constant in self._constants.items()
        }
        arrays = (
            program.table,
            program.operands,
            registers,
            parameters,
            np.array(list(spans.values()), np.uint64),
            self._executed,
        )
        local_bytes = program.sizes["local"] + -program.sizes["local"] % 16
        sizes = (
            len(spans),
            registers[0].nbytes,
            program.sizes["registers"],
            local_bytes,
            shared_bytes,
            len(parameters),
        )
        fields = [*(array.ctypes.data for array in arrays), *sizes, *grid, threads, orders.getrandbits(64)]
        if status := machine()[0].ptx_launch((ctypes.c_uint64 * len(fields))(*fields)):
            message = ctypes.string_at(ctypes.addressof(ctypes.c_char.in_dll(machine()[0], "ptx_message"))).decode()
            message = re.sub(r"<i (\d+)>", lambda match: program.descriptions[int(match[1])], message)
            message = re.sub(r"<a (\w+)>", lambda match: _place(int(match[1], 16), spans), message)
            raise KernelFailure(message) if status == FAULT else NotEmulated(f"the emulator does not know {message}")


def _aligned(content: bytes, size: int) -> np.ndarray:
    room = np.zeros(size + 256, np.uint8)
    memory = room[-room.ctypes.data % 256 :][:size]
    memory[: len(content)] = np.frombuffer(content, np.uint8)
    return memory


def _span(tensor: Tensor) -> tuple[int, int]:
    last = sum((size - 1) * stride for size, stride in zip(tensor.shape, tensor.stride(), strict=True))
    return tensor.data_ptr(), tensor.data_ptr() + (last + 1) * tensor.itemsize


def _place(address: int, spans: Mapping[str, tuple[int, int]]) -> str:
    """The address from the start of the nearest tensor, if it is within 16 times that tensor's size."""

    def distance(name: str) -> int:
        return max(spans[name][0] - address, address - spans[name][1] + 1, 0)

    if near := [name for name, (start, end) in spans.items() if distance(name) <= 16 * max(end - start, 4096)]:
        start, end = spans[name := min(near, key=distance)]
        return f"offset {address - start} of `{name}`, which has {end - start} bytes"
    return f"the address {address:#x}, which is near no tensor"
