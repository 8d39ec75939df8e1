"""The loops that time a kernel, one sample for each call."""

import gc
from collections.abc import Sequence
from itertools import cycle, islice
from time import perf_counter

from ..kernels.base import Call


def on_host(calls: Sequence[Call], first: int, seconds: float, most: int, disable_gc: bool) -> list[float]:
    samples = []
    collecting = gc.isenabled()
    if disable_gc:
        gc.disable()
    try:
        deadline = perf_counter() + seconds
        for call in islice(cycle(calls), first, first + most):
            start = perf_counter()
            call()
            end = perf_counter()
            samples.append(end - start)
            if end >= deadline:
                break
    finally:
        if collecting:
            gc.enable()
    return samples
