"""How many threads our own work gets: making weights, computing references and judging."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch

from ..core.machine import default_threads, parallel_runs
from ..ops import Case
from ..ops.expert_threads import is_small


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
