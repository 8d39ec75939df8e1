"""The memory plan: how many experts, layers and batches a case holds, decided before anything is allocated."""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace

from ..units import GIB, MIB
from .case import Case

BUDGETS = {"quick": 2 * GIB, "standard": 4 * GIB, "full": 16 * GIB}
# pytest and its workers with torch loaded, and the reference's working blocks.
PROCESSES = 768 * MIB
# bf16 weights, a kernel's copy of them and its staging while it loads: what the hungriest ordinary kernel takes.
RANKING_BYTES_PER_WEIGHT = 6
MAX_PLANNED_LAYERS = 256
MAX_PLANNED_DRAWS = 64


@dataclass(frozen=True, kw_only=True)
class Memory:
    """Bytes that a kernel takes beyond the weights it is given."""

    copy: int = 0
    """Kept for each loaded layer."""
    scratch: int = 0
    """The most that one load or one call takes for a moment."""
    keeps_source: bool = True
    """Calls read the tensors given to `load`, so each layer in a rotation needs its own."""

    def total(self, weights: int, layers: int) -> int:
        return PROCESSES + weights * (layers if self.keeps_source else 1) + self.copy * layers + self.scratch


def fit_experts(case: Case, need: Callable[[Case], int], budget: int) -> Case:
    """Hold the most experts that fit, in multiples of top_k, but never fewer than top_k."""
    if need(case) <= budget:
        return case
    counts = range(case.top_k, case.model.experts, case.top_k)
    fitting = (count for count in reversed(counts) if need(replace(case, held=count)) <= budget)
    held = next(fitting, case.top_k)
    return replace(case, held=held) if held < case.model.experts else case


def ranking_need(case: Case, weights_per_expert: int) -> int:
    """A need that is the same for every kernel and format, so that kernels ranked together hold the same experts."""
    per_weight = RANKING_BYTES_PER_WEIGHT + 2 * (max(case.layers, 1) - 1)
    return PROCESSES + case.experts * weights_per_expert * per_weight


def draws_to_cover(case: Case) -> int:
    """Enough routing draws to reach most experts."""
    per_draw = case.top_k * (1 if case.routing == "same" else max(case.tokens, 1))
    return min(math.ceil(3 * case.experts / per_draw), MAX_PLANNED_DRAWS)


def fit_layers(case: Case, layer_bytes: int, cache: int, need: Callable[[Case], int], budget: int) -> Case:
    """Rotate enough layers to fill the cache three times, or as many as fit."""
    wanted = min(math.ceil(3 * cache / layer_bytes), MAX_PLANNED_LAYERS)
    fitting = (count for count in range(wanted, 1, -1) if need(replace(case, layers=count)) <= budget)
    return replace(case, layers=next(fitting, 1))
