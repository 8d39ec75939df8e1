"""vLLM's Triton `fused_moe`."""

import os
from collections.abc import Mapping, Sequence
from dataclasses import replace
from importlib import import_module
from importlib.util import find_spec
from typing import Any, ClassVar

import torch
from torch import Tensor

from pytest_moeperf import (
    MAX_PARTIAL_SUMS,
    Arithmetic,
    Case,
    LayerDescription,
    LayerWeights,
    RoutedBatch,
    ptx,
    why_unusable,
)

from ..shared.gpt_oss import why_not_gpt_oss
from ..shared.triton import Triton, TritonGemm, TritonLayer
from .emulated import MOST_ALIGNED_EXPERTS, emulate_vllm
from .library import is_built_for_gpus

PACKAGE = "vllm.model_executor.layers.fused_moe"
ACTIVATIONS = {"silu": "silu", "gelu": "gelu", "gelu_tanh": "gelu_tanh", "swiglu_oai": "swigluoai"}
ACTIVATIONS |= {"relu2": "relu2_no_mul", "ungated_gelu": "gelu_no_mul"}
# On a GPU, at up to so many slots for each expert, an int4 layer goes to a CUDA kernel. That adds slices of K in bf16.
FEW_SLOTS, SLICE = 6, 128
BATCH_INVARIANT = "VLLM_BATCH_INVARIANT"
_users_batch_invariance = os.environ.get(BATCH_INVARIANT, "0")


class _Vllm(Triton):
    name, package, config_module = "vllm.triton", "vllm", PACKAGE
    config_extras: ClassVar = {"SPLIT_K": 1}
    name_of_dtypes = "_get_config_dtype_str"
    install = "pip install vllm==0.35.0"

    def use_emulator(self, card: ptx.Card) -> None:
        if is_built_for_gpus() and find_spec("triton"):
            emulate_vllm()

    def why_missing(self) -> str | None:
        return "vllm is installed for CPUs, without Triton" if is_built_for_gpus() is False else super().why_missing()

    def library(self) -> Any:
        return import_module(f"{PACKAGE}.fused_moe")

    def apply_switch(self) -> None:
        os.environ[BATCH_INVARIANT] = "1" if self.switch == BATCH_INVARIANT else _users_batch_invariance


class Gemm(_Vllm, TritonGemm):
    def unsupported(self, case: Case) -> str | None:
        if case.format == "fp8_block" and case.hidden % (case.group or 128):
            return "it quantizes activations only in whole groups"
        return super().unsupported(case)

    def matmul(self, batch: RoutedBatch, blocks: Sequence[Tensor], config: dict[str, int], dtype: object) -> None:
        library, matrices, x, x_scales = self.library(), self.matrices, batch.x.contiguous(), None
        tensors = (matrices.codes, batch.out.unflatten(0, batch.ids.shape))
        routing = (batch.routing_weights.contiguous(), *blocks, batch.multiply, batch.ids.shape[1], config, dtype)
        if matrices.is_int4:
            how = (False, True, matrices.block_shape)
            library.invoke_fused_moe_wna16_triton_kernel(x, *tensors, matrices.scales, None, *routing, *how)
            return
        if matrices.is_fp8:
            x, x_scales = library.moe_kernel_quantize_input(x, None, matrices.codes.dtype, False, matrices.block_shape)
        library.invoke_fused_moe_triton_kernel(x, *tensors, x_scales, matrices.scales, *routing, **matrices.flags)


class Layer(_Vllm, TritonLayer):
    features = ("expert_map", "expert_parallel", *list(ACTIVATIONS)[1:], "biases", "weights_on_input")
    switches = (BATCH_INVARIANT,)

    @classmethod
    def arithmetic_for(cls, case: Case) -> Arithmetic:
        arithmetic = super().arithmetic_for(case)
        if case.format != "int4" or case.tokens * case.top_k > FEW_SLOTS * case.experts or why_unusable("cuda"):
            return arithmetic
        return replace(arithmetic, partial_sums=min(-(-max(case.hidden, case.intermediate) // SLICE), MAX_PARTIAL_SUMS))

    def unsupported(self, case: Case) -> str | None:
        # With few slots, and neither int4 nor a map, each slot is a block and nothing is aligned.
        is_aligned = case.format == "int4" or case.expert_map or 4 * case.tokens * case.top_k > case.experts
        if is_aligned and case.experts > MOST_ALIGNED_EXPERTS:
            return f"its alignment takes at most {MOST_ALIGNED_EXPERTS} experts"
        return why_not_gpt_oss(case) or super().unsupported(case)

    def load(self, weights: LayerWeights) -> None:
        super().load(weights)
        # A server on one rank gives no map. With one, the layer takes a slower path.
        if not torch.equal(places := weights.expert_map, torch.arange(weights.experts)):
            self.arguments |= {"global_num_experts": len(places), "expert_map": places.to(self.device, torch.int32)}

    def layer_arguments(self, layer: LayerDescription) -> Mapping[str, object]:
        return {"activation": ACTIVATIONS[layer.activation], "w1_bias": self.inward.bias, "w2_bias": self.down.bias}
