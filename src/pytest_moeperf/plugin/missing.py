"""A library that is missing gets one skip for each of its kernels, and not hundreds."""

from collections.abc import Iterator, Sequence
from contextlib import suppress

import pytest

from ..errors import KernelFailure
from ..runner.admission import why_not_run
from ..runner.pool import WorkerPool
from ..text import grouped
from .items import is_ours, is_timed, parameter_of


def needless_skips(items: Sequence[pytest.Item], pool: WorkerPool, budget: int) -> Iterator[pytest.Item]:
    """Benchmarks all stay, because a saved run must say of each why it has no time."""
    checks = [item for item in items if is_ours(item) and not is_timed(item) and not item.get_closest_marker("skip")]
    admitted = (item for item in checks if parameter_of(item).spec and not why_not_run(parameter_of(item), budget))
    for first, *others in grouped(admitted, _kernel_and_device).values():
        # The tests of a library that is broken say so themselves.
        with suppress(KernelFailure):
            if others and isinstance(pool.library(parameter_of(first)), str):
                yield from others


def _kernel_and_device(item: pytest.Item) -> object:
    job = parameter_of(item)
    return job.spec.name, job.case.op, job.device
