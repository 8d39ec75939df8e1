"""Gate and up as one matrix, which is how most libraries take them."""

from dataclasses import replace

import torch
from torch import Tensor

from ..formats.matrices import Matrices
from ..ops.weights import LayerWeights


def gate_and_up(weights: LayerWeights, interleaved: bool = False) -> Matrices:
    """New tensors with gate's rows and then up's, or with gate in the even rows."""

    def joined(gate: Tensor, up: Tensor) -> Tensor:
        return torch.stack([gate, up], 2).flatten(1, 2) if interleaved else torch.cat([gate, up], 1)

    names = [name for name, value in vars(weights.up).items() if isinstance(value, Tensor)]
    tensors = {name: joined(getattr(weights.gate, name), getattr(weights.up, name)) for name in names}
    return replace(weights.up, rows=weights.gate.rows + weights.up.rows, **tensors)  # type: ignore[arg-type]
