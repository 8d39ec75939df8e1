"""Gate and up as one matrix, which is how most libraries take them."""

from dataclasses import replace

import torch
from torch import Tensor

from ..core.errors import BadInput
from ..formats.base import Format
from ..formats.fp8 import Fp8Block, Fp8Tensor
from ..formats.matrices import Matrices
from ..ops.weights import LayerWeights


def gate_and_up(weights: LayerWeights, interleaved: bool = False) -> Matrices:
    """Takes a layer's weights, and returns new `Matrices` with gate's rows and then up's, or gate in the even rows.

    Its `global_scales` are [experts, 2], gate's and up's, so to `decode` NVFP4 use those two matrices. They have one
    input, and so the same `input_scales`. For an ungated layer it is a copy of up.
    """
    gate, up = weights.gate, weights.up
    tensors = {name: value for name, value in vars(up).items() if isinstance(value, Tensor)}
    reason = gate.rows and why_not_joined(gate.format, up.format, gate.rows, interleaved)
    if reason:
        raise BadInput(reason)
    shared = ("input_scales", "scales") if isinstance(up.format, Fp8Tensor) else ("input_scales",)

    def joined(name: str) -> Tensor:
        if name in shared or not gate.rows:
            return tensors[name].clone()
        pair = [getattr(gate, name), tensors[name]]
        if name == "global_scales":
            return torch.stack(pair, 1)
        rows = 2 if up.format.transposed and name != "bias" else 1
        return torch.stack(pair, rows + 1).flatten(rows, rows + 1) if interleaved else torch.cat(pair, rows)

    return replace(up, rows=gate.rows + up.rows, **{name: joined(name) for name in tensors})  # type: ignore[arg-type]


def why_not_joined(gate: Format, up: Format, rows: int, interleaved: bool) -> str | None:
    if gate != up:
        return "gate and up are one matrix, so they must have one format"
    if isinstance(gate, Fp8Block) and interleaved:
        return "to interleave gate and up would mix their blocks of scales"
    if isinstance(gate, Fp8Block) and rows % gate.row_group:
        return "gate and up are one matrix, so gate must end with a whole block of scales"
    return None
