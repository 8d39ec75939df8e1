"""SGLang's router and its alignment. Each chooses among several JIT and Triton kernels by the sizes."""

from functools import partial
from importlib.util import find_spec
from typing import Any, ClassVar

import torch

from pytest_moeperf import AlignBatch, Arithmetic, Call, Case, RouterBatch

from .imports import module_alone, provide_sgl_kernel
from .jit import SglangJit


class _Routing(SglangJit):
    module: ClassVar[str]

    def library(self) -> Any:
        provide_sgl_kernel(may_be_real=not self.on_emulator)
        return module_alone(self.module)

    def why_missing(self) -> str | None:
        if not find_spec("triton"):
            return "triton is not installed"
        return None if self.library() else f"sglang {self.version()} has no {self.module}"

    def library_files(self) -> tuple[str, ...]:
        return (self.library().__file__,)


class FusedGate(_Routing):
    name, operation = "sglang.fused_gate", "router"
    module = "sglang.kernels.ops.moe.moe_fused_gate"
    formats = ("fp32", "bf16", "fp16")
    features = ("sigmoid", "sqrtsoftplus", "selection_bias", "expert_groups", "routed_scale")
    arithmetic = Arithmetic(intermediates="fp32")

    def unsupported(self, case: Case) -> str | None:
        router = case.router
        if router and router.scoring == "softmax" and router.bias:
            return "with a softmax, it adds the bias to the logits, which is another router"
        if router and router.has_groups and not router.bias:
            return "it ranks a group by its best two experts, which is only for routers with a bias"
        return None

    def bind(self, batch: RouterBatch) -> Call:
        router, bias = batch.router, batch.bias
        # Older releases want a bias for a softmax too.
        if bias is None and (router.scoring != "softmax" or self.version().startswith("0.")):
            bias = torch.zeros(batch.logits.shape[1], device=self.device)
        return partial(
            self.library().moe_fused_gate,
            batch.logits,
            bias,
            batch.top_k,
            scoring_func=router.scoring,
            renormalize=router.renormalize,
            routed_scaling_factor=router.scale,
            apply_routed_scaling_factor_on_output=router.scale != 1,
            num_expert_group=router.num_expert_group,
            topk_group=router.topk_group,
        )


class Align(_Routing):
    name, operation = "sglang.align", "align"
    module = "sglang.srt.layers.moe.moe_runner.triton_utils.moe_align_block_size"
    features = ("skipped_ids",)
    input_dtypes: ClassVar = {"ids": torch.int32}

    def unsupported(self, case: Case) -> str | None:
        return None if case.tokens else "its callers leave out an empty batch"

    def bind(self, batch: AlignBatch) -> Call:
        return partial(self.library().moe_align_block_size, batch.ids, batch.block_size, batch.num_experts)
