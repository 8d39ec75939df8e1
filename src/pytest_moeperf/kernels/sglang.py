"""SGLang's Marlin MoE kernels, compiled on first use (JIT) or shipped compiled (AOT)."""

import sys
from collections.abc import Callable, Sequence
from functools import cache
from importlib import import_module
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor

from ..hardware import Needs
from ..ops.case import Case
from .marlin_base import TYPE_IDS, Marlin, MarlinGemm, MarlinLayer
from .spec import KernelSpec

# Since 0.5.17, and from 0.5.10 until then.
JIT_MODULES = ("sglang.kernels.ops.moe.moe_wna16_marlin", "sglang.jit_kernel.moe_wna16_marlin")
# The compiled kernel that aligns slots has a thread for each expert, in one block.
AOT_ALIGNED_EXPERTS = 1024


@cache
def jit_gemm() -> Callable[..., object] | None:
    for name in JIT_MODULES:
        try:
            module = import_module(name)
        except ModuleNotFoundError as error:
            if not f"{name}.".startswith(f"{error.name}."):
                raise
        else:
            _provide_scalar_types()
            return module.moe_wna16_marlin_gemm  # type: ignore[no-any-return]
    return None


def _provide_scalar_types() -> None:
    """At group size 32 the wrapper imports all of sgl_kernel, which is tied to one torch, to ask if weights are FP8."""
    try:
        import_module("sgl_kernel.scalar_type")
    except ImportError:
        stand_in: Any = SimpleNamespace(scalar_types=SimpleNamespace(float8_e4m3fn=None))
        sys.modules["sgl_kernel.scalar_type"] = stand_in


@cache
def jit_align() -> Callable[..., object] | None:
    """Older releases take this kernel from sgl_kernel, which is tied to one torch."""
    name = "sglang.kernels.ops.moe.moe_align"
    try:
        return import_module(name).moe_align_block_size  # type: ignore[no-any-return]
    except ModuleNotFoundError as error:
        if not f"{name}.".startswith(f"{error.name}."):
            raise
    return None


def _align_with(kernel: Callable[..., object], ids: Tensor, experts: int, block: int, blocks: Sequence[Tensor]) -> None:
    """The kernel counts one more expert, for ids of -1, and is asked to write the padding."""
    kernel(ids, experts + 1, block, *blocks, True)


class _Jit(Marlin):
    name = "sglang.marlin_jit"
    hardware = Needs("cuda")
    compiles = True
    requires = "sglang"
    install = "pip install sglang==1.0.1 (it compiles with nvcc)"

    def gemm(self) -> Callable[..., object]:
        gemm = jit_gemm()
        assert gemm is not None
        return gemm

    def align(self, ids: Tensor, experts: int, block: int, blocks: Sequence[Tensor]) -> None:
        if kernel := jit_align():
            _align_with(kernel, ids, experts, block, blocks)
        else:
            super().align(ids, experts, block, blocks)

    def unsupported(self, case: Case) -> str | None:
        return super().unsupported(case) if jit_gemm() else f"sglang {self.version()} has no JIT Marlin; 0.5.10 has"


class _Aot(Marlin):
    name = "sglang.marlin_aot"
    hardware = Needs("cuda")
    requires = "sgl_kernel"
    system_libraries = ("libnuma.so.1",)
    install = "pip install sgl-kernel==0.3.21 torch==2.9.1 in an environment of its own, and name it in --moe-python"

    def gemm(self) -> Callable[..., object]:
        gemm: Callable[..., object] = torch.ops.sgl_kernel.moe_wna16_marlin_gemm.default
        return gemm

    def align(self, ids: Tensor, experts: int, block: int, blocks: Sequence[Tensor]) -> None:
        if experts < AOT_ALIGNED_EXPERTS:
            _align_with(torch.ops.sgl_kernel.moe_align_block_size.default, ids, experts, block, blocks)
        else:
            super().align(ids, experts, block, blocks)

    def weight_type(self, bits: int) -> object:
        return TYPE_IDS[bits]

    def unsupported(self, case: Case) -> str | None:
        if not hasattr(torch.ops.sgl_kernel, "moe_wna16_marlin_gemm"):
            return f"sgl_kernel {self.version()} has no compiled Marlin; {self.install}"
        if not case.tokens:
            return "the compiled Marlin refuses an empty batch"
        return super().unsupported(case)


class JitGemm(_Jit, MarlinGemm):
    pass


class JitLayer(_Jit, MarlinLayer):
    pass


class AotGemm(_Aot, MarlinGemm):
    twin = _Jit.name


class AotLayer(_Aot, MarlinLayer):
    twin = _Jit.name


KERNELS = [*map(KernelSpec, (JitGemm, AotGemm, JitLayer, AotLayer))]
