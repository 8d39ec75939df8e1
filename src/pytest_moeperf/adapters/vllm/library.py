"""vLLM's compiled operators for CPUs. Only they are loaded, so none of vLLM's dependencies is needed."""

import os
import runpy
from collections.abc import Callable, Mapping, Sequence
from functools import cache, partial
from importlib.util import find_spec
from pathlib import Path
from typing import Any, ClassVar

import torch

from pytest_moeperf import Call, Case, Kernel, LayerBatch, LayerDescription, Memory, bind_dense, cores_of, cpu_flags

from ..shared.gpt_oss import why_not_gpt_oss

# The flag that each of its x86-64 builds needs, widest first, with the build's name and its file.
X86_BUILDS = {"avx512_bf16": ("avx512_bf16", "_C"), "avx512f": ("avx512", "_C_AVX512"), "avx2": ("avx2", "_C_AVX2")}


def _folder() -> Path | None:
    return Path(spec.origin).parent if (spec := find_spec("vllm")) and spec.origin else None


def is_built_for_gpus() -> bool | None:
    """Only those builds have a separate library of MoE kernels. Returns None if there is no vLLM at all."""
    return any(folder.glob("_moe_C*")) if (folder := _folder()) else None


def _build_and_file() -> tuple[str, Path]:
    build, stem = next((names for flag, names in X86_BUILDS.items() if flag in cpu_flags()), ("neon", "_C"))
    return build, Path(_folder() or "", f"{stem}.abi3.so")


@cache
def operators() -> Any:
    torch.ops.load_library(str(_build_and_file()[1]))
    return torch.ops._C


class ServedByVllm(Kernel):
    def server_environment(self) -> Mapping[str, str]:
        """vLLM gives each thread a core, and preloads the tcmalloc of its own wheel, if that has one."""
        preloaded, torch_folder = os.environ.get("LD_PRELOAD", ""), Path(torch.__file__).parent
        malloc = sorted(folder.glob("libs/libtcmalloc*.so*"))[-1:] if (folder := _folder()) else []
        # A second copy of OpenMP would find the main thread pinned already, and keep all of its threads on that core.
        openmp = [*torch_folder.parent.glob("torch.libs/libgomp*.so*"), *torch_folder.glob("lib/libgomp*.so*")][:1]
        files = [*malloc * ("libtcmalloc" not in preloaded), preloaded, *openmp * ("omp" not in preloaded)]
        variables = {"LD_PRELOAD": ":".join(map(str, filter(None, files)))}
        in_turn = sorted((place, core) for node in {*self.numa_nodes} for place, core in enumerate(cores_of(node)))
        if len(in_turn) >= self.threads:
            places = ",".join(f"{{{core}}}" for _, core in in_turn[: self.threads])
            variables |= {"OMP_PLACES": places, "OMP_PROC_BIND": "true"}
        return variables


class VllmOperator(ServedByVllm):
    operator: ClassVar[str]
    input_dtypes: ClassVar = {"ids": torch.int32}
    install = "vLLM's own CPU wheel, for this torch (docs.vllm.ai, under Installation)"
    amx_cpu_flags = ("avx512_bf16", "avx512_vnni")
    optional = True

    def bound(self, batch: LayerBatch) -> Call:
        """The call on a dense batch."""
        raise NotImplementedError

    @property
    def vector_isa(self) -> str:
        return _build_and_file()[0]

    def why_missing(self) -> str | None:
        if _folder() is None:
            return "vllm is not installed"
        if is_built_for_gpus() or not _build_and_file()[1].exists():
            return "the installed vllm is not built for this CPU"
        return None if hasattr(operators(), self.operator) else f"vllm {self.version()} has no {self.operator}"

    def library_files(self) -> tuple[str, ...]:
        return (str(_build_and_file()[1]),)

    def version(self) -> str:
        return str(runpy.run_path(str(Path(_folder() or "", "_version.py")))["__version__"])

    def build(self) -> str:
        return "amx" if torch.cpu._is_amx_tile_supported() and torch.cpu._init_amx() else self.vector_isa

    def unsupported(self, case: Case) -> str | None:
        if not case.tokens:
            return "it refuses an empty batch"
        return "it needs widths in multiples of 32" if case.hidden % 32 or case.intermediate % 32 else None

    @classmethod
    def memory(cls, case: Case, weight_bytes: int) -> Memory:
        activations = 8 * case.tokens * case.top_k * (case.hidden + case.intermediate)
        return Memory(copy=weight_bytes, scratch=weight_bytes + activations, keeps_source=False)

    def bind(self, batch: LayerBatch) -> Call:
        return bind_dense(batch, self.bound)


ACTIVATIONS = {"silu": "silu", "gelu": "gelu", "gelu_tanh": "gelu_tanh", "swiglu_oai": "swigluoai"}
"""vLLM's names for those that its layer for CPUs has. zentorch takes the same arguments."""
FEATURES = (*list(ACTIVATIONS)[1:], "biases", "weights_on_input")


def why_not_this_layer(case: Case) -> str | None:
    if case.description.weights_on_input and case.top_k > 1:
        return "it takes routing weights on the input only with a top-k of 1"
    return why_not_gpt_oss(case)


def layer_call(
    operator: Callable[..., object],
    batch: LayerBatch,
    layer: LayerDescription,
    weights: Sequence[object],
    *rest: object,
) -> Call:
    """`weights` are the two matrices and their biases. The caller weights the input, as in vLLM."""
    x, mix, how = batch.x, batch.routing_weights, (layer.weights_on_input, ACTIVATIONS[layer.activation], *rest)
    if not layer.weights_on_input:
        return partial(operator, batch.out, x, *weights, mix, batch.ids, *how)
    # It then overwrites the routing weights that it is given.
    spare = torch.ones_like(mix)
    return lambda: operator(batch.out, (x * mix).to(x.dtype), *weights, spare, batch.ids, *how)
