"""What the suite needs of a device. Class members are used in pytest, and instance methods in the worker."""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from time import perf_counter
from typing import ClassVar, Literal

import torch
from torch import Tensor

from ...core.row import DeviceState
from ...kernels.base import Call
from ...ops.rounding import DTYPES

Peak = Literal["read", "copy", "bf16", "fp16", "fp32", "int8", "fp8"]
# Only the fastest call counts, and a fifth of a second has enough calls for one to be undisturbed.
PEAK_SECONDS, PEAK_CALLS = 0.2, 1000


@dataclass(frozen=True)
class Gpu:
    name: str
    uuid: str
    free_memory: int
    total_memory: int


class Monitor:
    """Watches a device from pytest's process while a kernel is timed on it."""

    def read(self) -> None:
        pass

    def state(self, reported: DeviceState) -> DeviceState:
        """What the worker reported, together with what was read here."""
        return reported


class Device(ABC):
    name: ClassVar[str]
    """torch's name for it, which is what tensors are placed by."""
    markers: ClassVar[tuple[str | None, ...]]
    """The hardware markers of the kernels that run on it. None stands for a kernel without one."""
    timer: ClassVar[str]
    overhead: ClassVar[int] = 0
    """For a GPU, the bytes that the suite and the libraries take on it. Its context takes as many on the host."""
    is_gpu: ClassVar[bool] = False
    """A GPU has its own memory and threads, and empties its cache before each cold call."""

    @classmethod
    def monitor(cls, gpu: Gpu | None) -> Monitor:
        return Monitor()

    def probe(self) -> Gpu | str | None:
        """The GPU, if this device is one, or why the worker cannot use it."""
        return None

    @abstractmethod
    def time(self, call: Call, cold: bool) -> tuple[float, object]:
        """The seconds of one call, and what it returned."""

    @abstractmethod
    def peak_sizes(self, cache: int) -> tuple[int, int, int]:
        """The bytes to move, and the rows and width of a matmul, that are enough to reach the device's peaks."""

    def synchronize(self) -> None:  # noqa: B027
        """Wait for the calls made so far, whose faults may show only then."""

    def confine(self, tensor: Tensor) -> None:  # noqa: B027
        """If the device can, make a kernel fail that touches the tensor's allocation outside the tensor."""

    def reset(self) -> None:  # noqa: B027
        """Forget what was learnt about the previous calls, and give back unused memory."""

    def state(self) -> DeviceState:
        return DeviceState()

    def peak(self, kind: Peak, cache: int) -> float:
        """The best that plain torch reaches: bytes a second for `read` and `copy`, and else operations a second."""
        if kind == "fp8":
            # Only a device with such matmuls has a peak for them.
            return 0
        size, rows, width = self.peak_sizes(cache)
        if kind in ("read", "copy"):
            buffer = torch.ones(size // 4, device=self.name)
            source, target = buffer.chunk(2)
            moved, call = (size, buffer.sum) if kind == "read" else (size / 2, lambda: target.copy_(source))
            return moved / self._best(call)
        dtype, matmul = (torch.int8, torch._int_mm) if kind == "int8" else (DTYPES[kind], torch.mm)
        left, right = (torch.ones(count, width, dtype=dtype, device=self.name) for count in (rows, width))
        return 2 * rows * width * width / self._best(lambda: matmul(left, right.T))

    def _best(self, call: Call) -> float:
        call()
        samples: list[float] = []
        deadline = perf_counter() + PEAK_SECONDS
        while not samples or (len(samples) < PEAK_CALLS and perf_counter() < deadline):
            samples.append(self.time(call, cold=False)[0])
        return min(samples)
