"""The router and the alignment in plain torch: the baselines."""

import math
from collections.abc import Callable

import torch
from torch import Tensor

from pytest_moeperf import ROUTER_FEATURES, AlignBatch, Arithmetic, Call, RouterBatch

from ..shared.marlin_layout import align_with_skipped
from .common import ANY_LAYOUT, OnlyTorch

SCORES: dict[str, Callable[[Tensor], Tensor]] = {
    "softmax": lambda logits: logits.softmax(1),
    "sigmoid": torch.sigmoid,
    "sqrtsoftplus": lambda logits: torch.nn.functional.softplus(logits).sqrt(),
}


class TopK(OnlyTorch):
    name, operation = "torch.topk", "router"
    formats = ("fp32", "bf16", "fp16")
    features = ROUTER_FEATURES
    arithmetic = Arithmetic(intermediates="fp32")
    baseline = "fp32"

    def bind(self, batch: RouterBatch) -> Call:
        router, score = batch.router, SCORES.get(batch.router.scoring)

        def call() -> tuple[Tensor, Tensor]:
            scores = score(batch.logits.float()) if score else batch.logits.float()
            choice_scores = scores if batch.bias is None else scores + batch.bias
            ids = (
                (_in_best_groups(choice_scores, batch) if router.has_groups else choice_scores)
                .topk(batch.top_k, 1)
                .indices
            )
            weights = scores.gather(1, ids) if score else scores.gather(1, ids).softmax(1)
            if router.renormalize:
                weights = weights / (weights.sum(1, keepdim=True) + 1e-20)
            return weights if router.scale == 1 else weights * router.scale, ids

        return call


def _in_best_groups(choice_scores: Tensor, batch: RouterBatch) -> Tensor:
    router = batch.router
    groups = torch.unflatten(
        choice_scores, 1, (router.num_expert_group, choice_scores.shape[1] // router.num_expert_group)
    )
    ranks = groups.topk(min(2, groups.shape[2]), 2).values.sum(2) if router.bias else groups.amax(2)
    is_left_out = torch.ones_like(ranks, dtype=torch.bool).scatter_(1, ranks.topk(router.topk_group, 1).indices, False)
    return groups.masked_fill(is_left_out[..., None], -math.inf).flatten(1)


class Sort(OnlyTorch):
    name, operation = "torch.sort", "align"
    features = ("skipped_ids", "expert_map", *ANY_LAYOUT)
    baseline = "fp32"

    def bind(self, batch: AlignBatch) -> Call:
        experts, size = batch.num_experts, batch.block_size
        if batch.expert_map is None:
            return lambda: align_with_skipped(batch.ids, experts, size)
        # An id of -1 reaches the entry that is added at the end.
        local_ids = torch.nn.functional.pad(batch.expert_map, (0, 1), value=-1)
        return lambda: align_with_skipped(local_ids[batch.ids], experts, size)
