"""The end of a script, which compares the output with the reference under the suite's tolerances."""

from dataclasses import dataclass

import torch
from torch import Tensor

from ...core.arithmetic import Arithmetic
from ...ops import operation_of
from ...ops.base import Reference
from ...ops.rows import RowReference
from ...ops.verdict import TOKEN_MULTIPLE, tolerances
from ...worker.trees import named_tensors

DIFFERENCE = f"""\
# `expected` is computed in float64. `tolerance` is {TOKEN_MULTIPLE:g} times the rounding error of a correct kernel.
expected, tolerance = data["expected"], data["tolerance"]
difference = got - expected"""
TOKENS = """\
error = difference.norm(dim=1) / expected.norm(dim=1).clamp(min=1e-300)
if not (error <= tolerance).all():
    row = (error - tolerance).argmax()
    problems.append(f"row {row} has a relative error of {error[row]:.2%}, and the tolerance is {tolerance[row]:.2%}")"""
NAN_ROWS = "nan_rows = expected.isnan().any(1)"
KEEPS_NAN = """\
if got[nan_rows].isfinite().all(1).any():
    problems.append("a token whose input holds a NaN has a finite output")"""
WITHOUT_NAN_ROWS = "difference[nan_rows] = expected[nan_rows] = 0"
# Each of these has the limit of the same name in `Tolerances`.
FINER = {
    "overall": """\
if (error / tolerance).square().nanmean().sqrt() > {limit:.4g}:
    problems.append(f"the rows have a mean relative error of {{error.mean():.2%}}, more than rounding explains")""",
    "element": """\
if (difference.abs().amax(1) > {limit:.4g} * tolerance * expected.square().mean(1).sqrt()).any():
    problems.append(f"an element is off by {{difference.abs().max():.3g}}, more than rounding explains")""",
    "gain": """\
gain = ((difference * expected).sum(1) / expected.square().sum(1)).nanmean()
if gain.abs() > {limit:.4g}:
    problems.append(f"the output is scaled by {{1 + gain:.4f}}, more than rounding explains")""",
}
BYTES = """\
if not torch.equal({output}.cpu().flatten().view(torch.uint8), data["expected {output}"]):
    problems.append("{output} has wrong bytes")"""


@dataclass(frozen=True)
class Comparison:
    statements: list[str]
    data: dict[str, Tensor]

    def rejects(self, got: Tensor) -> bool:
        """Whether these statements find fault with the judged part of an output."""
        problems: list[str] = []
        data = {name: tensor.clone() for name, tensor in self.data.items()}
        exec("\n".join(self.statements), {"torch": torch, "data": data, "got": got.double(), "problems": problems})
        return bool(problems)


def row_comparison(reference: RowReference, arithmetic: Arithmetic, got: Tensor | None) -> Comparison:
    """It judges `got`. The finer measures are added only if the faulty output needs them, to keep the script short."""
    expected = reference.expected(arithmetic)
    limits = tolerances(expected)
    statements = [DIFFERENCE]
    if expected.exact.isnan().any():
        statements += [NAN_ROWS, KEEPS_NAN, WITHOUT_NAN_ROWS] if expected.keeps_nan else [NAN_ROWS, WITHOUT_NAN_ROWS]
    plain = Comparison([*statements, TOKENS], {"expected": expected.exact.clone(), "tolerance": limits.rows})
    if got is None or plain.rejects(got):
        return plain
    finer = (code.format(limit=getattr(limits, name)) for name, code in FINER.items() if getattr(limits, name))
    comparisons = (Comparison([*plain.statements, code], plain.data) for code in finer)
    return next((comparison for comparison in comparisons if comparison.rejects(got)), plain)


def comparison_of(reference: Reference, arithmetic: Arithmetic, got: Tensor | None, outputs: list[str]) -> Comparison:
    """`outputs` are the script's expressions for the tensors of the output."""
    if not isinstance(reference, RowReference):
        exact = named_tensors(reference.first_exact(), "").values()
        data = {
            f"expected {output}": tensor.contiguous().flatten().view(torch.uint8).clone()
            for output, tensor in zip(outputs, exact, strict=True)
        }
        return Comparison([BYTES.format(output=output) for output in outputs], data)
    (output,), (batch,) = outputs, reference.batches
    rows = row_comparison(reference, arithmetic, got)
    output = output if output.isidentifier() else f"({output})"
    statements, data = [f"got = {output}.cpu().double()"], dict(rows.data)
    numbers = torch.arange(batch.out.shape[:-1].numel()).view(*batch.out.shape[:-1], 1)
    judged = operation_of(reference.case).judged_part(batch, numbers)
    if judged.shape != numbers.shape:
        statements.append('got = got.flatten(0, -2)[data["rows"]]  # The other rows may hold anything.')
        data["rows"] = judged.flatten().clone()
    return Comparison([*statements, *rows.statements], data)
