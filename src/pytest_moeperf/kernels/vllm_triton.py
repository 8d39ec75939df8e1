"""vLLM's Triton `fused_moe`."""

from collections.abc import Mapping, Sequence
from contextlib import AbstractContextManager
from functools import cache
from importlib import import_module
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor

from ..ops.case import Case
from ..ops.forward import LayerDescription
from ..ops.routed_gemm import RoutedBatch
from .spec import KernelSpec
from .stacking import why_not_gpt_oss
from .triton_base import Stacked, Triton, TritonGemm, TritonLayer, aligned_by_torch
from .vllm_library import is_built_for_gpus

PACKAGE = "vllm.model_executor.layers.fused_moe"
ACTIVATIONS = {"silu": "silu", "gelu": "gelu", "gelu_tanh": "gelu_tanh", "swiglu_oai": "swigluoai"}
ACTIVATIONS |= {"relu2": "relu2_no_mul", "ungated_gelu": "gelu_no_mul"}


@cache
def _library(interpreted: bool) -> Any:
    module: Any = import_module(f"{PACKAGE}.fused_moe")
    if interpreted:
        # The steps around the two products are CUDA kernels, so torch stands in for them.
        module.moe_align_block_size, module.apply_moe_activation = aligned_by_torch, _activate
        module.ops = SimpleNamespace(moe_sum=lambda slots, out: torch.sum(slots, 1, out=out))
    return module


def _activate(activation: Any, out: Tensor, both: Tensor) -> None:
    layer = LayerDescription(next(ours for ours, its in ACTIVATIONS.items() if its == activation.value), limit=7)
    halves = (both[:, ::2], both[:, 1::2]) if layer.activation == "swiglu_oai" else both.chunk(1 + layer.gated, 1)
    out.copy_(layer.activate(halves[0], halves[-1]))


class _Vllm(Triton):
    name, package = "vllm.triton", "vllm"
    install = "pip install vllm==0.35.0"

    def why_missing(self) -> str | None:
        return "vllm is installed for CPUs, without Triton" if is_built_for_gpus() is False else super().why_missing()

    def library(self) -> Any:
        return _library(self.interpreted())

    def overriding(self, config: dict[str, int]) -> AbstractContextManager[object]:
        return import_module(PACKAGE).override_config(config | {"SPLIT_K": 1})  # type: ignore[no-any-return]

    def chosen_config(self, matrices: Stacked, x: Tensor, top_k: int) -> dict[str, int]:
        library, (experts, rows, _), k = self.library(), matrices.codes.shape, x.shape[1]
        kind = library._get_config_dtype_str(x.dtype, use_fp8_w8a8=matrices.is_fp8, use_int4_w4a16=matrices.is_int4)
        # It looks a layer up, so the product is given as that of gate and up.
        down = (experts, k, rows // (4 if matrices.is_int4 else 2))
        return dict(
            library.try_get_optimal_moe_config(matrices.codes.shape, down, top_k, kind, len(x), matrices.block_shape)
        )

    def product(
        self, matrices: Stacked, batch: RoutedBatch, blocks: Sequence[Tensor], config: dict[str, int], dtype: object
    ) -> None:
        library, x, x_scales = self.library(), batch.x.contiguous(), None
        tensors = (matrices.codes, batch.out.unflatten(0, batch.ids.shape))
        routing = (batch.routing_weights.contiguous(), *blocks, batch.multiply, batch.ids.shape[1], config, dtype)
        if matrices.is_int4:
            how = (False, True, matrices.block_shape)
            library.invoke_fused_moe_wna16_triton_kernel(x, *tensors, matrices.scales, None, *routing, *how)
            return
        if matrices.is_fp8:
            x, x_scales = library.moe_kernel_quantize_input(x, None, matrices.codes.dtype, False, matrices.block_shape)
        library.invoke_fused_moe_triton_kernel(x, *tensors, x_scales, matrices.scales, *routing, **matrices.flags)


class Gemm(_Vllm, TritonGemm):
    pass


class Layer(_Vllm, TritonLayer):
    features = (*list(ACTIVATIONS)[1:], "biases", "weights_on_input")

    def unsupported(self, case: Case) -> str | None:
        return why_not_gpt_oss(case) or super().unsupported(case)

    def layer_arguments(self, layer: LayerDescription) -> Mapping[str, object]:
        return {"activation": ACTIVATIONS[layer.activation], "w1_bias": self.inward.bias, "w2_bias": self.down.bias}


KERNELS = [KernelSpec(Gemm), KernelSpec(Layer)]
