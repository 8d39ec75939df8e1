"""Whether a kernel is correct, but has another arithmetic than was declared.

Any small bug would pass under a coarser arithmetic. So one is named only if the kernel makes its very rounding errors.
"""

from dataclasses import replace

import torch
from torch import Tensor

from ...core.arithmetic import Arithmetic
from ..recipes import RECIPES
from ..rounding import Emulation
from .evidence import Evidence, distances, rms

# Errors that have nothing to do with each other add up. The right recipe leaves a part, where roundings fell otherwise.
LEFT_OVER = 0.8
# Only the recipes whose usual error is within this factor of the kernel's are tried, on this many rows.
NEAR, ROWS = 4, 4


def likeliest_recipe(evidence: Evidence, declared: Arithmetic, dtype: torch.dtype) -> Arithmetic | None:
    comparable = (evidence.errors.isfinite() & (evidence.errors > 0)).nonzero()[:, 0]
    if not len(comparable):
        return None
    # The worst rows may be wrong for another reason.
    by_error = comparable[evidence.errors[comparable].argsort(stable=True)]
    rows = by_error[len(by_error) // 2 :][: min(ROWS, evidence.most_rows // 2)]
    error, matmuls = rms(evidence.errors[rows]), len(evidence.correct.names)
    has_static_scales = any(stack.stored.input_scales is not None for stack in evidence.correct.stacks.values())
    left_over = {}
    for recipe in RECIPES:
        if recipe.static_scales and not has_static_scales:
            continue
        emulation = Emulation(replace(recipe, quantized_input=declared.quantized_input and recipe.quantizes), dtype)
        usual = Emulation(recipe, dtype).typical_error(1, matmuls, 0) + _rounding(recipe)
        if usual / NEAR < error < usual * NEAR:
            left_over[emulation.arithmetic] = rms(distances(evidence.got[rows], _output(evidence, emulation, rows)))
    likeliest = min(left_over, key=left_over.__getitem__, default=None)
    return likeliest if likeliest and likeliest != declared and left_over[likeliest] < LEFT_OVER * error else None


def _rounding(recipe: Arithmetic) -> float:
    """For a float32 layer whose matmuls take fewer bits."""
    return {"bf16": 0.003, "fp16": 0.0004, "tf32": 0.001}.get(recipe.activations or "", 0)


def _output(evidence: Evidence, emulation: Emulation, rows: Tensor) -> Tensor:
    correct = evidence.correct

    def matmul(name: str, place: int, x: Tensor) -> Tensor:
        x = emulation.round(x) if name == "down" else x
        return emulation.round(emulation.of_matmul(name).products(x.double(), x, correct.stacks[name].stored, place)[1])

    return replace(correct, matmul=matmul).output(evidence.rows[rows])
