"""Judging a soak: every output of many calls, and the memory that they take."""

from collections.abc import Iterator, Sequence
from itertools import pairwise
from typing import Any

from ..core.errors import KernelFailure
from ..core.units import show_size
from ..worker.host import Host
from ..worker.process import Worker
from ..worker.soak import Stage

# Caches fill in the first stage. A leak goes on through all the others, as noise does not.
STAGES = 5
# Heaps grow by whole pages and pools, so less than this in a stage says nothing.
LEAST_LEAK_PER_CALL, LEAST_LEAK_PER_STAGE = 256, 128 << 10


def soaked(worker: Worker, calls: int, patience: float) -> Iterator[tuple[int, int, Any]]:
    """The outputs that are still to be judged, each after the number of its call and of its batch. A leak raises."""
    stages: list[Stage] = []
    while True:
        done = sum(stage.calls for stage in stages)
        stages.append(worker.call_within(patience, Host.soak, min(-(-calls // STAGES), calls - done)))
        yield from ((done + call, draw, output) for call, draw, output in stages[-1].outputs)
        if leak := _leak(stages[1:][-STAGES:]):
            raise KernelFailure(leak)
        if done == calls:
            return


def _leak(stages: Sequence[Stage]) -> str | None:
    for kind in stages[0].memory_before if len(stages) == STAGES else ():
        steps = [(new.memory_before[kind] - old.memory_before[kind], old.calls) for old, new in pairwise(stages)]
        if all(grown > max(LEAST_LEAK_PER_STAGE, LEAST_LEAK_PER_CALL * calls) for grown, calls in steps):
            grown, calls = map(sum, zip(*steps, strict=True))
            return (
                f"it leaks {grown // calls:,} bytes a call: {kind} memory grew by {show_size(grown)} in {calls:,} calls"
            )
    return None
