"""Calling a layer's function, however it hands back its output."""

from collections.abc import Callable

import torch
from torch import Tensor

from ..core.errors import KernelFailure
from ..ops.layer import LayerBatch
from .base import Call


class LayerCall:
    """The first call shows whether the function leaves its output in x. If so, it then gets a copy of x each time."""

    def __init__(self, call_on: Callable[[Tensor], Call], batch: LayerBatch, fills_out: bool) -> None:
        """`call_on` takes the tensor that is to be the function's x."""
        self._call_on, self._x, self._out, self._fills_out = call_on, batch.x, batch.out, fills_out
        self._call: Call | None = None

    def __call__(self) -> object:
        output = _output_in(self._call()) if self._call else self._first_call()
        if isinstance(output, Tensor) and output.dtype != self._out.dtype and output.dtype.is_floating_point:
            return output.to(self._out.dtype)
        return output

    def _first_call(self) -> object:
        x, original, call = self._x, self._x.clone(), self._call_on(self._x)
        output = _output_in(call())
        has_changed = not torch.equal(x, original)
        gave_nothing = output is None and not self._fills_out
        if gave_nothing and not has_changed and x.any():
            raise KernelFailure("the function returned None, and has no parameter `out`; return the output")
        gave_x = has_changed and isinstance(output, Tensor) and output.data_ptr() == x.data_ptr()
        if not (gave_nothing or gave_x):
            self._call = call
            return output
        x.copy_(original)
        # `out` has guards around it.
        copy = self._out if self._out.dtype == x.dtype and not self._fills_out else torch.empty_like(x)
        call_on_copy = self._call_on(copy)

        def in_place() -> Tensor:
            copy.copy_(x)
            call_on_copy()
            return copy

        self._call = in_place
        return in_place()


def _output_in(result: object) -> object:
    """A function may return more than its output, such as the router's logits."""
    return result[0] if isinstance(result, tuple | list) and result else result
