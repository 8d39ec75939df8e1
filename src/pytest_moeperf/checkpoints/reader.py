"""What the suite needs of a checkpoint. To add a kind of file, extend `Reader` in a file of this folder."""

from abc import ABC, abstractmethod
from collections.abc import Collection, Iterable
from typing import NamedTuple

from torch import Tensor

from ..core.errors import BadInput
from ..core.text import printable
from ..models.model import Model
from .stored import Stored


class RouterTensors(NamedTuple):
    matrix: Tensor
    """[experts, hidden]"""
    bias: Tensor | None
    correction: Tensor | None
    """It is added to the scores for the choice alone, and leaves the routing weights as they are."""
    input_scales: Tensor | None = None
    """Gemma 4 multiplies a token by these, and divides it by the root of its width."""
    expert_scales: Tensor | None = None
    """They multiply the routing weights."""


class Reader(ABC):
    """The tensors of one layer. Matrices are named gate, up and down."""

    layers: list[int]
    """All the checkpoint's layers that have experts."""
    layer: int

    def choose(self, layers: Collection[int], wanted: int | None) -> None:
        self.layers = sorted(layers)
        self.layer = self.layers[0] if wanted is None else wanted
        if self.layer not in layers:
            raise BadInput(f"layer {wanted} has no experts; those that do run from {min(layers)} to {max(layers)}")

    @abstractmethod
    def has(self, matrix: str, bias: bool = False) -> bool: ...

    @abstractmethod
    def stored(self, matrix: str, expert: int, model: Model) -> Stored: ...

    @abstractmethod
    def bias(self, matrix: str, expert: int, model: Model) -> Tensor: ...

    @abstractmethod
    def tensor_name(self, matrix: str, expert: int) -> str: ...

    @abstractmethod
    def sample(self) -> Tensor:
        """A few stored values, by which this layer is told from others."""

    @abstractmethod
    def router(self, model: Model) -> RouterTensors | None:
        """None if the layer has no router, or chooses its experts by the token's id."""


def refuse_unknown(names: Iterable[str]) -> None:
    """To leave out a tensor of the experts would be to run other weights than the model's."""
    if name := min(names, default=""):
        raise BadInput(
            f"{printable(name[:200])} belongs to the experts and is not understood, so their weights cannot be read. "
            "--moe-model runs the layer on random weights"
        )


def matrix_shape(matrix: str, model: Model, fused: bool) -> tuple[int, int]:
    return (model.hidden, model.intermediate) if matrix == "down" else (model.intermediate * (1 + fused), model.hidden)


def own_rows(matrix: str, model: Model, fused: bool, interleaved: bool = False) -> slice:
    """Where gate and up share a tensor, gate has the first half of the rows, or else the even ones."""
    second = int(matrix == "up")
    if not fused or matrix == "down":
        return slice(None)
    return (
        slice(second, None, 2) if interleaved else slice(second * model.intermediate, (second + 1) * model.intermediate)
    )
