"""A batch on its way to the worker, and in the worker's memory. Strides and alignment survive the journey."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ..core.errors import KernelFailure
from ..core.shared_memory import PAGE, POISON
from ..ops.changes import bits_of, same_bits
from .devices.base import Device
from .guard_pages import BetweenGuardPages, GuardPage
from .guards import poison
from .trees import map_tensors, named_tensors

# Not NaN, so that adding to a band changes it. Inputs lie between NaNs instead, which a stray read carries out.
OUTPUT_BAND = 0xA5
# A band is twice its tensor, up to this size, which holds a few rows of the widest models. Each check scans the bands.
MAX_BAND = 16 * PAGE
# Every allocator gives the first alignment, and no kernel asks for more than the second.
LEAST_ALIGNMENT, MOST_ALIGNMENT = 16, 256


@dataclass(frozen=True)
class Layout:
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    skew: int
    """The elements by which the tensor starts past an aligned address."""

    @classmethod
    def of(cls, tensor: Tensor) -> "Layout":
        # Where the allocator happened to put the storage must not count, or a test would differ from run to run.
        start = tensor.untyped_storage().data_ptr() % LEAST_ALIGNMENT + int(tensor.storage_offset()) * tensor.itemsize
        return cls(tuple(tensor.shape), tensor.stride(), start % MOST_ALIGNMENT // tensor.itemsize)

    @property
    def extent(self) -> int:
        """The elements from the first to the last, with those in the gaps."""
        steps = zip(self.shape, self.strides, strict=True)
        return 1 + sum((size - 1) * stride for size, stride in steps) if all(self.shape) else 0


@dataclass(frozen=True)
class Packed:
    spans: Any
    """The batch, with all the memory that each tensor spans in its place. Outputs have no contents."""
    layouts: dict[str, Layout]


def pack(batches: list[Any]) -> list[Packed]:
    """Batches that share a tensor go on sharing it."""
    spans: dict[int, Tensor] = {}

    def span_of(path: str, tensor: Tensor) -> Tensor:
        span = tensor.detach().as_strided((Layout.of(tensor).extent,), (1,))
        return spans.setdefault(id(tensor), torch.empty_like(span, device="meta") if _is_output(path) else span)

    layouts = ({path: Layout.of(tensor) for path, tensor in named_tensors(b, "batch").items()} for b in batches)
    return [
        Packed(map_tensors(batch, span_of, "batch"), layout) for batch, layout in zip(batches, layouts, strict=True)
    ]


def _is_output(path: str) -> bool:
    return path == "batch.out" or path.startswith(("batch.out[", "batch.out."))


class Guarded:
    """A tensor between two bands of known bytes, and maybe between guard pages too."""

    def __init__(
        self, span: Tensor, layout: Layout, memory: Tensor, start: int, region: BetweenGuardPages | None = None
    ) -> None:
        self._is_output, self._layout, self._region = span.is_meta, layout, region
        self._fill = OUTPUT_BAND if self._is_output else POISON
        band, end = min(max(2 * span.nbytes // PAGE, 1) * PAGE, MAX_BAND), start + span.nbytes
        memory[max(start - band, 0) : end + band].fill_(self._fill)
        self._bands = {"before": memory[max(start - band, 0) : start], "past the end of": memory[end : end + band]}
        self._bytes = memory[start:end]
        self.tensor = self._bytes.view(span.dtype).as_strided(layout.shape, layout.strides)
        if not self._is_output:
            self._bytes.view(span.dtype).copy_(span)
            self._original = self._bytes.clone()

    def damage(self) -> str | None:
        for side, band in self._bands.items():
            if count := np.count_nonzero(bits_of(band) != self._fill):
                return f"wrote {count} bytes {side}"
        if self._region and (trespass := self._region.trespass()):
            return trespass
        if not self._is_output:
            return None if same_bits(self._bytes, self._original) else "changed its input"
        if self._layout.extent > self.tensor.numel():
            written = (self._bytes != self._fill).view(-1, self.tensor.itemsize).any(1)
            written.as_strided(self._layout.shape, self._layout.strides).fill_(False)
            return "wrote into the gaps of" if written.any() else None
        return None


class HeldBatch:
    """A batch as the kernel gets it. A test's function uses the test's own tensors, which have no guards."""

    def __init__(self, batch: Any, guards: Mapping[str, Guarded] = {}, out_dtype: torch.dtype | None = None) -> None:
        self.batch, self._guards = batch, guards
        self.out_dtype = out_dtype
        """The dtype in which the output is judged, if the adapter asked for another."""

    def poison_outputs(self) -> None:
        for tensor in named_tensors(self.batch.out, "").values():
            poison(tensor)

    def holds(self, tensor: Tensor) -> bool:
        address = tensor.untyped_storage().data_ptr()
        return any(held.untyped_storage().data_ptr() == address for held in named_tensors(self.batch, "").values())

    def check(self) -> None:
        if damage := [f"{harm} {path}" for path, guarded in self._guards.items() if (harm := guarded.damage())]:
            raise KernelFailure(f"the call {', and '.join(damage)}")


class Buffers:
    """The memory of the batches. As in serving, new batches come to the addresses that the previous ones had."""

    def __init__(self, device: Device, guard_page: GuardPage) -> None:
        self._device, self._guard_page = device, guard_page
        self._memory: dict[tuple[int, str], Tensor] = {}

    def hold(self, batches: list[Packed], dtypes: Mapping[str, torch.dtype]) -> list[HeldBatch]:
        """`dtypes` has those that the adapter asks for, by the names of the inputs."""
        self._memory = {key: memory for key, memory in self._memory.items() if key[0] < len(batches)}
        shared: dict[int, Guarded] = {}
        return [self._hold(place, packed, dtypes, shared) for place, packed in enumerate(batches)]

    def _hold(
        self, place: int, packed: Packed, dtypes: Mapping[str, torch.dtype], shared: dict[int, Guarded]
    ) -> HeldBatch:
        guards: dict[str, Guarded] = {}

        def guard(path: str, span: Tensor) -> Tensor:
            if id(span) not in shared:
                cast = _cast(path, span, dtypes.get(path.removeprefix("batch."), span.dtype))
                shared[id(span)] = self._guarded((place, path), cast, packed.layouts[path])
            guards[path] = shared[id(span)]
            return guards[path].tensor

        batch = map_tensors(packed.spans, guard, "batch")
        return HeldBatch(batch, guards, getattr(packed.spans.out, "dtype", None) if "out" in dtypes else None)

    def _guarded(self, key: tuple[int, str], span: Tensor, layout: Layout) -> Guarded:
        skew = layout.skew * span.itemsize
        if self._guard_page.side != "none":
            region = BetweenGuardPages(self._guard_page, span.nbytes, skew)
            return Guarded(span, layout, region.memory, region.start, region)
        if len(self._memory.get(key, ())) < (size := span.nbytes + 2 * MAX_BAND + 8 * MOST_ALIGNMENT + PAGE):
            self._memory.pop(key, None)
            self._memory[key] = torch.empty(size, dtype=torch.uint8, device=self._device.name)
        memory = self._memory[key]
        start = MAX_BAND + -memory.data_ptr() % self._guard_page.alignment + skew
        self._device.confine(memory[start : start + span.nbytes])
        return Guarded(span, layout, memory, start)


def _cast(path: str, span: Tensor, dtype: torch.dtype) -> Tensor:
    if dtype != span.dtype and span.itemsize == 1:
        raise KernelFailure(f"input_dtypes cannot make {dtype} of {path}, which holds the format's codes")
    return span.to(dtype)
