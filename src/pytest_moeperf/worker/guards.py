"""Catching a kernel that writes where it should not."""

from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from ..errors import KernelFailure
from ..shared_memory import PAGE, POISON
from ..verdict import UNWRITTEN
from .trees import map_tensors, named_tensors

# Not NaN, so that adding to a band changes it. Inputs lie between NaNs instead, which a stray read carries out.
OUTPUT_BAND = 0xA5
MAX_BAND = 16 * PAGE


def poison(tensor: Tensor) -> None:
    if not tensor.is_contiguous():
        tensor.fill_(torch.nan)
        return
    content = tensor.view(-1).view(torch.uint8)
    pairs = len(content) // 2 * 2
    content[:pairs].view(torch.int16).fill_(int.from_bytes(UNWRITTEN, "little"))
    content[pairs:].fill_(UNWRITTEN[0])


class Guarded:
    """A tensor between two bands of known bytes. A `meta` tensor stands for an output."""

    def __init__(self, source: Tensor, device: str) -> None:
        self.is_output = source.is_meta
        self._band = min(max(2 * source.nbytes // PAGE, 1) * PAGE, MAX_BAND)
        self._fill = OUTPUT_BAND if self.is_output else POISON
        self._whole = torch.full((source.nbytes + 2 * self._band,), self._fill, dtype=torch.uint8, device=device)
        self._bytes = self._whole[self._band : -self._band]
        self.tensor = self._bytes.view(source.dtype).view(source.shape)
        if not self.is_output:
            self.tensor.copy_(source)
            self._original = self._bytes.clone()

    def damage(self) -> str | None:
        for side, band in (("before", self._whole[: self._band]), ("past the end of", self._whole[-self._band :])):
            if count := int((band != self._fill).sum()):
                return f"wrote {count} bytes {side}"
        return None if self.is_output or torch.equal(self._bytes, self._original) else "changed its input"


class GuardedBatch:
    def __init__(self, batch: Any, device: str, shared: dict[int, Guarded]) -> None:
        """`shared` lets batches that were given the same tensor go on sharing it."""
        self._buffers: dict[str, Guarded] = {}

        def guard(path: str, tensor: Tensor) -> Tensor:
            if id(tensor) not in shared:
                shared[id(tensor)] = Guarded(tensor, device)
            self._buffers[path] = shared[id(tensor)]
            return self._buffers[path].tensor

        self.batch = map_tensors(batch, guard, "batch")

    def poison_outputs(self) -> None:
        for buffer in self._buffers.values():
            if buffer.is_output:
                poison(buffer.tensor)

    def holds(self, tensor: Tensor) -> bool:
        address = tensor.untyped_storage().data_ptr()
        return any(buffer.tensor.untyped_storage().data_ptr() == address for buffer in self._buffers.values())

    def check(self) -> None:
        if damage := [f"{found} {path}" for path, buffer in self._buffers.items() if (found := buffer.damage())]:
            raise KernelFailure(f"the call {', and '.join(damage)}")


def mark_outputs(batches: list[Any]) -> list[Any]:
    """Outputs travel to the worker as shapes alone."""
    shapes: dict[int, Tensor] = {}

    def shape_of(_: str, tensor: Tensor) -> Tensor:
        return shapes.setdefault(id(tensor), torch.empty(tensor.shape, dtype=tensor.dtype, device="meta"))

    return [replace(batch, out=map_tensors(batch.out, shape_of)) for batch in batches]


class WeightWatch:
    """Weights are too large to copy, so each page of them, and of their guard bands, is summed."""

    def __init__(self, weights: object) -> None:
        self._tensors = named_tensors(weights, "weights")
        self._sums = {path: _page_sums(tensor) for path, tensor in self._tensors.items()}

    def check(self) -> None:
        for path, tensor in self._tensors.items():
            if not torch.equal(_page_sums(tensor), self._sums[path]):
                raise KernelFailure(f"the kernel changed {path} or wrote beside it; work on a copy")


def _page_sums(tensor: Tensor) -> Tensor:
    whole = torch.empty(0, dtype=torch.uint8, device=tensor.device).set_(tensor.untyped_storage())
    pages = len(whole) // PAGE * PAGE
    return torch.cat([whole[:pages].view(torch.int64).view(-1, PAGE // 8).sum(1), whole[pages:].long()])


def checked_output(result: object, out: Any) -> Any:
    """What a call returned, or else the buffer that it filled."""
    if not isinstance(out, Tensor):
        return out
    if isinstance(result, Tensor):
        if (result.shape, result.dtype) != (out.shape, out.dtype):
            raise KernelFailure(
                f"the call returned {result.dtype} {list(result.shape)}; it must return {out.dtype} {list(out.shape)}, "
                "or fill batch.out and return None"
            )
        return result
    parts = result if isinstance(result, tuple | list) else [result]
    if any(hasattr(part, "__array__") for part in parts) and out.isnan().all():
        raise KernelFailure(
            f"the call returned a {type(result).__name__}; return the output alone, as a tensor, or fill batch.out"
        )
    return out
