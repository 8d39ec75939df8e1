"""A layer in float32 whose every step can be replaced, and the calls that it is compared with."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import torch
from torch import Tensor

from ..forward import LayerDescription, Versions, expert_output
from ..weights import LayerWeights


@dataclass(frozen=True, eq=False)
class Calls:
    """The tokens of some calls, one below the other."""

    x: Tensor
    ids: Tensor
    mix: Tensor
    got: Tensor

    @classmethod
    def of(cls, batches: Sequence[Any], outputs: Sequence[Tensor]) -> "Calls":
        parts = zip(*((b.x.float(), b.ids, b.routing_weights) for b in batches[: len(outputs)]), strict=True)
        x, ids, mix = (torch.cat(tensors) for tensors in parts)
        return cls(x, ids, mix, torch.cat([*outputs]).float())

    def of_tokens(self, tokens: Tensor | slice) -> "Calls":
        return replace(self, **{name: tensor[tokens] for name, tensor in vars(self).items()})


@dataclass(frozen=True, eq=False)
class PlainLayer:
    weights: LayerWeights
    layer: LayerDescription
    matrix: Callable[[str, int], Tensor]
    """It takes a matrix's name and an expert's place in the weights."""
    mixed: Callable[[Tensor], Tensor] = field(default=lambda mix: mix)
    biases: float = 1
    """How often the biases are added."""
    swapped: bool = False
    """Gate and up have changed places."""

    def misreading(self, names: Sequence[str], wrong: Callable[[str, int], Tensor]) -> "PlainLayer":
        """The layer that gets these matrices from `wrong`."""
        return replace(self, matrix=lambda name, place: (wrong if name in names else self.matrix)(name, place))

    def output(self, calls: Calls) -> Tensor:
        total, mix = torch.zeros_like(calls.x), self.mixed(calls.mix)
        for expert in calls.ids.unique().tolist():
            if (place := self.weights.place_of(expert)) >= 0:
                tokens, slots = (calls.ids == expert).nonzero(as_tuple=True)
                total = total.index_add(0, tokens, self.expert(place, calls.x[tokens], mix[tokens, slots, None]))
        return total

    def expert(self, place: int, x: Tensor, mix: Tensor) -> Tensor:
        def project(name: str, values: Versions) -> Versions:
            return (self.matmul(name, place, values[0]),)

        return expert_output(self.layer, (x,), (mix,), project, (lambda values: values,))[0]

    def matmul(self, name: str, place: int, x: Tensor) -> Tensor:
        name = {"gate": "up", "up": "gate"}.get(name, name) if self.swapped else name
        output, bias = x @ self.matrix(name, place).T, getattr(self.weights, name).bias
        return output if bias is None else output + self.biases * bias[place]


def distances(got: Tensor, expected: Tensor) -> Tensor:
    """Each token's relative error. It is 0 for a token whose expected output is zero."""
    size = expected.norm(dim=1)
    return torch.where(size > 0, (got - expected).norm(dim=1) / size, (got != 0).any(1).float()).nan_to_num(0)


def rms(values: Tensor) -> float:
    return float(values.square().mean().sqrt())
