"""What the suite needs of a checkpoint. To add a kind of file, extend `Reader` in a file of this folder."""

from abc import ABC, abstractmethod
from collections.abc import Collection

from torch import Tensor

from ..core.errors import BadInput
from ..models.model import Model
from .stored import Stored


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
    def router(self, model: Model) -> tuple[Tensor, Tensor | None, Tensor | None] | None:
        """Its matrix, the bias of its logits, and the correction bias."""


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
