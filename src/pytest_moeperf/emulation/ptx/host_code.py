"""The GPU that a library's compiled host code talks to, through our replacement for the CUDA runtime."""

import ctypes
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from ctypes import CFUNCTYPE, POINTER, c_char_p, c_int, c_uint, c_void_p
from functools import cache
from pathlib import Path
from typing import Any

from torch import Tensor

from ...core.errors import KernelFailure, NotEmulated
from .cards import Card
from .kernel import PtxKernel


class HostCode:
    """A shared library that has `ptx_card`, as in runtime.cc. The two functions take the name of a kernel."""

    def __init__(self, path: Path, card: Card, ptx: Callable[[str], str], registers: Callable[[str], int]) -> None:
        try:
            self.library, self._gpu = ctypes.CDLL(str(path)), card
        except OSError as error:
            raise NotEmulated(f"the host code needs more than the emulator has: {error}") from None
        self._kernel = cache(lambda name: PtxKernel(ptx(name), card, name or None))
        self._tensors: Mapping[str, Tensor] = {}
        self._errors: list[BaseException] = []
        self._callbacks = [
            self._callback(self._launch, c_char_p, POINTER(c_uint), POINTER(c_void_p)),
            self._callback(cache(lambda name: registers(name.decode())), c_char_p),
            self._callback(self._attribute, c_int),
            self._callback(_unknown, c_char_p),
        ]

    @contextmanager
    def called_with(self, tensors: Mapping[str, Tensor]) -> Iterator[None]:
        """Host code may ignore the status of a launch, so what went wrong is raised here."""
        # The same file is loaded only once, however many of us there are.
        (c_void_p * 4).in_dll(self.library, "ptx_card")[:] = [
            ctypes.cast(callback, c_void_p) for callback in self._callbacks
        ]
        self._tensors, self._errors = tensors, []
        try:
            yield
        finally:
            self._tensors = {}
            if self._errors:
                raise self._errors[0] from None

    def _callback(self, function: Callable[..., int], *types: Any) -> Any:
        def caught(*arguments: object) -> int:
            try:
                return -1 if self._errors else function(*arguments)
            except BaseException as error:
                self._errors.append(error)
                return -1

        return CFUNCTYPE(c_int, *types)(caught)

    def _launch(self, name: bytes, sizes: Sequence[int], arguments: Sequence[int]) -> int:
        grid, block, (shared_bytes, cluster, shared_limit) = sizes[:3], sizes[3:6], sizes[6:9]
        if cluster > 1:
            raise NotEmulated("the emulator does not know clusters of blocks")
        if shared_bytes > shared_limit:
            limit = f"cudaFuncAttributeMaxDynamicSharedMemorySize is {shared_limit}"
            raise KernelFailure(f"a launch asks for {shared_bytes} bytes of shared memory, and the kernel's {limit}")
        kernel = self._kernel(name.decode())
        values = [ctypes.string_at(arguments[n], size) for n, size in enumerate(kernel.parameter_sizes)]
        kernel.launch(grid, block, shared_bytes, values, self._tensors)
        return 0

    def _attribute(self, which: int) -> int:
        gpu = self._gpu
        # The keys are values of cudaDeviceAttr.
        known = {16: gpu.multiprocessors, 75: gpu.capability[0], 76: gpu.capability[1], 97: gpu.shared_bytes}
        if which not in known:
            raise NotEmulated(f"the emulator does not know the device attribute {which}")
        return known[which]


def _unknown(function: bytes) -> int:
    raise NotEmulated(f"the emulator does not know the function {function.decode()}")
