"""Causes that take a kernel's rounding into account, above all another arithmetic than was declared.

Any small bug would pass under a coarser arithmetic. So one is named only if the kernel makes its very rounding errors.
"""

from dataclasses import replace

from torch import Tensor

from ...core.arithmetic import Arithmetic
from ..recipes import RECIPES
from ..rounding import DTYPES, Emulation
from ..rows import RowReference
from .evidence import Evidence, distances, rms

# Errors that have nothing to do with each other add up. The right recipe leaves a part, where roundings fell otherwise.
LEFT_OVER = 0.8
# Only the recipes whose usual error is within this factor of the kernel's are tried, on this many rows.
NEAR, ROWS = 4, 4
# Against an emulation with its own codes, a kernel has about this share of its noise left.
FLIPPED = 0.4


def likeliest_recipe(evidence: Evidence, reference: RowReference, declared: Arithmetic) -> Arithmetic | None:
    comparable = (evidence.errors.isfinite() & (evidence.errors > 0)).nonzero()[:, 0]
    if not len(comparable):
        return None
    # The worst rows may be wrong for another reason.
    by_error = comparable[evidence.errors[comparable].argsort(stable=True)]
    rows = by_error[len(by_error) // 2 :][: min(ROWS, evidence.most_rows // 2)]
    error, matmuls = rms(evidence.errors[rows]), len(evidence.correct.names)
    has_static_scales = any(stack.stored.input_scales is not None for stack in evidence.correct.stacks.values())
    dtype, left_over = reference.batches[0].out.dtype, {}
    for recipe in RECIPES:
        if recipe.static_scales and not has_static_scales:
            continue
        emulation = Emulation(replace(recipe, quantized_input=declared.quantized_input and recipe.quantizes), dtype)
        # A float32 layer may have matmuls in 16 bits.
        usual = Emulation(emulation.arithmetic, DTYPES.get(recipe.activations or "", dtype)).typical_error(
            1, matmuls, 0
        )
        if not usual / NEAR < error < usual * NEAR:
            continue
        # A scale per tensor depends on all the rows, and for any other these few will do.
        if recipe.needs_peaks:
            output = reference.expected(emulation.arithmetic).emulated[rows]
        else:
            output = _output(evidence, emulation, rows)
        left_over[emulation.arithmetic] = rms(distances(evidence.got[rows], output))
    likeliest = min(left_over, key=left_over.__getitem__, default=None)
    return likeliest if likeliest and likeliest != declared and left_over[likeliest] < LEFT_OVER * error else None


def _output(evidence: Evidence, emulation: Emulation, rows: Tensor) -> Tensor:
    correct = evidence.correct

    def matmul(name: str, place: int, x: Tensor) -> Tensor:
        x = emulation.round(x) if name == "down" else x
        return emulation.round(emulation.of_matmul(name).products(x.double(), x, correct.stacks[name].stored, place)[1])

    return replace(correct, matmul=matmul).output(evidence.rows[rows])


def as_quantized(evidence: Evidence, reference: RowReference, declared: Arithmetic) -> Evidence:
    """With the activations quantized as declared, a mistake shows that is no larger than FP8's or FP4's noise."""
    correct, emulation = evidence.correct, Emulation(declared, reference.batches[0].out.dtype)

    def operand(name: str, place: int, x: Tensor) -> Tensor:
        own = emulation.of_matmul(name)
        return own.operand(own.round(x), own.static_scales(correct.stacks[name].stored, {place: len(x)}))

    expected = reference.expected(declared).emulated
    return replace(
        evidence, correct=replace(correct, operand=operand), expected=expected, noise=FLIPPED * evidence.noise
    )
