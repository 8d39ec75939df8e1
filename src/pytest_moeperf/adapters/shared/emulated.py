"""Triton compiles as it would for the GPU, and its kernels are launched on the emulator."""

import os
import struct
from functools import cache
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor

from pytest_moeperf import ptx


@cache
def emulate_triton(gpu: ptx.Card) -> None:
    # Some steps around the kernels would be compiled for the CPU, which takes long and proves nothing.
    os.environ["TORCHDYNAMO_DISABLE"] = "1"
    from triton.backends.compiler import GPUTarget
    from triton.compiler import CompiledKernel
    from triton.runtime import driver

    def load(compiled: Any) -> None:
        compiled._run = compiled._run or _Launcher(compiled, gpu)

    target = GPUTarget("cuda", 10 * gpu.capability[0] + gpu.capability[1], ptx.LANES)
    answers = {"get_current_device": 0, "get_current_stream": 0, "get_current_target": target}
    driver.set_active(SimpleNamespace(**{name: lambda *_, answer=answer: answer for name, answer in answers.items()}))
    CompiledKernel._init_handles = load


def scaled_fp8_quant(x: Tensor, scale: Tensor | None, *, use_per_token_if_dynamic: bool) -> tuple[Tensor, Tensor]:
    """Both libraries have this as a compiled CUDA kernel. The adapters ask it only for a scale per tensor."""
    top = torch.finfo(torch.float8_e4m3fn).max
    if scale is None:
        # Like CUDA's fmaxf, it passes over a NaN.
        scale = (x.float().abs().nan_to_num(0).max() / top).clamp(min=torch.finfo(torch.float32).tiny)[None]
    return (x.float() / scale).clamp(-top, top).to(torch.float8_e4m3fn), scale


class _Launcher:
    def __init__(self, compiled: Any, gpu: ptx.Card) -> None:
        self._kernel, self._signature = ptx.PtxKernel(compiled.asm["ptx"], gpu), compiled.src.signature
        self._block, self._shared_bytes = (ptx.LANES * compiled.metadata.num_warps, 1, 1), compiled.metadata.shared
        if compiled.metadata.global_scratch_size or compiled.metadata.num_ctas > 1:
            raise ptx.NotEmulated(f"{compiled.name} takes clusters of blocks, or scratch memory from Triton")

    def __call__(self, x: int, y: int, z: int, *rest: Any) -> None:
        """The kernel's own arguments come last. It also has parameters for scratch memory, which it does not use."""
        named = zip(self._signature.items(), rest[-len(self._signature) :], strict=True)
        given = [(name, kind, value) for (name, kind), value in named if kind != "constexpr"]
        sizes = self._kernel.parameter_sizes
        values = [_bytes(kind, value, size) for (_, kind, value), size in zip(given, sizes, strict=False)]
        values += map(bytes, sizes[len(given) :])
        tensors = {name: value for name, _, value in given if isinstance(value, Tensor)}
        if x * y * z:
            self._kernel.launch((x, y, z), self._block, self._shared_bytes, values, tensors)


def _bytes(kind: object, value: Any, size: int) -> bytes:
    if kind == "fp32":
        return struct.pack("f", value)
    if not isinstance(value, Tensor | int):
        raise ptx.NotEmulated(f"the emulator does not know Triton's arguments of type {kind}")
    return int((value.data_ptr() if isinstance(value, Tensor) else value) % 256**size).to_bytes(size, "little")
