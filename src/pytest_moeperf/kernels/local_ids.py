"""Translating a batch's ids for a kernel that knows only its own experts, as a server does before each call."""

from dataclasses import replace
from typing import Any

import torch

from ..ops import Case
from ..ops.weights import LayerWeights
from .base import Call, Kernel


def translates_skipped_ids(adapter: type[Kernel], case: Case) -> bool:
    return "skipped_ids" in case.features and adapter.skipped_id != "either"


def with_local_ids(adapter: type[Kernel], case: Case) -> type[Kernel]:
    """The adapter itself, if it takes the case's ids as they are."""
    is_global = case.ep > 1 and "expert_parallel" not in adapter.features
    if not (is_global or translates_skipped_ids(adapter, case)):
        return adapter
    own = case.own_experts if is_global else range(case.all_experts)
    # An id of -1 reaches the last entry too.
    table = torch.full((case.all_experts + 1,), len(own) if adapter.skipped_id == "count" else -1)
    table[own.start : own.stop] = torch.arange(len(own))

    def load(self: Kernel, weights: Any) -> None:
        if is_global and isinstance(weights, LayerWeights):
            weights = replace(weights, expert_map=weights.expert_map[own.start : own.stop], first_expert=0)
        adapter.load(self, weights)

    def bind(self: Kernel, batch: Any) -> Call:
        lookup = table.to(batch.ids)
        ids = lookup[batch.ids].contiguous()
        renumbered = {"experts": range(case.experts)} if is_global and hasattr(batch, "experts") else {}
        inner = adapter.bind(self, replace(batch, ids=ids, **renumbered))

        def call() -> object:
            ids.copy_(lookup[batch.ids])
            return inner()

        return call

    return type(adapter.__name__, (adapter,), {"load": load, "bind": bind})
