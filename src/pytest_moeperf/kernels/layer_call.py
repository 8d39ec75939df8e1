"""Calling a layer's function, however it hands back its output."""

from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor

from ..core.errors import KernelFailure
from ..ops.layer import LayerBatch
from .base import Call


@dataclass
class InPlaceUse:
    """What a function has been seen to do. Its calls share this, so that the timed ones have nothing to find out."""

    works_in_place: bool | None = None


class LayerCall:
    """The first call shows whether the function leaves its output in x. If so, it then gets a copy of x each time."""

    def __init__(self, call_on: Callable[[Tensor], Call], batch: LayerBatch, use: InPlaceUse) -> None:
        """`call_on` takes the tensor that is to be the function's x."""
        self._x, self._dtype, self._use = batch.x, batch.out.dtype, use
        # `out` has guards around it.
        self._copy = batch.out if batch.out.dtype == batch.x.dtype else torch.empty_like(batch.x)
        self._call, self._call_on_copy = call_on(batch.x), call_on(self._copy)

    def __call__(self) -> object:
        if self._use.works_in_place is None:
            output = self._first_call()
        else:
            output = self._in_place() if self._use.works_in_place else _output_in(self._call())
        if isinstance(output, Tensor) and output.dtype != self._dtype and output.dtype.is_floating_point:
            return output.to(self._dtype)
        return output

    def _first_call(self) -> object:
        x, original = self._x, self._x.clone()
        output = _output_in(self._call())
        has_changed = not torch.equal(x, original)
        if not (has_changed or x.any()):
            # An empty or zero input is its own output, and shows nothing.
            return x if output is None else output
        if output is None and not has_changed:
            raise KernelFailure("the function returned None, and has no parameter `out`; return the output")
        is_x = output is None or (has_changed and isinstance(output, Tensor) and output.data_ptr() == x.data_ptr())
        self._use.works_in_place = is_x
        if not is_x:
            return output
        x.copy_(original)
        return self._in_place()

    def _in_place(self) -> object:
        self._copy.copy_(self._x)
        output = _output_in(self._call_on_copy())
        return self._copy if output is None else output


def _output_in(result: object) -> object:
    """A function may return more than its output, such as the router's logits."""
    return result[0] if isinstance(result, tuple | list) and result else result
