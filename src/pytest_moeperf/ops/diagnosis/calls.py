"""The calls of any operation, seen as slots: each takes a token through one expert, and is multiplied by a factor."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from itertools import accumulate
from typing import Any

import torch
from torch import Tensor

from ...formats.matrices import Matrices
from ..forward import LayerDescription


@dataclass(frozen=True, eq=False)
class Call:
    x: Tensor
    """[tokens, K]"""
    ids: Tensor
    """[tokens, slots], as are the next three."""
    mix: Tensor
    """The routing weights, or a grouped GEMM's alpha."""
    places: Tensor
    """Where the expert's matrices are stored, or -1 for a slot to skip."""
    tokens: Tensor
    """The row of `x` that the slot reads."""
    judged: Tensor | None = None
    """Where each slot is an output row, the slots that count. Otherwise a row is the sum of a token's slots."""
    quantized_x: Matrices | None = None
    """If `x` came quantized, each expert's rows as they were stored."""

    @classmethod
    def of(cls, x: Tensor, ids: Tensor, mix: Tensor, expert_map: Tensor, *, sums: bool) -> "Call":
        places = places_of(ids, expert_map)
        tokens = torch.arange(len(ids))[:, None].expand_as(ids)
        return cls(x, ids, mix, places, tokens, None if sums else places.flatten() >= 0)

    def by_row(self, by_slot: Tensor) -> Tensor:
        by_slot = by_slot.expand_as(self.ids)
        return by_slot if self.judged is None else by_slot.reshape(-1, 1)[self.judged]

    @property
    def order(self) -> Tensor:
        """The slots' numbers, sorted by expert."""
        return self.ids.flatten().argsort(stable=True)

    @property
    def ranks(self) -> Tensor:
        """For each slot, how many earlier ones have its expert."""
        by_expert = self.ids.flatten()[self.order]
        ranks = torch.arange(len(by_expert)) - torch.searchsorted(by_expert, by_expert)
        return ranks[self.order.argsort()].view(self.ids.shape)

    @property
    def loads(self) -> Tensor:
        """For each slot, how many have its expert."""
        _, experts, counts = self.ids.unique(return_inverse=True, return_counts=True)
        return torch.take(counts, experts)


@dataclass(frozen=True, eq=False)
class Rows:
    """The output rows of some calls, one below the other."""

    x: Tensor
    tokens: Tensor
    """[rows, slots], as are the others."""
    places: Tensor
    mix: Tensor

    @classmethod
    def of(cls, calls: Sequence[Call]) -> "Rows":
        starts = accumulate((len(call.x) for call in calls), initial=0)
        return cls(
            calls[0].x if len(calls) == 1 else torch.cat([call.x for call in calls]),
            torch.cat([call.by_row(call.tokens) + start for call, start in zip(calls, starts, strict=False)]),
            torch.cat([call.by_row(call.places) for call in calls]),
            torch.cat([call.by_row(call.mix) for call in calls]),
        )

    def __getitem__(self, rows: Tensor | slice) -> "Rows":
        return replace(self, tokens=self.tokens[rows], places=self.places[rows], mix=self.mix[rows])


@dataclass(frozen=True, eq=False)
class Subject:
    """What an operation tells the diagnosis about itself."""

    matrices: Mapping[str, Matrices]
    expert_map: Tensor
    """For each id, the place of its matrices, or -1."""
    call: Callable[[Any], Call]
    """It takes a batch."""
    probe: Callable[[Any, int, torch.Generator], Any]
    """It takes a batch and an id, and gives one of that size with new inputs, in which rows show that expert alone."""
    noise: float
    """The relative error that the kernel's arithmetic typically makes."""
    layer: LayerDescription = field(default_factory=LayerDescription)
    is_routed: bool = True
    """Tokens choose their experts. Otherwise the rows come grouped."""
    mistakes: Mapping[str, Callable[[Any], Any]] = field(default_factory=dict)
    """The mistakes that only this operation allows. Each gives the batch that the kernel would in effect compute."""


def places_of(ids: Tensor, expert_map: Tensor) -> Tensor:
    known = ids.clamp(0, len(expert_map) - 1)
    return torch.where(ids == known, expert_map[known], -1)


def routed_probe(like: Any, expert: int, chance: torch.Generator) -> Any:
    """Every token has the expert in one slot, and its other slots have no weight."""
    ids = like.ids.clone(memory_format=torch.contiguous_format)
    ids[(ids != expert).all(1), 0] = expert
    chosen = (ids == expert) & ((ids == expert).cumsum(1) == 1)
    # Some kernels go wrong on an expert that a token has twice, even with no weight.
    ids[(ids == expert) & ~chosen] = abs(expert - 1)
    x = torch.randn(like.x.shape, generator=chance).to(like.x.dtype)
    return replace(like, x=x, ids=ids, routing_weights=chosen.float(), out=like.out.contiguous())
