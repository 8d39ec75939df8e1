"""kt-kernel's pool of threads, which has a sub-pool for each NUMA node that it is given.

It counts the threads of each node in a table with one entry for each sub-pool. A node's number can lie past the end of
that table, as with node 1 alone, and its threads are then left unpinned. So we pin them all ourselves.
"""

import os
from collections.abc import Sequence
from functools import cache
from pathlib import Path
from typing import Any

from pytest_moeperf import cores_of

from .library import extension

# The smallest block that malloc hands out has room for this many entries.
SPARE_ENTRIES = 6


def why_unsafe(nodes: Sequence[int]) -> str | None:
    if barred := [node for node in nodes if not cores_of(node)]:
        return f"its launcher leaves it no core of NUMA node {barred[0]}; use --moe-numa to name the nodes"
    if max(nodes) < max(len(nodes), SPARE_ENTRIES):
        return None
    return f"it would corrupt its memory with NUMA node {max(nodes)} and fewer than {max(nodes) + 1} sub-pools"


@cache
def shared_pool(threads: int, nodes: tuple[int, ...]) -> Any:
    """One for the whole process: two pools share scratch memory, and corrupt each other's results."""
    counts = [threads // len(nodes) + (index < threads % len(nodes)) for index in range(len(nodes))]
    config = extension().WorkerPoolConfig()
    config.subpool_count, config.subpool_numa_map, config.subpool_thread_count = len(nodes), list(nodes), counts
    before = _tasks()
    pool = extension().CPUInfer(config)
    # The last new thread feeds the pool, and stays free.
    for task, mask in zip([task for task in _tasks() if task not in before], thread_masks(nodes, counts), strict=False):
        os.sched_setaffinity(task, mask)
    return pool


def thread_masks(nodes: Sequence[int], counts: Sequence[int]) -> list[set[int]]:
    """In the order in which the threads start: each sub-pool's helpers, and then each one's leader.

    A thread gets a core of its own. When a node's cores have run out, it gets all of them.
    """
    cores = {node: cores_of(node) for node in nodes}
    free = {node: ({core} for core in cores[node]) for node in nodes}
    pools = [[next(free[n], set(cores[n])) for _ in range(count)] for n, count in zip(nodes, counts, strict=True)]
    return [mask for pool in pools for mask in pool[1:]] + [pool[0] for pool in pools]


def _tasks() -> list[int]:
    """This process's threads. Linux lists them in the order in which they started."""
    return [int(task.name) for task in Path("/proc/self/task").iterdir()]
