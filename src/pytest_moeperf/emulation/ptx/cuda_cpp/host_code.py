"""A library's compiled host code, which launches its kernels on the emulator."""

import ctypes
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from ctypes import POINTER, c_char_p, c_int, c_uint, c_void_p
from pathlib import Path

from torch import Tensor

from ....core.errors import NotEmulated
from ..cards import Card
from ..gpu import GPU
from .device_code import DeviceCode, attribute
from .runtime import RUNTIME, callback, refuse


class LinkedCode:
    """A shared library that `Compiler` has linked to our CUDA runtime. `library` is its `ctypes.CDLL`."""

    def __init__(self, path: Path, card: Card) -> None:
        try:
            self.library, self._card = ctypes.CDLL(str(path)), card
        except OSError as error:
            raise NotEmulated(f"the host code needs more than the emulator has: {error}") from None

    @contextmanager
    def called_with(self, tensors: Mapping[str, Tensor]) -> Iterator[None]:
        """Within it, kernels may also touch these tensors. What went wrong is raised at its end."""
        RUNTIME.card, RUNTIME.tensors = self._card, tensors
        try:
            yield
        finally:
            RUNTIME.tensors = {}
            GPU.synchronize()


class HostCode(LinkedCode):
    """A shared library with a runtime of its own. The two functions take the name of a kernel.

    `called_with` fills the library's `ptx_card` with four functions, each of which returns a negative number if it
    failed: `launch(name, sizes, arguments)`, `registers(name)`, `attribute(which)` and `unknown(function)`. The nine
    sizes are the grid, the block, the shared bytes, the blocks of a cluster, and the limit of shared bytes.
    """

    def __init__(self, path: Path, card: Card, ptx: Callable[[str], str], registers: Callable[[str], int]) -> None:
        super().__init__(path, card)
        self._code = DeviceCode(card, ptx, registers)
        self._callbacks = [
            callback(self._launch, c_char_p, POINTER(c_uint), POINTER(c_void_p)),
            callback(lambda name: self._code.registers(name.decode()), c_char_p),
            callback(lambda which: attribute(card, which), c_int),
            callback(refuse, c_char_p),
        ]

    @contextmanager
    def called_with(self, tensors: Mapping[str, Tensor]) -> Iterator[None]:
        # The same file is loaded only once, however many of us there are.
        table = (c_void_p * len(self._callbacks)).in_dll(self.library, "ptx_card")
        table[:] = [ctypes.cast(function, c_void_p) for function in self._callbacks]
        with super().called_with(tensors):
            yield

    def _launch(self, name: bytes, sizes: Sequence[int], arguments: Sequence[int]) -> None:
        if not GPU.error:
            self._code.launch(name.decode(), sizes, arguments, RUNTIME.tensors)
