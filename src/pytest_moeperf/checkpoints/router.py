"""A checkpoint's router, which turns a token into its experts and their routing weights."""

import math
from dataclasses import dataclass

import torch
from torch import Tensor

from ..models.model import Router


@dataclass(frozen=True, eq=False)
class RealRouter:
    settings: Router
    matrix: Tensor
    """[experts, hidden]"""
    bias: Tensor | None
    correction: Tensor | None
    """It is added to the scores for the choice alone, and leaves the routing weights as they are."""

    def choose(self, x: Tensor, experts: int, top_k: int) -> tuple[Tensor, Tensor]:
        """The routing weights and the ids of float64 tokens, among the first so many experts."""
        logits = x @ self.matrix[:experts].double().T + (0 if self.bias is None else self.bias.flatten()[:experts])
        sigmoid = self.settings.scoring == "sigmoid" or (not self.settings.scoring and self.correction is not None)
        scores = logits.sigmoid() if sigmoid else logits.softmax(1)
        merits = scores if self.correction is None else scores + self.correction.flatten()[:experts]
        ids = self._in_best_groups(merits, top_k).topk(top_k, 1).indices
        weights = scores.gather(1, ids)
        if self.settings.renormalizes:
            weights = weights / weights.sum(1, keepdim=True) if sigmoid else logits.gather(1, ids).softmax(1)
        return weights * self.settings.scale, ids

    def _in_best_groups(self, merits: Tensor, top_k: int) -> Tensor:
        """A layer with experts left out has no whole groups, and so no limit on them."""
        groups, chosen, experts = self.settings.groups, self.settings.chosen_groups, merits.shape[1]
        if chosen == groups or experts < len(self.matrix) or experts % groups or experts // groups * chosen < top_k:
            return merits
        by_group = merits.unflatten(1, (groups, -1))
        # DeepSeek-V3 ranks a group by its best two experts, and V2, which has no correction, by its best.
        best = by_group.topk(min(1 if self.correction is None else 2, by_group.shape[2]), 2).values.sum(2)
        allowed = torch.zeros_like(best, dtype=torch.bool).scatter_(1, best.topk(chosen, 1).indices, True)
        return torch.where(allowed[..., None], by_group, -math.inf).flatten(1)
