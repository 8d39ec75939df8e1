"""The bound calls of one kernel: one for each batch and each copy of the layer."""

from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from time import perf_counter
from typing import Any

import torch
from torch import Tensor

from ..core.counts import CallCounts
from ..core.errors import KernelFailure
from ..emulation.ptx.configs import Launches
from ..emulation.ptx.counting import CallCounter
from ..kernels.base import Call, Kernel
from ..ops import Case, operation_of
from .buffers import HeldBatch
from .devices.base import Device
from .guards import checked_output, poison
from .trees import map_tensors


@dataclass(frozen=True)
class Ran:
    output: Any
    isa: str
    """The instruction set that the adapter names for the call."""
    tiles: dict[str, int]
    """The emulated tile instructions that the call executed, by kind."""
    launches: Launches = field(default_factory=Launches)
    """Those of the call on the emulated GPU."""
    counts: CallCounts | None = None


class Rotation:
    """The calls go over the copies first, and then over the batches. A place is the number of a call."""

    def __init__(
        self, case: Case, kernels: Sequence[Kernel], earlier: list[list[Call]], batches: list[HeldBatch], device: Device
    ) -> None:
        """Each list in `earlier` has a call for each batch, which is made before a checked call on that batch."""
        self.case, self.operation, self.batches, self.device = case, operation_of(case), batches, device
        self._kernels, self._earlier, self._returned = kernels, earlier, False
        self.calls = [bound(kernel, held.batch) for held in batches for kernel in kernels]

    def draw_of(self, place: int) -> int:
        return place // len(self._kernels)

    def bind_again(self, place: int) -> float:
        """Returns the seconds that it took."""
        start = perf_counter()
        call = bound(self._kernels[place % len(self._kernels)], self.batches[self.draw_of(place)].batch)
        seconds = perf_counter() - start
        self.calls[place] = call
        return seconds

    def warm_up(self) -> None:
        for call in self.calls:
            call()
        self.device.synchronize()

    def run(self, layer: int, draw: int, count_tiles: Callable[[], Counter[str]] = Counter) -> Ran:
        """Make one call. It fails if the call touched anything else."""
        held, place = self.batches[draw], draw * len(self._kernels) + layer
        self._prepare(draw)
        call, results = self.calls[place], []
        # An adapter that watches a call to learn its instruction set watches this one.
        case, before = replace(self.case, tokens=self.operation.token_count(self.case, held.batch)), count_tiles()
        isa = self._kernels[layer].isa(case, lambda: results.append(call()))
        result = results[-1] if results else call()
        tiles = dict(count_tiles() - before)
        returned = [part for part in (result if isinstance(result, tuple) else [result]) if isinstance(part, Tensor)]
        if self.device.name != "cuda" and any(tensor.device.type == "cuda" for tensor in returned):
            raise KernelFailure('the host\'s clock cannot time a GPU; write an adapter with hardware = Needs("cuda")')
        fresh = [tensor for tensor in returned if type(tensor) is Tensor and not held.holds(tensor)]
        if fresh and not self._returned:
            # A call that only hands back what `bind` computed would be timed doing nothing.
            self._returned = True
            with torch.inference_mode():
                for tensor in fresh:
                    poison(tensor)
            result = call()
        self.device.synchronize()
        held.check()
        return Ran(self.kept(place, self.output(place, result)), str(isa), tiles)

    def count(self) -> Ran:
        """Make the first call again, after `run`, and count what it launches on the emulated GPU."""
        counter = CallCounter()
        self._prepare(0)
        result = counter.call(self.calls[0])
        self.device.synchronize()
        self.batches[0].check()
        return Ran(self.kept(0, self.output(0, result)), "", {}, counts=counter.counts())

    def repeat(self, place: int) -> Any:
        """Make a call that `run` has made before, without its slow checks. Returns the output, where it lies."""
        self._prepare(self.draw_of(place))
        result = self.calls[place]()
        self.device.synchronize()
        return self.output(place, result)

    def _prepare(self, draw: int) -> None:
        for calls in self._earlier:
            calls[draw]()
        self.batches[draw].poison_outputs()

    def output(self, place: int, result: object) -> Any:
        """The part that is judged, where it lies. `result` is what the call returned."""
        batch = self.batches[self.draw_of(place)].batch
        return self.operation.judged_part(batch, checked_output(result, batch.out))

    def comparable(self, place: int, kept: Any) -> Tensor:
        tensor: Tensor = self.operation.comparable(self.batches[self.draw_of(place)].batch, kept)
        return tensor

    def kept(self, place: int, output: Any) -> Any:
        """A copy that later calls leave alone."""
        dtype = self.batches[self.draw_of(place)].out_dtype
        return map_tensors(output, lambda _, tensor: tensor.detach().to("cpu", dtype or tensor.dtype, copy=True))


def bound(kernel: Kernel, batch: Any) -> Call:
    call: object = kernel.bind(batch)
    if not callable(call):
        raise KernelFailure(f"bind() must return the call to make, such as `lambda: ...`, not a {type(call).__name__}")
    return call
