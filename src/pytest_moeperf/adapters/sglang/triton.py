"""SGLang's Triton `fused_moe`."""

from collections.abc import Mapping, Sequence
from contextlib import nullcontext
from dataclasses import replace
from functools import cache
from importlib import import_module
from types import SimpleNamespace
from typing import Any, ClassVar

from torch import Tensor

from pytest_moeperf import Arithmetic, Case, LayerDescription, RoutedBatch, ptx

from ..shared.triton import Triton, TritonGemm, TritonLayer
from .emulated import emulate_sglang
from .imports import provide_sgl_kernel

PACKAGE = "sglang.srt.layers.moe.moe_runner.triton_utils"
ACTIVATIONS = {"silu": "silu", "gelu": "gelu", "gelu_tanh": "gelu_tanh", "relu2": "relu2", "ungated_gelu": "gelu"}
ACTIVATIONS |= dict.fromkeys(("swiglu_oai", "silu_then_clamp"), "silu")
SUM_IN_GEMM, DETERMINISTIC = "enable_fused_moe_sum_all_reduce", "enable_deterministic_inference"
SETTINGS = SimpleNamespace(
    deterministic=SimpleNamespace(enable_deterministic_inference=False),
    moe=SimpleNamespace(enable_fused_moe_sum_all_reduce=False),
)


@cache
def _library() -> Any:
    module: Any = import_module(f"{PACKAGE}.fused_moe")
    configs: Any = import_module(f"{PACKAGE}.fused_moe_triton_config")
    # Its functions ask a server for these settings, and starting one would import all of SGLang's models.
    module.get_exec = configs.get_exec = lambda: SETTINGS
    module.get_parallel, module.is_allocation_symmetric = lambda: SimpleNamespace(tp_group=None), lambda: False
    module.use_symmetric_memory = lambda *_, **__: nullcontext()
    return module


class _Sglang(Triton):
    name, package, config_module = "sglang.triton", "sglang", PACKAGE
    name_of_dtypes = "get_config_dtype_str"
    install = "pip install sglang==1.0.1"

    def use_emulator(self, card: ptx.Card) -> None:
        if not self.why_missing():
            emulate_sglang(card)

    def library(self) -> Any:
        provide_sgl_kernel(may_be_real=not self.on_emulator)
        return _library()

    def apply_switch(self) -> None:
        SETTINGS.moe.enable_fused_moe_sum_all_reduce = self.switch == SUM_IN_GEMM
        SETTINGS.deterministic.enable_deterministic_inference = self.switch == DETERMINISTIC


class Gemm(_Sglang, TritonGemm):
    layer_only_keys = ("USE_TMA",)

    def matmul(self, batch: RoutedBatch, blocks: Sequence[Tensor], config: dict[str, int], dtype: object) -> None:
        tensors = (batch.x.contiguous(), self.matrices.codes, None, batch.out, None, self.matrices.scales, None)
        routing = (batch.routing_weights.contiguous(), batch.ids, *blocks, batch.multiply, batch.ids.shape[1])
        self.library().invoke_fused_moe_kernel(*tensors, *routing, config, dtype, **self.matrices.flags)


class Layer(_Sglang, TritonLayer):
    features = ("skipped_ids", "short_blocks", *list(ACTIVATIONS)[1:], "biases", "weights_on_input")
    switches = (SUM_IN_GEMM, DETERMINISTIC, "inplace")
    lookup_extras: ClassVar = {"return_down_config": True}

    @classmethod
    def arithmetic_for(cls, case: Case) -> Arithmetic:
        return replace(super().arithmetic_for(case), rounded_total=case.switch == SUM_IN_GEMM)

    def unsupported(self, case: Case) -> str | None:
        if case.format == "fp8_block" and case.description.gated and case.intermediate % 128:
            return "gate and up are one matrix, so gate must end with a whole block of scales"
        return super().unsupported(case)

    def layer_arguments(self, layer: LayerDescription) -> Mapping[str, object]:
        return {
            "activation": ACTIVATIONS[layer.activation],
            "is_gated": layer.gated,
            "gemm1_alpha": layer.alpha if layer.activation == "swiglu_oai" else None,
            "gemm1_limit": layer.limit or None,
            "inplace": self.switch == "inplace",
            "b1": self.inward.bias,
            "b2": self.down.bias,
        }
