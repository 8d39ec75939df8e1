"""SGLang's Triton `fused_moe`."""

from collections.abc import Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from functools import cache
from importlib import import_module
from types import SimpleNamespace
from typing import Any

from torch import Tensor

from ..ops.forward import LayerDescription
from ..ops.routed_gemm import RoutedBatch
from .spec import KernelSpec
from .triton_base import Stacked, Triton, TritonGemm, TritonLayer, aligned_by_torch

PACKAGE = "sglang.srt.layers.moe.moe_runner.triton_utils"
ACTIVATIONS = {"silu": "silu", "gelu": "gelu", "gelu_tanh": "gelu_tanh", "relu2": "relu2", "ungated_gelu": "gelu"}
ACTIVATIONS |= dict.fromkeys(("swiglu_oai", "silu_then_clamp"), "silu")
SETTINGS = SimpleNamespace(
    deterministic=SimpleNamespace(enable_deterministic_inference=False),
    moe=SimpleNamespace(enable_fused_moe_sum_all_reduce=False),
)


@cache
def _library(interpreted: bool) -> Any:
    module: Any = import_module(f"{PACKAGE}.fused_moe")
    # Its functions ask a server for these settings, and starting one would import all of SGLang's models.
    module.get_exec = import_module(f"{PACKAGE}.fused_moe_triton_config").get_exec = lambda: SETTINGS  # type: ignore[attr-defined]
    module.get_parallel, module.is_allocation_symmetric = lambda: SimpleNamespace(tp_group=None), lambda: False
    module.use_symmetric_memory = lambda *_, **__: nullcontext()
    if interpreted:
        # Off a GPU it would borrow the CUDA kernels of a vLLM that lies beside it, instead of using torch and Triton.
        module.moe_align_block_size, module._has_vllm_ops = aligned_by_torch, False
        # At top 1 the output is written directly. Only its branch for no GPU then sums an unwritten buffer over it.
        add_up = module.moe_sum_reduce_triton
        module.moe_sum_reduce_triton = lambda slots, *rest: add_up(slots, *rest) if slots.shape[1] > 1 else None
    return module


class _Sglang(Triton):
    name, package = "sglang.triton", "sglang"
    install = "pip install sglang==1.0.1"

    def library(self) -> Any:
        return _library(self.interpreted())

    def overriding(self, config: dict[str, int]) -> AbstractContextManager[object]:
        return import_module(PACKAGE).override_config(config)  # type: ignore[no-any-return]

    def chosen_config(self, matrices: Stacked, x: Tensor, top_k: int) -> dict[str, int]:
        library, (experts, rows, _), k = self.library(), matrices.codes.shape, x.shape[1]
        kind = library.get_config_dtype_str(x.dtype, use_fp8_w8a8=matrices.is_fp8, use_int4_w4a16=matrices.is_int4)
        # It looks a layer up, so the product is given as that of gate and up.
        shapes = (matrices.codes.shape, (experts, k, rows // (4 if matrices.is_int4 else 2)))
        config = library.try_get_optimal_moe_config(*shapes, top_k, kind, len(x), block_shape=matrices.block_shape)
        return {name: value for name, value in config.items() if name != "USE_TMA"}

    def product(
        self, matrices: Stacked, batch: RoutedBatch, blocks: Sequence[Tensor], config: dict[str, int], dtype: object
    ) -> None:
        tensors = (batch.x.contiguous(), matrices.codes, None, batch.out, None, matrices.scales, None)
        routing = (batch.routing_weights.contiguous(), batch.ids, *blocks, batch.multiply, batch.ids.shape[1])
        self.library().invoke_fused_moe_kernel(*tensors, *routing, config, dtype, **matrices.flags)


class Gemm(_Sglang, TritonGemm):
    pass


class Layer(_Sglang, TritonLayer):
    features = (*list(ACTIVATIONS)[1:], "biases", "weights_on_input")

    def layer_arguments(self, layer: LayerDescription) -> Mapping[str, object]:
        return {
            "activation": ACTIVATIONS[layer.activation],
            "is_gated": layer.gated,
            "gemm1_alpha": layer.alpha if layer.activation == "swiglu_oai" else None,
            "gemm1_limit": layer.limit or None,
            "b1": self.inward.bias,
            "b2": self.down.bias,
        }


KERNELS = [KernelSpec(Gemm), KernelSpec(Layer)]
