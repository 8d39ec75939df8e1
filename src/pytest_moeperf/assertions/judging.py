"""From the suite's terms to a verdict and its message."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import wraps
from typing import Any, ParamSpec

import torch
from torch import Tensor

from ..core.arithmetic import Arithmetic
from ..core.errors import BadInput, KernelFailure
from ..formats.base import Format
from ..ops import Case, operation_of
from ..ops.base import Wrong
from ..ops.rounding import forget_decoded
from ..ops.rows import RowReference
from ..ops.verdict import judge
from .arguments import dtype_name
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
        finally:
            # The cache would keep the user's weights alive, on a GPU too.
            forget_decoded()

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


@dataclass(frozen=True)
class Wording:
    """What the messages need to know."""

    unit: str
    """What a row of the output is called."""
    weights: Reading
    advice: Sequence[str]
    """For what users most often describe wrongly. It is given where no cause is found."""


def kernel_error(
    case: Case, weights: object, batch: Any, output: Tensor, arithmetic: Arithmetic, wording: Wording, has_work: bool
) -> float:
    """It raises if the output is wrong. Without work, as for inputs that are all zero, zeros are a telling output."""
    operation = operation_of(case)
    reference = operation.reference(case, weights, [batch], lambda _: None)
    assert isinstance(reference, RowReference)
    expected = replace(reference.expected(arithmetic), unit=wording.unit)
    verdict = judge(output, expected)
    if not expected.size.isfinite().any():
        raise BadInput(f"nothing can be judged: with these inputs and weights, every {wording.unit} is NaN or infinite")
    if expected.overflows:
        raise BadInput(f"nothing can be judged: these inputs overflow {dtype_name(batch.out.dtype)}")
    if has_work and not verdict.telling:
        reason = (
            f"with {arithmetic}, the noise is so large" if expected.size.any() else "so many weights or scales are zero"
        )
        raise BadInput(
            "\n".join([f"nothing can be judged: {reason} that an output of zeros would pass", *wording.advice])
        )
    try:
        return verdict.enforce(arithmetic).rel_error
    except KernelFailure as failure:
        cause = operation.explain(case, weights, Wrong([batch], [output], arithmetic, reference=reference))
        was_inferred = wording.weights.layout or wording.weights.given.is_transposed
        lines = [str(failure), *([f"Weights: {wording.weights}"] if was_inferred else [])]
        lines += [f"Cause: {cause}"] if cause else wording.advice
        raise KernelFailure("\n".join(lines), failure.kind) from None


def common_advice(weights: Format, arithmetic: Arithmetic, dtype: torch.dtype) -> Iterator[str]:
    if weights.name == "nvfp4" or arithmetic.static_scales:
        yield "Global and static scales multiply codes. For a quantizer's factor g, as in 448 * 6 / amax, give 1 / g."
    if dtype == torch.float32 and arithmetic == Arithmetic():
        yield "The tolerance is that of float32. If the kernel works in 16 bits, give the tensors in that dtype."
