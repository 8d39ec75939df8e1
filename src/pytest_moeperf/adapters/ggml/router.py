"""ggml's operators, in the steps that llama.cpp takes from logits to routing weights."""

import math
import weakref
from collections.abc import Callable
from functools import partial

from pytest_moeperf import ROUTER_FEATURES, Call, Case, RouterBatch

from .base import GgmlKernel

MOST_STEPS = 48
# llama.cpp divides by at least this, the least normal number of fp16.
LEAST_SUM = 2.0**-14
SCORING_STEPS = {"softmax": ["soft_max"], "sigmoid": ["sigmoid"], "sqrtsoftplus": ["softplus", "sqrt"]}
Step = Callable[..., int]


class Argsort(GgmlKernel):
    name, operation = "ggml.argsort", "router"
    formats = ("fp32",)
    features = ROUTER_FEATURES

    def unsupported(self, case: Case) -> str | None:
        router = case.router
        if not all(hasattr(self.ggml, name) for name in ("argsort_top_k", "fill", "softplus")):
            return f"ggml {self.version()} is older than these steps; 1.0.0 has them"
        if router and router.has_groups and (not router.bias or case.experts < 2 * router.num_expert_group):
            return "it ranks a group by its best two experts, which is only for routers with a bias"
        return None if case.tokens else "llama.cpp routes no empty batch"

    def bind(self, batch: RouterBatch) -> Call:
        ggml, kept = self.ggml, list[object]([self, batch])
        with ggml.context(MOST_STEPS, kept) as context:
            graph = ggml.new_graph_custom(context, MOST_STEPS, False)
            results = _route(
                batch, lambda name, *given: getattr(ggml, name)(context, *given), partial(ggml.wrapped, context)
            )
            for result, out in zip(results, vars(batch.out).values(), strict=True):
                ggml.build_forward_expand(graph, ggml.cpy(context, result, ggml.wrapped(context, out[None])))
            steps_memory = ggml.backend_alloc_ctx_tensors_from_buft(context, ggml.backend_cpu_buffer_type())
        call = self.call_of(graph, kept)
        weakref.finalize(call, ggml.backend_buffer_free, steps_memory)
        return call


def _route(batch: RouterBatch, step: Step, wrapped: Step) -> tuple[int, int]:
    """The nodes of the weights and of the ids."""
    router, (tokens, experts) = batch.router, batch.logits.shape
    scores = wrapped(batch.logits[None])
    for name in SCORING_STEPS.get(router.scoring, []):
        scores = step(name, scores)
    choice_scores = scores if batch.bias is None else step("add", scores, wrapped(batch.bias[None, None]))
    if router.has_groups:
        choice_scores = _in_best_groups(batch, step, choice_scores)
    ids = step("argsort_top_k", choice_scores, batch.top_k)
    weights = step("get_rows", step("reshape_4d", scores, 1, experts, tokens, 1), ids)
    weights = step("reshape_4d", weights, batch.top_k, tokens, 1, 1)
    if router.scoring == "softmax_of_chosen":
        weights = step("soft_max", weights)
    elif router.renormalize:
        weights = step("div", weights, step("clamp", step("sum_rows", weights), LEAST_SUM, math.inf))
    return weights if router.scale == 1 else step("scale", weights, router.scale), ids


def _in_best_groups(batch: RouterBatch, step: Step, choice_scores: int) -> int:
    (tokens, experts), count = batch.logits.shape, batch.router.num_expert_group
    groups = step("reshape_4d", choice_scores, experts // count, count, tokens, 1)
    singly = step("reshape_4d", choice_scores, 1, experts // count, count, tokens)
    best_two = step("get_rows", singly, step("argsort_top_k", groups, 2))
    ranks = step("sum_rows", step("reshape_4d", best_two, 2, count, tokens, 1))
    best = step("argsort_top_k", step("reshape_4d", ranks, count, tokens, 1, 1), batch.router.topk_group)
    masked = step("set_rows", step("fill", groups, -math.inf), step("get_rows", groups, best), best)
    return step("reshape_4d", masked, experts, tokens, 1, 1)
