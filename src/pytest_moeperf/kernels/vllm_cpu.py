"""vLLM's own layer for CPUs. Only its compiled operators are loaded, so none of vLLM's dependencies is needed."""

import platform
import runpy
from functools import cache
from importlib.util import find_spec
from pathlib import Path
from typing import Any, ClassVar

import torch

from ..hardware import cpu_flags
from ..memory import Memory
from ..ops.case import Case
from ..ops.layer import LayerBatch
from ..ops.weights import LayerWeights
from .base import Call, Kernel
from .spec import KernelSpec
from .staging import bind_dense

# The flag that each of its x86-64 builds needs, widest first, with the build's name and its file.
X86_BUILDS = {"avx512_bf16": ("avx512_bf16", "_C"), "avx512f": ("avx512", "_C_AVX512"), "avx2": ("avx2", "_C_AVX2")}


def _folder() -> Path | None:
    return Path(found.origin).parent if (found := find_spec("vllm")) and found.origin else None


def _build_and_file() -> tuple[str, Path]:
    build, stem = next((each for flag, each in X86_BUILDS.items() if flag in cpu_flags()), ("neon", "_C"))
    return build, Path(_folder() or "", f"{stem}.abi3.so")


@cache
def _operators() -> Any:
    torch.ops.load_library(str(_build_and_file()[1]))
    return torch.ops._C


class VllmCpu(Kernel):
    name = "vllm.cpu"
    formats = ("fp32", "fp16", "bf16")
    input_dtypes: ClassVar = {"ids": torch.int32}
    install = "vLLM's own CPU wheel, for this torch (docs.vllm.ai, under Installation)"

    def why_missing(self) -> str | None:
        if (folder := _folder()) is None:
            return "vllm is not installed"
        # Only its builds for GPUs have a separate library of MoE kernels.
        if any(folder.glob("_moe_C*")) or not _build_and_file()[1].exists():
            return "the installed vllm is not built for this CPU"
        return None if hasattr(_operators(), "cpu_fused_moe") else f"vllm {self.version()} has no cpu_fused_moe"

    def library_files(self) -> tuple[str, ...]:
        return (str(_build_and_file()[1]),)

    def version(self) -> str:
        return str(runpy.run_path(str(Path(_folder() or "", "_version.py")))["__version__"])

    def build(self) -> str:
        return "amx" if torch.cpu._is_amx_tile_supported() and torch.cpu._init_amx() else _build_and_file()[0]

    def isa(self, case: Case, call: Call) -> str:
        return "amx" if self._method == "amx" else _build_and_file()[0]

    def unsupported(self, case: Case) -> str | None:
        if not case.tokens:
            return "it refuses an empty batch"
        return "it needs widths in multiples of 32" if case.hidden % 32 or case.intermediate % 32 else None

    @classmethod
    def memory(cls, case: Case, weight_bytes: int) -> Memory:
        activations = 8 * case.tokens * case.top_k * (case.hidden + case.intermediate)
        return Memory(copy=weight_bytes, scratch=weight_bytes + activations, keeps_source=False)

    def load(self, weights: LayerWeights) -> None:
        on_tiles = weights.gate.data.dtype == torch.bfloat16 and self.build() == "amx"
        self._method = "amx" if on_tiles else "neon" if platform.machine() == "aarch64" else "vec"
        plain = (torch.cat([weights.gate.data, weights.up.data], 1), weights.down.data)
        self._packed = [torch.empty(each.shape, dtype=each.dtype) for each in plain]
        for source, target in zip(plain, self._packed, strict=True):
            _operators().prepack_moe_weight(source, target, self._method)

    def bind(self, batch: LayerBatch) -> Call:
        return bind_dense(batch, self._bound)

    def _bound(self, batch: LayerBatch) -> Call:
        layer, routing = _operators().cpu_fused_moe.default, (batch.routing_weights, batch.ids)
        return lambda: layer(batch.out, batch.x, *self._packed, None, None, *routing, False, "silu", self._method)


KERNELS = [KernelSpec(VllmCpu)]
