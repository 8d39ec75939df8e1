"""Static scales for a layer's activations, found as a checkpoint's are: from the largest value on sample tokens."""

from dataclasses import replace

import torch
from torch import Tensor

from ..core.shared_memory import shared_empty
from ..formats.base import ROWS_AT_ONCE
from ..formats.floats import normal
from ..formats.fp4 import Nvfp4
from ..formats.fp8 import Fp8Tensor
from ..formats.matrices import Matrices
from .base import generator
from .case import Case

# The formats whose layers have static scales, each with the largest value that a scale of 1 can express.
CALIBRATED = {Fp8Tensor.name: Fp8Tensor.largest, Nvfp4.name: Nvfp4.largest}
SAMPLE_TOKENS = 32
# A real calibration sees far more tokens, and so larger values. Experts differ, so that another's scale shows.
HEADROOM = (2, 6)


def with_input_scales(case: Case, gate: Matrices, up: Matrices, down: Matrices) -> tuple[Matrices, Matrices, Matrices]:
    """Gate and up share their input, and so its scales."""
    if case.format not in CALIBRATED:
        return gate, up, down
    x = normal(SAMPLE_TOKENS, up.columns, generator(case, "calibration", up.columns)).double()
    # The rows of synthetic weights are all alike, so a few stand for the rest.
    rows = slice(0, up.rows if case.source else min(up.rows, ROWS_AT_ONCE))
    inward, downward = (shared_empty((case.experts,), torch.float32) for _ in range(2))
    for expert in range(case.experts):
        ups = _projected(x, up, expert, rows)
        activated = case.description.activate(_projected(x, gate, expert, rows) if gate.rows else ups, ups)
        headrooms = generator(case, "headroom", expert).uniform(*HEADROOM, 2)
        for scales, values, headroom in zip((inward, downward), (x, activated), headrooms, strict=True):
            # The last bits of a matmul depend on the CPU, and a case's bytes must not.
            peak = float(values.abs().max().bfloat16()) or 1
            scales[expert] = peak * headroom / CALIBRATED[case.format]
    return replace(gate, input_scales=inward), replace(up, input_scales=inward), replace(down, input_scales=downward)


def _projected(x: Tensor, matrices: Matrices, expert: int, rows: slice) -> Tensor:
    weights = matrices.globally_scaled(matrices.format.decode(matrices.encoded_rows(expert, rows)), expert)
    output = x @ weights.double().T
    return output if matrices.bias is None else output + matrices.bias[expert, rows]
