"""SGLang's Marlin MoE kernels, compiled on first use (JIT) or shipped compiled (AOT)."""

import inspect
import math
from collections.abc import Sequence
from functools import cache, partial
from typing import Any

import torch
from torch import Tensor

from pytest_moeperf import Call, Case, LayerBatch, LayerWeights, Needs

from ..shared.marlin import TYPE_IDS, Marlin, MarlinGemm, MarlinLayer
from .imports import marlin_layer, module_if_there, provide_sgl_kernel
from .jit import SglangJit

# Since 0.5.17, and from 0.5.10 until then.
JIT_MODULES = ("sglang.kernels.ops.moe.moe_wna16_marlin", "sglang.jit_kernel.moe_wna16_marlin")
# The compiled kernel that aligns slots has a thread for each expert, in one block.
AOT_ALIGNED_EXPERTS = 1024
ACTIVATIONS = {"silu": "silu", "gelu": "gelu", "gelu_tanh": "gelu_tanh", "relu2": "relu2", "soft_caps": "situ"}
ACTIVATIONS |= dict.fromkeys(("swiglu_oai", "clamped_silu"), "silu")


@cache
def jit_gemm() -> Any:
    module = next(filter(None, map(module_if_there, JIT_MODULES)), None)
    return module.moe_wna16_marlin_gemm if module else None


class _Jit(SglangJit, Marlin):
    name = "sglang.marlin_jit"

    def gemm(self) -> Any:
        provide_sgl_kernel(may_be_real=not self.on_emulator)
        return jit_gemm()

    def unsupported(self, case: Case) -> str | None:
        return super().unsupported(case) if jit_gemm() else f"sglang {self.version()} has no JIT Marlin; 0.5.10 has"


class _Aot(Marlin):
    name = "sglang.marlin_aot"
    twin = _Jit.name
    hardware = Needs("cuda")
    requires = "sgl_kernel"
    system_libraries = ("libnuma.so.1",)
    install = "pip install sgl-kernel==0.3.21 torch==2.9.1 in an environment of its own, and name it in --moe-python"

    def gemm(self) -> Any:
        return torch.ops.sgl_kernel.moe_wna16_marlin_gemm.default

    def align(self, ids: Tensor, experts: int, block: int, blocks: Sequence[Tensor]) -> None:
        if experts < AOT_ALIGNED_EXPERTS:
            # The kernel counts one more expert, for ids of -1, and is asked to write the padding.
            torch.ops.sgl_kernel.moe_align_block_size.default(ids, experts + 1, block, *blocks, True)
        else:
            super().align(ids, experts, block, blocks)

    def weight_type(self, bits: int) -> object:
        return TYPE_IDS[bits]

    def why_missing(self) -> str | None:
        """kt-kernel's wheel brings an `sgl_kernel` that has no kernels."""
        if self.on_emulator:
            return "it ships compiled, so the emulator gets no PTX of it"
        has_marlin = hasattr(torch.ops.sgl_kernel, "moe_wna16_marlin_gemm")
        return None if has_marlin else "the sgl_kernel that is installed has no compiled Marlin"

    def unsupported(self, case: Case) -> str | None:
        return super().unsupported(case) if case.tokens else "the compiled Marlin refuses an empty batch"


class JitGemm(_Jit, MarlinGemm):
    features = ("skipped_ids",)


class JitLayer(_Jit, MarlinLayer):
    """SGLang's own function for the layer, with the alignment, the activation and the reduction that serving has."""

    features = ("expert_map", "skipped_ids", "expert_parallel", *list(ACTIVATIONS)[1:], "biases", "weights_on_input")

    def why_missing(self) -> str | None:
        provide_sgl_kernel(may_be_real=not self.on_emulator)
        try:
            is_known = "apply_router_weight_on_input" in inspect.signature(marlin_layer()).parameters
        except ModuleNotFoundError as error:
            return f"SGLang's Marlin layer needs {error.name}"
        return None if is_known else f"the Marlin layer of sglang {self.version()} takes other arguments"

    def unsupported(self, case: Case) -> str | None:
        if case.description.biases and case.description.weights_on_input:
            return "it refuses biases together with routing weights on the input"
        return super().unsupported(case)

    def load(self, weights: LayerWeights) -> None:
        super().load(weights)
        # The experts are packed in the order of their ids. An id of -1 reaches the entry that is added at the end.
        is_own = torch.nn.functional.pad(weights.expert_map >= 0, (0, 1))
        self.local_ids = (is_own.cumsum(0) * is_own - 1).to(self.device, torch.int32)

    def bind(self, batch: LayerBatch) -> Call:
        layer, inward, down = self.layer, self.gate_up, self.down
        gate = {"swiglu_oai": layer.alpha, "soft_caps": layer.limit or math.inf}.get(layer.activation)
        limit = layer.up_limit if layer.activation == "soft_caps" else layer.limit
        settings = {
            "activation": ACTIVATIONS[layer.activation],
            "is_gated": layer.gated,
            "gemm1_alpha": gate,
            "clamp_limit": limit or (math.inf if layer.activation == "swiglu_oai" else None),
            "apply_router_weight_on_input": layer.weights_on_input,
            "w1_bias": inward.bias,
            "w2_bias": down.bias,
        }
        # Of the router's scores, it looks only at how many there are.
        tensors = (inward.codes, down.codes, inward.scales, down.scales, batch.ids, batch.routing_weights)
        run = partial(marlin_layer(), batch.x, *tensors, workspace=self.workspace, num_bits=down.bits, **settings)
        if (experts := len(self.local_ids) - 1) == len(down.codes):
            return partial(run, batch.ids)
        # SGLang's dispatcher translates the ids. The map only tells the layer that it is one rank of several.
        return lambda: run(self.local_ids[batch.ids], global_num_experts=experts, expert_map=self.local_ids[:-1])


class AotGemm(_Aot, MarlinGemm):
    pass


class AotLayer(_Aot, MarlinLayer):
    pass
