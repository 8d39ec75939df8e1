"""Weights, batches and references, kept for the tests that share them."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any

from ..ops import Case, operation_of
from ..ops.base import Progress, Reference
from ..units import MIB

KEPT_WEIGHTS = 16
KEPT_BYTES = 128 * MIB


@dataclass
class _Entry:
    weights: Any
    size: int
    references: dict[Case, tuple[list[Any], Reference]] = field(default_factory=dict)


class InputCache:
    """Recently used weights, each with the batches and references made for it."""

    def __init__(self, progress: Progress) -> None:
        self._progress = progress
        self._entries: dict[object, _Entry] = {}
        self._pinned: set[object] = set()

    @contextmanager
    def pinned(self, cases: Iterable[Case]) -> Iterator[None]:
        """Kernels that take turns need all their inputs at once."""
        self._pinned = {case.weights_key for case in cases}
        try:
            yield
        finally:
            self._pinned = set()

    def weights(self, case: Case) -> Any:
        return self._entry(case).weights

    def batches_and_reference(self, case: Case) -> tuple[list[Any], Reference]:
        entry, operation = self._entry(case), operation_of(case)
        if case not in entry.references:
            if sum(operation_of(each).working_bytes(each) for each in entry.references) > 4 * KEPT_BYTES:
                entry.references.clear()
            batches = operation.batches(case)
            entry.references[case] = batches, operation.reference(case, entry.weights, batches, self._progress)
        return entry.references[case]

    def make_room(self, case: Case) -> None:
        """Drop the oldest of the other weights until they are few and small."""
        others = [key for key in self._entries if key != case.weights_key and key not in self._pinned]
        for key in others:
            self._entries[key].references.clear()
        while len(others) >= KEPT_WEIGHTS or sum(self._entries[key].size for key in others) > KEPT_BYTES:
            del self._entries[others.pop(0)]

    def forget(self, case: Case) -> None:
        self._entries.pop(case.weights_key, None)

    def size(self) -> int:
        return sum(entry.size for entry in self._entries.values())

    def _entry(self, case: Case) -> _Entry:
        entry = self._entries.pop(case.weights_key, None)
        if entry is None:
            self.make_room(case)
            operation = operation_of(case)
            entry = _Entry(operation.weights(case, self._progress), case.experts * operation.expert_bytes(case))
        self._entries[case.weights_key] = entry
        return entry
