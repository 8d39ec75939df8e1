"""Which cores a worker's threads are on while it is timed.

Linux tends to keep waking a process on the core that it first happened on. Two copies of one kernel can then differ
by a tenth for as long as they live, so each turn starts from the same placement.
"""

import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path


@contextmanager
def placed(threads: int) -> Iterator[int]:
    """`threads` is the number that the kernel was told to use. It gives the number of cores that they may run on."""
    masks = {}
    for task in Path("/proc/self/task").glob("[0-9]*"):
        with suppress(OSError):
            masks[int(task.name)] = os.sched_getaffinity(int(task.name))
    free = {task: mask for task, mask in masks.items() if len(mask) > 1}
    pinned = {core for task, mask in masks.items() if task not in free for core in mask}
    if len(pinned) >= threads:
        # The library has pinned its workers, as kt-kernel does, so its other threads are kept off their cores.
        _set_masks({task: mask - pinned or mask for task, mask in free.items()})
    elif threads == 1 and (main := os.getpid()) in free:
        # The cores of a shared machine differ in speed. This moves the kernel to the first, but does not bind it there.
        _set_masks({main: {min(free[main])}})
        _set_masks({main: free[main]})
    try:
        yield len(pinned.union(*free.values()))
    finally:
        if len(pinned) >= threads:
            _set_masks(free)


def move_threads(cores: set[int]) -> None:
    _set_masks({int(task.name): cores for task in Path("/proc/self/task").iterdir()})


def _set_masks(masks: dict[int, set[int]]) -> None:
    for task, mask in masks.items():
        # The thread may have ended.
        with suppress(OSError):
            os.sched_setaffinity(task, mask)
