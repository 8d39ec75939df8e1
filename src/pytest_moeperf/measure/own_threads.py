"""How many threads our own work gets: making weights, computing references and judging."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch

from ..core.machine import default_threads, parallel_runs
from ..ops import Case

# Below this many weights in a matrix, starting torch's threads takes as long as the work.
SMALL_MATRIX = 1 << 20


def is_small(case: Case) -> bool:
    return case.hidden * case.intermediate <= SMALL_MATRIX


@contextmanager
def own_threads(case: Case) -> Iterator[None]:
    """torch's threads spin while they wait, so one that lacks a core makes the work several times slower.

    A core is therefore left for the worker, and small cases, which gain nothing from threads, get one.
    """
    before = torch.get_num_threads()
    torch.set_num_threads(1 if is_small(case) else max(min(before, default_threads() // parallel_runs()), 1))
    try:
        yield
    finally:
        torch.set_num_threads(before)
