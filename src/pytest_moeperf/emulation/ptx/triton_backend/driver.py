"""A driver for Triton, which compiles as it would for the GPU, and launches on the emulator."""

import gc
import inspect
import math
from collections.abc import Iterator
from functools import cached_property, partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from triton.backends.driver import GPUDriver
from triton.backends.nvidia.driver import CudaDriver, make_tensordesc_arg
from triton.compiler import compiler
from triton.runtime import JITFunction, _allocation, driver
from triton.runtime.cache import get_cache_manager

from ..cards import REGISTERS, Card
from ..gpu import GPU
from ..kernel import PtxKernel
from ..tensor_map import triton_tensor_map
from ..translation.program import LANES
from ..translation.syntax import MOST_THREADS
from .assembler import assembled_by_triton
from .coverage import TritonLines

FLOATS = {"fp16": torch.float16, "bf16": torch.bfloat16, "fp32": torch.float32, "fp64": torch.float64}


def use_triton_driver(card: Card) -> None:
    if isinstance(driver._active, _Driver):
        # A function keeps the target and the kernels of the GPU that it last ran on.
        for function in gc.get_objects():
            if JITFunction in type(function).__mro__:
                function.device_caches.clear()
        # Only newer releases keep this limit.
        if hasattr(compiler, "max_shared_mem"):
            compiler.max_shared_mem.cache_clear()
    driver.set_active(_Driver(card))
    driver._default = driver.active


class _Driver(CudaDriver):  # type: ignore[misc]
    def __init__(self, card: Card) -> None:
        GPUDriver.__init__(self)
        self.utils = _Utilities(card)
        self.launcher_cls = lambda source, metadata: _Launcher(source, metadata, card)


class _Utilities:
    """What Triton's own driver has in C."""

    def __init__(self, card: Card) -> None:
        self._card = card

    def get_device_properties(self, device: int) -> dict[str, int]:
        return {
            "max_shared_mem": self._card.shared_bytes,
            "multiprocessor_count": self._card.multiprocessors,
            "max_num_regs": REGISTERS,
            "warpSize": LANES,
        }

    def load_binary(self, name: str, *_: object) -> tuple[str, str, int, int, int]:
        """The module, the function, its registers and spills, and the most threads of a block."""
        return name, name, 0, 0, MOST_THREADS

    def unload_module(self, module: object) -> None:
        pass

    def set_printf_fifo_size(self, size: int) -> None:
        pass

    fill_tma_descriptor_tiled = staticmethod(triton_tensor_map)
    # This is its name before Triton 3.7.
    fill_tma_descriptor = fill_tma_descriptor_tiled

    def __getattr__(self, name: str) -> object:
        def refuse(*_: object) -> None:
            raise GPU.lacks(f"the emulator does not know {name} of Triton's driver")

        return refuse


class _Launcher:
    def __init__(self, source: Any, metadata: Any, card: Card) -> None:
        self._source, self._signature, self._metadata, self._card = source, source.signature, metadata, card
        # Triton cuts the name of the file to this length.
        self._file_name = f"{source.name[:150]}.ptx"

    @cached_property
    def _kernel(self) -> PtxKernel:
        if self._metadata.num_ctas > 1:
            raise GPU.lacks("the emulator does not know clusters of blocks")
        if not (file := get_cache_manager(self._metadata.hash).get_file(self._file_name)):
            raise GPU.lacks("Triton has kept no PTX in its cache, as happens with TRITON_STORE_BINARY_ONLY")
        ptx = Path(file).read_text()
        kernel = PtxKernel(ptx, self._card)
        kernel.read_resources = partial(assembled_by_triton, ptx, self._metadata)
        kernel.read_source_lines = TritonLines(self._source, self._metadata)
        return kernel

    def __call__(self, x: int, y: int, z: int, stream: int, *rest: Any) -> None:
        """The kernel's own arguments come last."""
        grid, metadata = (x, y, z), self._metadata
        descriptors = iter(getattr(metadata, "tensordesc_meta", None) or ())
        given = zip(self._signature.items(), rest[len(rest) - len(self._signature) :], strict=True)
        parameters = [leaf for (name, kind), value in given for leaf in _leaves(name, kind, value, descriptors)]
        if not math.prod(grid):
            return
        if size := metadata.global_scratch_size * math.prod(grid):
            scratch = _allocation._allocator.get()(size, metadata.global_scratch_align, stream)
            parameters.append(("the scratch memory", "*i8", scratch))
        sizes = self._kernel.parameter_sizes
        arguments = [_bytes(*parameter, size) for parameter, size in zip(parameters, sizes, strict=False)]
        # The remaining parameters are for scratch memory that is not used.
        arguments += map(bytes, sizes[len(parameters) :])
        tensors = {name: value for name, _, value in parameters if isinstance(value, Tensor)}
        self._kernel.launch(grid, (LANES * metadata.num_warps, 1, 1), metadata.shared, arguments, tensors)


def _leaves(name: str, kind: Any, value: Any, descriptors: Iterator[object]) -> Iterator[tuple[str, str, Any]]:
    """The name, the type and the value of each parameter that an argument becomes."""
    if isinstance(kind, tuple):
        for place, (inner_kind, inner_value) in enumerate(zip(kind, value, strict=True)):
            yield from _leaves(f"{name}[{place}]", inner_kind, inner_value, descriptors)
    elif kind.startswith("tensordesc"):
        _require_on_gpu(name, value.base)
        # Newer releases take a third argument, which they do not use.
        unused = [None] * (len(inspect.signature(make_tensordesc_arg).parameters) - 2)
        yield from ((name, "", part) for part in make_tensordesc_arg(value, next(descriptors, None), *unused))
    elif kind != "constexpr":
        yield name, kind, value


def _require_on_gpu(name: str, tensor: Any) -> None:
    is_on_cpu = getattr(getattr(tensor, "device", None), "type", None) == "cpu"
    if is_on_cpu and tensor.data_ptr() and not (isinstance(tensor, Tensor) and tensor.is_pinned()):
        raise ValueError(f"the argument `{name}` is on the CPU, where a kernel cannot reach it; move it with .cuda()")


def _bytes(name: str, kind: str, value: Any, size: int) -> bytes:
    if isinstance(value, bytes):
        return value
    if kind in FLOATS:
        return bytes(torch.tensor([value], dtype=FLOATS[kind], device="cpu").view(torch.uint8).tolist())
    if hasattr(value, "data_ptr"):
        _require_on_gpu(name, value)
        value = value.data_ptr()
    return int((value or 0) % 256**size).to_bytes(size, "little")
