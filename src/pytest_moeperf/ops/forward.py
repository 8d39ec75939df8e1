"""One expert's forward pass, stated once for the exact reference, the emulation and the unquantized weights."""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, fields

import torch
from torch import Tensor
from torch.nn.functional import gelu, silu

from ..core.errors import one_of
from ..core.row import Detail
from ..models.model import ACTIVATION_SETTINGS, Model

Versions = tuple[Tensor, ...]
"""The same values in several arithmetics. They go through the layer together, so each matrix is decoded once."""


@dataclass(frozen=True)
class Activation:
    function: Callable[[Tensor, Tensor, "LayerDescription"], Tensor]
    """It takes gate and up."""
    gated: bool = True


def _clamped(gate: Tensor, up: Tensor, layer: "LayerDescription") -> tuple[Tensor, Tensor]:
    limit = layer.limit or math.inf
    return gate.clamp(max=limit), up.clamp(-limit, limit)


def _clamped_silu(gate: Tensor, up: Tensor, layer: "LayerDescription") -> Tensor:
    gate, up = _clamped(gate, up, layer)
    return silu(gate) * up


def _swiglu_oai(gate: Tensor, up: Tensor, layer: "LayerDescription") -> Tensor:
    gate, up = _clamped(gate, up, layer)
    return gate * torch.sigmoid(layer.alpha * gate) * (up + 1)


def _soft_caps(gate: Tensor, up: Tensor, layer: "LayerDescription") -> Tensor:
    def capped(values: Tensor, cap: float) -> Tensor:
        return torch.tanh(values / cap) * cap if cap else values

    return capped(gate, layer.limit) * torch.sigmoid(gate) * capped(up, layer.up_limit)


ACTIVATIONS = {
    "silu": Activation(lambda gate, up, _: silu(gate) * up),
    "gelu": Activation(lambda gate, up, _: gelu(gate) * up),
    "gelu_tanh": Activation(lambda gate, up, _: gelu(gate, approximate="tanh") * up),
    "relu2": Activation(lambda gate, up, _: up.relu().square(), gated=False),
    "ungated_gelu": Activation(lambda gate, up, _: gelu(up), gated=False),
    "clamped_silu": Activation(_clamped_silu),
    "silu_then_clamp": Activation(lambda gate, up, layer: torch.mul(*_clamped(silu(gate), up, layer))),
    "swiglu_oai": Activation(_swiglu_oai),
    "soft_caps": Activation(_soft_caps),
}
LAYER_FEATURES = (*list(ACTIVATIONS)[1:], "biases", "weights_on_input")
"""What an adapter may declare besides gated SiLU."""


@dataclass(frozen=True)
class LayerDescription:
    """What the suite computes for a model, apart from its shape. `Model` explains the fields."""

    activation: str = "silu"
    limit: float = 0
    up_limit: float = 0
    alpha: float = 1.702
    biases: bool = False
    weights_on_input: bool = False

    @property
    def gated(self) -> bool:
        return ACTIVATIONS[self.activation].gated

    @property
    def clamps(self) -> bool:
        """A vector minimum or maximum may drop a NaN, as IEEE 754 allows, and the libraries' clamps do."""
        return bool(self.limit or self.up_limit) or self.activation == "relu2"

    def activate(self, gate: Tensor, up: Tensor) -> Tensor:
        """The step between the matmuls, in torch. An ungated layer ignores `gate`."""
        return ACTIVATIONS[self.activation].function(gate, up, self)

    @property
    def features(self) -> list[str]:
        return [name for name in LAYER_FEATURES if name == self.activation or getattr(self, name, False)]

    @property
    def words(self) -> list[str]:
        """For a test's id."""
        numbers = "_".join(f"{value:g}" for value in self.details.values() if isinstance(value, float))
        return [f"{name}{numbers}" if name == self.activation else name for name in self.features]

    @property
    def details(self) -> dict[str, Detail]:
        """Only what differs from the defaults, so that a new field changes no existing fingerprint."""
        return {f.name: getattr(self, f.name) for f in fields(self) if getattr(self, f.name) != f.default}


def w13_order_of(named: str | None, activation: str) -> str:
    """How gate and up lie in one matrix. gpt-oss's are interleaved in its checkpoint, and stay so in its libraries."""
    usual = "interleaved" if activation == "swiglu_oai" else "gate_up"
    return one_of("w13_order", named or usual, ("gate_up", "up_gate", "interleaved"))


def describe_layer(model: Model) -> LayerDescription:
    name = model.activation
    settings = {setting: float(getattr(model, setting)) for setting in ACTIVATION_SETTINGS[name]}
    return LayerDescription(name, biases=model.biases, weights_on_input=model.weights_on_input, **settings)


def model_notes(model: Model) -> Iterator[str]:
    """The ways in which what runs under a model's name may not be that model's layer."""
    yield from (f"{model}: {note}" for note in model.facts.notes)


def expert_output(
    layer: LayerDescription,
    x: Versions,
    mixes: Versions,
    project: Callable[[str, Versions], Versions],
    roundings: Sequence[Callable[[Tensor], Tensor]],
) -> Versions:
    """The output times its routing weights. `project` multiplies by the named matrix, and adds its bias.

    Each version has its own routing weights, and its own rounding for the steps in between.
    """
    if layer.weights_on_input:
        x = tuple(rounded(values * mix) for rounded, values, mix in zip(roundings, x, mixes, strict=True))
    ups = project("up", x)
    steps = zip(roundings, project("gate", x) if layer.gated else ups, ups, strict=True)
    outputs = project("down", tuple(rounded(layer.activate(gate, up)) for rounded, gate, up in steps))
    return outputs if layer.weights_on_input else tuple(map(torch.mul, outputs, mixes))
