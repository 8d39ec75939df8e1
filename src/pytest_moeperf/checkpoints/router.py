"""A router's formulas. They route a checkpoint's tokens, and are the reference for router kernels."""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from ..models.router import Router
from .reader import RouterTensors

SCORES: dict[str, Callable[[Tensor], Tensor]] = {
    "softmax": lambda logits: logits.softmax(1),
    "sigmoid": torch.sigmoid,
    "sqrtsoftplus": lambda logits: torch.nn.functional.softplus(logits).sqrt(),
    "softmax_of_chosen": lambda logits: logits,
}


def route(router: Router, logits: Tensor, bias: Tensor | None, top_k: int) -> tuple[Tensor, Tensor]:
    """Takes logits [tokens, experts], and returns the routing weights and the ids [tokens, top_k]."""
    choice_scores = SCORES[router.scoring](logits) + (0 if bias is None else bias)
    if router.has_groups:
        ranks = group_scores(router, choice_scores)
        allowed = torch.zeros_like(ranks, dtype=torch.bool).scatter_(1, ranks.topk(router.topk_group, 1).indices, True)
        choice_scores = torch.where(allowed[..., None], by_group(router, choice_scores), -math.inf).flatten(1)
    ids = choice_scores.topk(top_k, 1).indices
    return weights_of(router, logits, ids), ids


def by_group(router: Router, values: Tensor) -> Tensor:
    return torch.unflatten(values, 1, (router.num_expert_group, values.shape[1] // router.num_expert_group))


def group_scores(router: Router, choice_scores: Tensor) -> Tensor:
    """DeepSeek-V3 ranks a group by its best two experts, and V2, which has no bias, by its best."""
    groups = by_group(router, choice_scores)
    return groups.topk(min(2 if router.bias else 1, groups.shape[2]), 2).values.sum(2)


def weights_of(router: Router, logits: Tensor, ids: Tensor) -> Tensor:
    if router.scoring == "softmax_of_chosen" or (router.scoring == "softmax" and router.renormalize):
        return logits.gather(1, ids).softmax(1) * router.scale
    weights = SCORES[router.scoring](logits).gather(1, ids)
    if router.renormalize:
        weights = weights / weights.sum(1, keepdim=True).clamp(min=torch.finfo(weights.dtype).tiny)
    return weights * router.scale


@dataclass(frozen=True, eq=False)
class RealRouter:
    """A checkpoint's router, which starts from the tokens."""

    settings: Router
    tensors: RouterTensors

    def choose(self, x: Tensor, experts: int, top_k: int) -> tuple[Tensor, Tensor]:
        """The routing weights and the ids of float64 tokens, among the first so many experts."""
        matrix, bias, correction, input_scales, expert_scales = self.tensors
        x = x if input_scales is None else x * input_scales / x.shape[1] ** 0.5
        logits = x @ matrix[:experts].double().T + (0 if bias is None else bias.flatten()[:experts])
        router = self.settings
        if experts < len(matrix) or router.why_not_for(experts, top_k):
            # A layer with experts left out has no whole groups, and so no limit on them.
            router = replace(router, num_expert_group=1, topk_group=1)
        weights, ids = route(router, logits, None if correction is None else correction.flatten()[:experts], top_k)
        return weights * (1 if expert_scales is None else expert_scales[ids]), ids
