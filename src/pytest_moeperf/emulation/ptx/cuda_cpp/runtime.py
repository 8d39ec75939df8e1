"""What the functions of runtime.cc, our replacement for the CUDA runtime, do on the emulated GPU."""

import atexit
import ctypes
from collections.abc import Callable, Mapping, Sequence
from ctypes import CFUNCTYPE, POINTER, c_bool, c_char_p, c_int, c_int64, c_size_t, c_uint, c_uint64, c_void_p
from pathlib import Path
from typing import Any, NoReturn

import torch
from torch import Tensor

from ....core.errors import KernelFailure, NotEmulated
from ..addresses import Span, describe_address, span_of
from ..cards import H100, Card
from ..gpu import GPU
from ..kernel import memory_of
from ..tensor_map import MOST_AXES, encode_tiled
from ..translation.syntax import module_variables
from .device_code import DeviceCode, attribute


class _Symbol(ctypes.Structure):
    _fields_ = (("library", c_char_p), ("unit", c_size_t), ("name", c_char_p))


def callback(function: Callable[..., int | None], *types: Any) -> Any:
    """No exception can pass through host code, which may also ignore a status, so the GPU keeps it."""

    def caught(*arguments: object) -> int:
        try:
            return function(*arguments) or 0
        except BaseException as error:
            GPU.keep(error)  # type: ignore[type-var]
            return -1

    return CFUNCTYPE(c_int64, *types)(caught)


def refuse(function: bytes) -> NoReturn:
    raise NotEmulated(f"the emulator does not know the function {function.decode()}")


class Runtime:
    def __init__(self) -> None:
        self.card: Card = H100
        """It is that of the host code that was last loaded or called."""
        self.tensors: Mapping[str, Tensor] = {}
        """Kernels may touch these too, wherever they are."""
        self._libraries: dict[bytes, Sequence[DeviceCode]] = {}
        self._allocations: dict[int, Tensor] = {}
        self._variables: dict[int, tuple[str, Span]] = {}
        symbol, sizes = POINTER(_Symbol), POINTER(c_uint)
        self._callbacks = [
            callback(self._launch, symbol, sizes, POINTER(c_void_p)),
            callback(self._kernel_attributes, symbol, POINTER(c_int)),
            callback(self._address_of, symbol),
            callback(lambda which: attribute(self.card, which), c_int),
            callback(self._properties, c_void_p, POINTER(c_size_t)),
            callback(self._allocate, c_size_t, c_bool),
            callback(self._release, c_size_t),
            callback(self._check_access, c_char_p, c_size_t, c_size_t, c_bool),
            callback(_encode_tiled, c_void_p, POINTER(c_int64), POINTER(c_uint64), POINTER(c_uint64), sizes, sizes),
            callback(refuse, c_char_p),
            callback(_fault, c_void_p, c_size_t),
        ]

    def connect(self, runtime: Path) -> None:
        table = (c_void_p * len(self._callbacks)).in_dll(ctypes.CDLL(str(runtime)), "ptx_gpu")
        table[:] = [ctypes.cast(function, c_void_p) for function in self._callbacks]
        atexit.register(ctypes.memset, table, 0, ctypes.sizeof(table))

    def expect(self, library: Path, card: Card, units: Sequence[DeviceCode]) -> None:
        """This comes before the library is loaded, which may run its code."""
        self.card = card
        self._libraries[bytes(library)] = units

    def _code_of(self, symbol: _Symbol) -> DeviceCode:
        if symbol.library not in self._libraries or not symbol.name:
            raise KernelFailure("host code gave the CUDA runtime an address that is no kernel and no device variable")
        return self._libraries[symbol.library][symbol.unit]  # type: ignore[no-any-return]

    def _launch(self, kernel: Sequence[_Symbol], sizes: Sequence[int], arguments: Sequence[int]) -> None:
        if not GPU.error:
            self._code_of(kernel[0]).launch(kernel[0].name.decode(), sizes, arguments, self.tensors)

    def _kernel_attributes(self, kernel: Sequence[_Symbol], numbers: list[int]) -> None:
        code, name = self._code_of(kernel[0]), kernel[0].name.decode()
        numbers[0], numbers[1] = code.registers(name), code.kernel(name).static_shared_bytes
        numbers[2] = code.most_threads(name)

    def _address_of(self, symbol: Sequence[_Symbol]) -> int:
        code, name = self._code_of(symbol[0]), symbol[0].name.decode()
        for variable in module_variables(code.ptx("")):
            if variable.name == name:
                start: int = memory_of(variable, code.variables).ctypes.data
                self._variables[start] = name, (start, start + variable.size)
                return start
        raise NotEmulated(f"the emulator does not know how the device variable {name} starts")

    def _properties(self, name: int, sizes: list[int]) -> None:
        ctypes.memmove(name, text := self.card.name.encode() + b"\0", len(text))
        sizes[0] = self.card.memory_bytes
        sizes[1] = self.card.memory_bytes - sum(end - start for start, end in GPU.live_spans())

    def _allocate(self, size: int, is_pinned: bool) -> int:
        if not GPU.card:
            raise NotEmulated("host code can allocate only after ptx.pretend")
        if size > self.card.memory_bytes:
            return -1
        memory = torch.empty(size, dtype=torch.uint8, device="cpu" if is_pinned else "cuda", pin_memory=is_pinned)
        self._allocations[memory.data_ptr()] = memory
        return memory.data_ptr()

    def _release(self, address: int) -> None:
        if address and self._allocations.pop(address, None) is None:
            raise KernelFailure(
                f"cudaFree is given {address:#x}, which cudaMalloc did not give, or which is already freed"
            )

    def _check_access(self, function: bytes, address: int, size: int, must_be_on_gpu: bool) -> None:
        named = {name: span_of(tensor) for name, tensor in self.tensors.items() if tensor.numel()}
        live = GPU.live_spans()
        spans = [*named.values(), *live, *(span for _, span in self._variables.values())]
        ends = [end for start, end in spans if start <= address < end]
        if address + size <= max(ends, default=0) or not (ends or must_be_on_gpu):
            return
        where = describe_address(max(ends, default=address), named | dict(self._variables.values()), live)
        raise KernelFailure(f"a {function.decode()} of {size} bytes is outside the GPU's tensors, at {where}")


def _encode_tiled(place: int, numbers: Sequence[int], *arrays: Sequence[int]) -> None:
    (data_type, rank, address), (sizes, strides, box, steps) = numbers[:3], arrays
    axes = min(rank, MOST_AXES)
    shape = sizes[:axes], strides[: max(axes - 1, 0)], box[:axes], steps[:axes]
    interleave, swizzle, promotion, fill = numbers[3:7]
    tensor_map = encode_tiled(data_type, rank, address, *shape, interleave, swizzle, promotion, fill)
    ctypes.memmove(place, tensor_map, len(tensor_map))


def _fault(message: int, room: int) -> bool:
    if not isinstance(GPU.error, KernelFailure):
        return False
    ctypes.memmove(message, text := str(GPU.error).encode()[: room - 1] + b"\0", len(text))
    return True


RUNTIME = Runtime()
