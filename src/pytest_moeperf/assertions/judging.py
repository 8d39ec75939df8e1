"""From the suite's terms to a verdict and its message."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import wraps
from typing import Any, ParamSpec

import torch
from torch import Tensor

from ..core.arithmetic import Arithmetic
from ..core.errors import BadInput, KernelFailure
from ..ops import Case, operation_of
from ..ops.base import Wrong
from ..ops.rows import RowReference
from ..ops.verdict import judge
from .matrices import Reading

Arguments = ParamSpec("Arguments")


def assertion(check: Callable[Arguments, float]) -> Callable[Arguments, float]:
    """The check runs under torch's own defaults, and its errors point at the user's line."""

    @wraps(check)
    def checked(*arguments: Arguments.args, **keywords: Arguments.kwargs) -> float:
        __tracebackhide__ = True
        try:
            with _torch_defaults():
                return check(*arguments, **keywords)
        except (BadInput, KernelFailure) as error:
            raise error.with_traceback(None) from None

    return checked


@contextmanager
def _torch_defaults() -> Iterator[None]:
    """Tests of GPU kernels often change the default device or dtype, or run under autocast."""
    dtype, precision = torch.get_default_dtype(), torch.backends.mkldnn.matmul.fp32_precision  # type: ignore[attr-defined]
    torch.set_default_dtype(torch.float32)
    torch.backends.mkldnn.matmul.fp32_precision = "ieee"  # type: ignore[attr-defined]
    try:
        with torch.device("cpu"), torch.autocast("cpu", enabled=False):
            yield
    finally:
        torch.set_default_dtype(dtype)
        torch.backends.mkldnn.matmul.fp32_precision = precision  # type: ignore[attr-defined]


def kernel_error(
    case: Case, weights: object, batch: Any, output: Tensor, arithmetic: Arithmetic, unit: str, reading: Reading
) -> float:
    """It raises if the output is wrong. `unit` is what a row of the output is called."""
    operation = operation_of(case)
    reference = operation.reference(case, weights, [batch], lambda _: None)
    assert isinstance(reference, RowReference)
    expected = replace(reference.expected(arithmetic), unit=unit)
    if len(expected.exact) and not expected.size.isfinite().any():
        raise BadInput(f"nothing can be judged: with these inputs, weights and scales, every {unit} is NaN or infinite")
    try:
        verdict = judge(output, expected).enforce(arithmetic)
    except KernelFailure as failure:
        cause = operation.explain(case, weights, Wrong([batch], [output], arithmetic, reference=reference))
        lines = [str(failure), f"Weights: {reading}", *([f"Cause: {cause}"] if cause else [])]
        raise KernelFailure("\n".join(lines), failure.kind) from None
    if not verdict.telling and expected.exact.nan_to_num(0).any():
        raise BadInput(
            f"nothing can be judged: with {arithmetic}, these inputs lose so much that an output of zeros would pass."
            + (" A static scale multiplies the codes; is its inverse given?" if arithmetic.static_scales else "")
        )
    return verdict.rel_error
