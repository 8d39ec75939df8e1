"""The CPU, timed by the host's clock. Its cache is kept cold by rotating over enough weights."""

from collections.abc import Sequence
from itertools import cycle, islice
from time import perf_counter

import torch

from ...kernels.base import Call
from ...units import MIB
from .base import Device


class Cpu(Device):
    name = "cpu"
    markers = (None, "amx")
    timer = "host"

    def sample(self, calls: Sequence[Call], first: int, seconds: float, most: int, cold: bool) -> list[float]:
        samples = []
        deadline = perf_counter() + seconds
        for call in islice(cycle(calls), first, first + most):
            start = perf_counter()
            call()
            end = perf_counter()
            samples.append(end - start)
            if end >= deadline:
                break
        return samples

    def peak_sizes(self, cache: int) -> tuple[int, int, int]:
        return min(max(4 * cache, 256 * MIB), 1024 * MIB), 256 * torch.get_num_threads(), 1024
