"""A checkpoint's router, which turns a token into its experts and their routing weights."""

import math
from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor

from ..models.model import Router
from .reader import RouterTensors

SCORES: dict[str, Callable[[Tensor], Tensor]] = {
    "softmax": lambda logits: logits.softmax(1),
    "sigmoid": torch.sigmoid,
    "sqrtsoftplus": lambda logits: torch.nn.functional.softplus(logits).sqrt(),
    "softmax_of_chosen": lambda logits: logits,
}


@dataclass(frozen=True, eq=False)
class RealRouter:
    settings: Router
    tensors: RouterTensors

    def choose(self, x: Tensor, experts: int, top_k: int) -> tuple[Tensor, Tensor]:
        """The routing weights and the ids of float64 tokens, among the first so many experts."""
        matrix, bias, correction, input_scales, expert_scales = self.tensors
        x = x if input_scales is None else x * input_scales / x.shape[1] ** 0.5
        logits = x @ matrix[:experts].double().T + (0 if bias is None else bias.flatten()[:experts])
        scoring = self.settings.scoring or ("softmax" if correction is None else "sigmoid")
        scores = SCORES[scoring](logits)
        merits = scores if correction is None else scores + correction.flatten()[:experts]
        ids = self._in_best_groups(merits, top_k).topk(top_k, 1).indices
        weights = scores.gather(1, ids)
        if scoring == "softmax_of_chosen" or (scoring == "softmax" and self.settings.renormalizes):
            weights = logits.gather(1, ids).softmax(1)
        elif self.settings.renormalizes:
            weights = weights / weights.sum(1, keepdim=True)
        return weights * self.settings.scale * (1 if expert_scales is None else expert_scales[ids]), ids

    def _in_best_groups(self, merits: Tensor, top_k: int) -> Tensor:
        """A layer with experts left out has no whole groups, and so no limit on them."""
        groups, chosen, experts = self.settings.groups, self.settings.chosen_groups, merits.shape[1]
        matrix, _, correction, *_ = self.tensors
        if chosen == groups or experts < len(matrix) or experts % groups or experts // groups * chosen < top_k:
            return merits
        by_group = merits.unflatten(1, (groups, -1))
        # DeepSeek-V3 ranks a group by its best two experts, and V2, which has no correction, by its best.
        best = by_group.topk(min(1 if correction is None else 2, by_group.shape[2]), 2).values.sum(2)
        allowed = torch.zeros_like(best, dtype=torch.bool).scatter_(1, best.topk(chosen, 1).indices, True)
        return torch.where(allowed[..., None], by_group, -math.inf).flatten(1)
