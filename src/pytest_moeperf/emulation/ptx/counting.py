"""Counting what the emulated GPU is given to do."""

import re
from collections.abc import Callable
from dataclasses import replace
from functools import cache

from ...core.counts import CallCounts, Counts, total_of
from ...core.errors import KernelFailure, NotEmulated
from ...core.text import grouped
from ..building import output_of
from .gpu import GPU
from .kernel import PtxKernel
from .pytorch.device import operator_count


class CallCounter:
    """It counts the calls that are made through it, and keeps the counts of the last."""

    def __init__(self) -> None:
        self._launches: list[tuple[PtxKernel, Counts]] = []
        self._operators = 0

    def call(self, call: Callable[[], object]) -> object:
        GPU.counted, operators_before = [], operator_count()
        try:
            return call()
        finally:
            self._launches, GPU.counted = GPU.counted, None
            self._operators = operator_count() - operators_before

    def counts(self) -> CallCounts:
        by_name: dict[str, list[Counts]] = {}
        for kernel, launches in grouped(self._launches, lambda launch: launch[0]).items():
            total = total_of([counts for _, counts in launches])
            by_name.setdefault(_plain_name(kernel.program.name), []).append(_with_resources(kernel, total))
        return CallCounts({name: total_of(totals) for name, totals in by_name.items()}, self._operators)


def _with_resources(kernel: PtxKernel, counts: Counts) -> Counts:
    try:
        registers, spill_bytes = kernel.read_resources()
    except (KernelFailure, NotEmulated):
        # There is no nvcc, or the PTX is newer than it. The other counts need no assembler.
        return replace(counts, registers=None, spill_bytes=None)
    return replace(counts, registers=registers, spill_bytes=spill_bytes)


@cache
def _plain_name(symbol: str) -> str:
    """Without namespaces and template arguments, so that a kernel keeps its name when its tiles change."""
    name = output_of("c++filt", "--no-params", symbol).strip()
    # The CuTe DSL puts the arguments of a kernel's class into its name.
    return re.split(r"<|_object_at_", name)[0].rpartition("::")[2]
