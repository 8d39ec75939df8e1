"""Timing on a GPU."""

from collections.abc import Sequence
from itertools import cycle, islice
from time import perf_counter

import torch

from ..kernels.base import Call

# In GPU clock cycles: about 0.1 ms and 30 ms.
SHORTEST_HOLD, LONGEST_HOLD = 200_000, 50_000_000


class DeviceTimer:
    """An event pair for each call. The stream is held until the whole call is queued, which hides its launches."""

    def __init__(self, cold: bool) -> None:
        cache = torch.cuda.get_device_properties(0).L2_cache_size
        # Reading evicts as well as writing does, and leaves no dirty lines for the kernel to write back.
        self._evictor = torch.zeros(2 * cache // 4, device="cuda") if cold else None
        self._start, self._end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
        self._hold = SHORTEST_HOLD
        self.hides_launches = True
        """False for a call that waits for the device itself, which no hold can outlast."""

    def sample(self, calls: Sequence[Call], first: int, seconds: float, most: int) -> list[float]:
        samples = []
        deadline = perf_counter() + seconds
        for call in islice(cycle(calls), first, first + most):
            samples.append(self._time(call))
            if perf_counter() >= deadline:
                break
        return samples

    def _time(self, call: Call) -> float:
        while True:
            if self._evictor is not None:
                self._evictor.sum()
            if self.hides_launches:
                torch.cuda._sleep(self._hold)
            self._start.record()
            call()
            self._end.record()
            started_early = self._start.query()
            self._end.synchronize()
            if not (started_early and self.hides_launches):
                self._hold = max(self._hold * 15 // 16, SHORTEST_HOLD)
                return float(self._start.elapsed_time(self._end)) / 1e3
            self.hides_launches = self._hold < LONGEST_HOLD
            self._hold *= 4
