"""The router of vLLM's CPU backend. It is written in torch, so every build of vLLM has it."""

from functools import partial
from importlib import import_module
from importlib.util import find_spec
from typing import Any

from pytest_moeperf import Arithmetic, Call, Case, Router, RouterBatch, TorchKernel

MODULE = "vllm.model_executor.layers.fused_moe.router.cpu_router"


def _is_grouped(router: Router) -> bool:
    """Only the grouped path takes a bias or a scale, so models with those ask for it even with one group."""
    return bool(router.features)


class CpuRouter(TorchKernel):
    name, operation = "vllm.cpu_router", "router"
    formats = ("fp32", "bf16")
    features = ("sigmoid", "selection_bias", "expert_groups", "routed_scale")
    # Its message for a missing dependency is better than that of a failed import.
    requires = ""
    install = "pip install vllm==0.35.0"

    def library(self) -> Any:
        return import_module(MODULE)

    def why_missing(self) -> str | None:
        if not find_spec("vllm"):
            return "vllm is not installed"
        try:
            self.library()
        except ModuleNotFoundError as error:
            return f"the router of vllm needs {error.name}"
        return None

    def library_files(self) -> tuple[str, ...]:
        return (self.library().__file__,)

    def version(self) -> str:
        return str(import_module("vllm").__version__)

    @classmethod
    def arithmetic_for(cls, case: Case) -> Arithmetic:
        return Arithmetic(intermediates="fp32" if _is_grouped(case.router or Router()) else None)

    def unsupported(self, case: Case) -> str | None:
        if case.router and case.router.bias and case.experts < 2 * case.router.num_expert_group:
            return "it needs two experts in each group"
        return None if case.tokens else "its callers leave out an empty batch"

    def bind(self, batch: RouterBatch) -> Call:
        router = batch.router
        layer = self.library().CPURouter(
            batch.top_k,
            batch.logits.shape[1],
            use_grouped_topk=_is_grouped(router),
            num_expert_group=router.num_expert_group,
            topk_group=router.topk_group,
            renormalize=router.renormalize,
            scoring_func=router.scoring,
            routed_scaling_factor=router.scale,
            e_score_correction_bias=batch.bias,
        )
        return partial(layer._compute_routing, batch.logits, batch.logits, None)
