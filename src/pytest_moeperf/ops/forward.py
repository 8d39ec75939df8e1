"""One expert's forward pass, stated once for the exact reference, the emulation and the unquantized weights."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, fields

from torch import Tensor
from torch.nn.functional import silu

from ..models.model import Model
from ..row import Detail

Versions = tuple[Tensor, ...]
"""The same values in several arithmetics. They go through the layer together, so each matrix is decoded once."""

ACTIVATIONS: dict[str, Callable[[Tensor, Tensor], Tensor]] = {
    "silu": lambda gate, up: silu(gate) * up,
}


@dataclass(frozen=True)
class LayerDescription:
    """What the suite computes for a model, apart from its shape."""

    activation: str = "silu"

    @property
    def details(self) -> dict[str, Detail]:
        """Only what differs from the defaults, so that a new field changes no existing fingerprint."""
        return {f.name: getattr(self, f.name) for f in fields(self) if getattr(self, f.name) != f.default}


def describe_layer(model: Model) -> LayerDescription:
    return LayerDescription(model.activation) if model.activation in ACTIVATIONS else LayerDescription()


def activation_note(model: Model) -> str | None:
    if model.activation in ACTIVATIONS:
        return None
    return f"{model} uses {model.activation}, but the suite runs its shape with SiLU"


def expert_output(
    layer: LayerDescription,
    x: Versions,
    project: Callable[[str, Versions], Versions],
    roundings: Sequence[Callable[[Tensor], Tensor]],
) -> Versions:
    """`project` multiplies by the named matrix. Each version has its own rounding for the step in between."""
    activate = ACTIVATIONS[layer.activation]
    steps = zip(roundings, project("gate", x), project("up", x), strict=True)
    return project("down", tuple(rounded(activate(gate, up)) for rounded, gate, up in steps))
