"""Working on several experts at once. Making and judging a large layer would otherwise leave a core idle."""

from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from itertools import islice
from typing import TypeVar

import torch

from ..core.machine import parallel_runs, usable_cores
from .case import Case

Item = TypeVar("Item")
Result = TypeVar("Result")
# Below this many weights in a matrix, starting threads takes as long as the work.
SMALL_MATRIX = 1 << 20
# Each expert at work takes some tens of MiB, and the memory plan has room for this many.
MOST_AT_ONCE = 4


def is_small(case: Case) -> bool:
    return case.hidden * case.intermediate <= SMALL_MATRIX


def for_experts(case: Case, work: Callable[[Item], Result], items: Iterable[Item]) -> Iterator[Result]:
    """`map`, with torch's threads shared out among several items. Few results wait at a time, so Ctrl-C is quick."""
    count, remaining = min(usable_cores() // parallel_runs(), MOST_AT_ONCE), iter(items)
    # A checkpoint's reader is not made for threads.
    if count < 2 or is_small(case) or case.source:
        yield from map(work, remaining)
        return
    before = torch.get_num_threads()
    try:
        with ThreadPoolExecutor(
            count, initializer=torch.set_num_threads, initargs=(max(before // count, 1),)
        ) as threads:
            while some := list(islice(remaining, count)):
                yield from threads.map(work, some)
    finally:
        torch.set_num_threads(before)
