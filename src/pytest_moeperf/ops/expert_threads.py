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


def is_small(case: Case) -> bool:
    return case.hidden * case.intermediate <= SMALL_MATRIX


def for_experts(case: Case, work: Callable[[Item], Result], items: Iterable[Item]) -> Iterator[Result]:
    """`map`, on the cores that torch's own threads leave. Only a few results wait at a time, so Ctrl-C is quick."""
    count, remaining = usable_cores() // parallel_runs() // torch.get_num_threads(), iter(items)
    # A checkpoint's reader is not made for threads.
    if count < 2 or is_small(case) or case.source:
        yield from map(work, remaining)
        return
    with ThreadPoolExecutor(count) as threads:
        while some := list(islice(remaining, count)):
            yield from threads.map(work, some)
