"""For a library that takes bare addresses, and so knows nothing of strides."""

from collections.abc import Callable
from dataclasses import fields, replace
from typing import Any

import torch
from torch import Tensor

from .base import Call


def bind_dense(batch: Any, bind: Callable[[Any], Call]) -> Call:
    """Takes a batch and an adapter's own `bind`, and returns a call for which that `bind` got only dense tensors.

    Any others are copied within the call, as a caller of the library would have to.
    """
    tensors = {f.name: value for f in fields(batch) if isinstance(value := getattr(batch, f.name), Tensor)}
    dense = {
        name: torch.empty(tensor.shape, dtype=tensor.dtype, device=tensor.device)
        for name, tensor in tensors.items()
        if not tensor.is_contiguous()
    }
    call = bind(replace(batch, **dense))

    def staged() -> None:
        for name in dense.keys() - {"out"}:
            dense[name].copy_(tensors[name])
        call()
        if "out" in dense:
            batch.out.copy_(dense["out"])

    return staged if dense else call
