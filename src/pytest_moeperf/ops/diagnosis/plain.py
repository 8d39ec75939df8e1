"""Any of the operations in float32, with steps that can be replaced. A GEMM is a layer with a single matrix."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from ...formats.matrices import Matrices
from ..forward import LayerDescription
from .calls import Rows
from .parts import Stack

GEMM = "weights"
"""The name of a GEMM's matrix."""
Matmul = Callable[[str, int, Tensor], Tensor]
"""It takes a matrix's name, an expert's place in the weights, and the input."""


@dataclass(frozen=True, eq=False)
class Plain:
    stacks: Mapping[str, Stack]
    layer: LayerDescription
    matmul: Matmul
    bias: Callable[[str, int], Tensor | float]
    activate: Callable[[Tensor, Tensor], Tensor]
    mixes_bias: bool = True
    """The routing weight multiplies down's bias too."""
    operand: Matmul = lambda name, place, x: x
    """What a matmul's input becomes first."""

    @classmethod
    def of(cls, matrices: Mapping[str, Matrices], layer: LayerDescription, slots: int = 1) -> "Plain":
        stacks = {name: Stack(stored, slots) for name, stored in matrices.items() if stored.rows}

        def bias(name: str, place: int) -> Tensor | float:
            biases = matrices[name].bias
            return 0 if biases is None else biases[place].float()

        return cls(stacks, layer, lambda name, place, x: x @ stacks[name].matrix(place).T, bias, layer.activate)

    @property
    def names(self) -> tuple[str, ...]:
        return tuple(self.stacks)

    @property
    def last(self) -> Stack:
        return self.stacks[self.names[-1]]

    @property
    def expert_size(self) -> int:
        return sum(stack.stored.rows * stack.stored.columns for stack in self.stacks.values())

    @property
    def subsets(self) -> list[tuple[str, ...]]:
        """The matrices that may share a piece of code, and so a mistake. The smaller sets come first."""
        subsets = [*((name,) for name in self.names), self.names[:-1], self.names]
        return [names for names in dict.fromkeys(subsets) if names]

    def multiplying(self, names: Sequence[str], wrong: Matmul) -> "Plain":
        return replace(self, matmul=lambda name, place, x: (wrong if name in names else self.matmul)(name, place, x))

    def misreading(self, names: Sequence[str], wrong: Callable[[str, int], Tensor]) -> "Plain":
        """It gets these matrices from `wrong`."""
        return self.multiplying(names, lambda name, place, x: x @ wrong(name, place).T)

    def output(self, rows: Rows) -> Tensor:
        return self.terms(rows).sum(1)

    def terms(self, rows: Rows) -> Tensor:
        """[rows, slots, N]: what each slot adds to its row."""
        terms = torch.zeros(*rows.places.shape, self.last.stored.rows)
        for place in rows.places[rows.places >= 0].unique().tolist():
            slots = rows.places == place
            terms[slots] = self.expert(place, rows.x[rows.tokens[slots]].float(), rows.mix[slots][:, None])
        return terms

    def expert(self, place: int, x: Tensor, mix: Tensor | float = 1) -> Tensor:
        before, after = (mix, 1) if self.layer.weights_on_input else (1, mix)
        output = self._projected(self.names[-1], place, self.last_input(place, x * before))
        return output * after + self.bias(self.names[-1], place) * (after if self.mixes_bias else 1)

    def last_input(self, place: int, x: Tensor) -> Tensor:
        projections = [self._projected(name, place, x) + self.bias(name, place) for name in self.names[:-1]]
        return self.activate(projections[0], projections[-1]) if projections else x

    def _projected(self, name: str, place: int, x: Tensor) -> Tensor:
        return self.matmul(name, place, self.operand(name, place, x))


def listed(names: Sequence[str]) -> str:
    return " and ".join(filter(None, [", ".join(names[:-1]), names[-1]]))


def in_matrices(names: Sequence[str], cause: str) -> str:
    return cause if names[0] == GEMM else f"{listed(names)}: {cause}"
