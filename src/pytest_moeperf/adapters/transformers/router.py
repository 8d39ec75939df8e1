"""transformers' routers. Each family has its own, which starts with the GEMM that gives the logits."""

from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor

from pytest_moeperf import Arithmetic, Call, Case, Router, RouterBatch

from .base import Transformers, module_of

# For each scoring, the family and the class that are run.
FAMILIES = {
    "softmax": ("qwen3_moe", "Qwen3MoeTopKRouter"),
    "sigmoid": ("deepseek_v3", "DeepseekV3TopkRouter"),
    "sqrtsoftplus": ("deepseek_v4", "DeepseekV4TopKRouter"),
}


class _NoGemm:
    """As the weight of a linear layer, it hands the input on. An identity matrix would take time, and spread a NaN."""

    def type(self, _dtype: torch.dtype) -> "_NoGemm":
        return self

    @classmethod
    def __torch_function__(cls, _function: object, _types: object, arguments: Any, _named: object = None) -> Any:
        return arguments[0]


class Routers(Transformers):
    name, operation = "transformers.router", "router"
    formats = ("fp32", "bf16")
    features = ("sigmoid", "sqrtsoftplus", "selection_bias", "expert_groups", "routed_scale")

    @classmethod
    def arithmetic_for(cls, case: Case) -> Arithmetic:
        scoring = (case.router or Router()).scoring
        if scoring == "sqrtsoftplus":
            return Arithmetic()
        return Arithmetic(intermediates="fp32", routing_weights=case.format if scoring == "softmax" else None)

    def unsupported(self, case: Case) -> str | None:
        router = case.router or Router()
        family = FAMILIES[router.scoring][0]
        lacks = {
            "qwen3_moe": router.bias or router.has_groups or router.scale != 1,
            "deepseek_v3": (router.has_groups and not router.bias) or case.experts < 2 * router.num_expert_group,
            "deepseek_v4": router.has_groups or not router.renormalize,
        }
        if lacks[family]:
            return f"the router of {family}, which has this scoring, lacks the other settings"
        try:
            module_of(family)
        except ModuleNotFoundError:
            return f"transformers {self.version()} has no {family}"
        return None if case.tokens else "its routers refuse an empty batch"

    def bind(self, batch: RouterBatch) -> Call:
        config, (family, name) = _config(batch), FAMILIES[batch.router.scoring]
        gate = getattr(module_of(family), name)(config)
        del gate.weight
        gate.weight = _NoGemm()
        if batch.bias is not None:
            gate.e_score_correction_bias = batch.bias
        # In earlier releases of transformers 5, the block around DeepSeek-V3's gate makes the choice.
        choose = getattr(getattr(module_of(family), "DeepseekV3MoE", None), "route_tokens_to_experts", None)
        block = SimpleNamespace(**vars(config), gate=gate, top_k=batch.top_k)

        def call() -> tuple[Tensor, ...]:
            return tuple(choose(block, gate(batch.logits))[::-1] if choose else gate(batch.logits)[1:])

        return call


def _config(batch: RouterBatch) -> SimpleNamespace:
    router, sizes = batch.router, ("hidden_size", "num_experts", "num_local_experts", "n_routed_experts")
    return SimpleNamespace(
        **dict.fromkeys(sizes, batch.logits.shape[1]),
        num_experts_per_tok=batch.top_k,
        scoring_func=router.scoring,
        norm_topk_prob=router.renormalize,
        n_group=router.num_expert_group,
        topk_group=router.topk_group,
        routed_scaling_factor=router.scale,
    )
