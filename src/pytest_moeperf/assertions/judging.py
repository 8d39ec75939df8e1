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
    verdict = judge(output, expected)
    if not verdict.telling and expected.exact.nan_to_num(0).any():
        problem = (
            f"nothing can be judged: with {arithmetic}, these inputs lose so much that an output of zeros would pass"
        )
        raise BadInput("\n".join([problem, *_advice(reading, arithmetic)]))
    try:
        return verdict.enforce(arithmetic).rel_error
    except KernelFailure as failure:
        cause = operation.explain(case, weights, Wrong([batch], [output], arithmetic, reference=reference))
        ending = [f"Cause: {cause}"] if cause else _advice(reading, arithmetic)
        raise KernelFailure("\n".join([str(failure), f"Weights: {reading}", *ending]), failure.kind) from None


def _advice(reading: Reading, arithmetic: Arithmetic) -> Iterator[str]:
    """For what a user most often describes wrongly."""
    is_nvfp4 = reading.format.name == "nvfp4"
    if is_nvfp4 and not arithmetic.quantizes and reading.given.name == "w13":
        yield "It is judged as W4A16. If the kernel quantizes its activations, give a1_scale and a2_scale."
    if is_nvfp4 or arithmetic.static_scales:
        yield "Global and static scales multiply codes. For a quantizer's factor g, as in 448 * 6 / amax, give 1 / g."
