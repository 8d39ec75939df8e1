"""The CPU, timed by the host's clock. Its cache is kept cold by rotating over enough weights."""

from time import perf_counter

import torch

from ...core.units import MIB
from ...kernels.base import Call
from .base import Device


class Cpu(Device):
    name = "cpu"
    markers = (None, "amx")
    timer = "host"

    def time(self, call: Call, cold: bool) -> tuple[float, object]:
        start = perf_counter()
        result = call()
        return perf_counter() - start, result

    def peak_sizes(self, cache: int) -> tuple[int, int, int]:
        return min(max(4 * cache, 256 * MIB), 1024 * MIB), 256 * torch.get_num_threads(), 1024
