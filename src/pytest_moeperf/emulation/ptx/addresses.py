"""Saying where an address is, by the names that the user gave to tensors."""

import inspect
from collections.abc import Mapping, Sequence

from torch import Tensor

Span = tuple[int, int]
# An address is near a tensor if it is within so many times its size.
NEAR, LEAST_SIZE = 16, 4096


def span_of(tensor: Tensor) -> Span:
    last = sum((size - 1) * stride for size, stride in zip(tensor.shape, tensor.stride(), strict=True))
    return tensor.data_ptr(), tensor.data_ptr() + (last + 1) * tensor.itemsize


def describe_address(address: int, named: Mapping[str, Span], unnamed: Sequence[Span]) -> str:
    """Compiled host code passes bare addresses, so the variables of its callers are searched too."""
    variables = _callers_tensors()
    for name, tensor in variables:
        span = span_of(tensor)
        was_given = any(not _distance(start, span) for start, _ in named.values())
        if tensor.is_cpu and not _distance(address, span) and not was_given:
            return f"offset {address - span[0]} of `{name}`, which is on the CPU; move it with .cuda()"
    # Of spans that are equally near, the first is taken.
    spans = [(f"`{name}`", span) for name, span in named.items()]
    spans += [(f"`{name}`", span_of(tensor)) for name, tensor in variables if tensor.is_cuda]
    spans += [("a tensor", span) for span in unnamed]
    near = [entry for entry in spans if _distance(address, entry[1]) <= NEAR * max(_size(entry[1]), LEAST_SIZE)]
    if not near:
        return f"the address {address:#x}, which is near no tensor on the GPU; it may be the CPU's, or freed"
    name, span = min(near, key=lambda entry: _distance(address, entry[1]))
    return f"offset {address - span[0]} of {name}, which has {_size(span)} bytes"


def _size(span: Span) -> int:
    return span[1] - span[0]


def _distance(address: int, span: Span) -> int:
    return max(span[0] - address, address - span[1] + 1, 0)


def _callers_tensors() -> list[tuple[str, Tensor]]:
    """The innermost come first."""
    tensors, frame = [], inspect.currentframe()
    while frame := frame and frame.f_back:
        if frame.f_globals.get("__package__") != __package__:
            variables = frame.f_locals.items()
            tensors += [(name, value) for name, value in variables if issubclass(type(value), Tensor) and value.numel()]
    return tensors
