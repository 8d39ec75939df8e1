"""Weights, batches and references, kept for the tests that share them."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from typing import Any

from ..core.units import MIB
from ..ops import Case, operation_of
from ..ops.base import Progress, Reference, generator
from .own_threads import own_threads

# A sweep comes back to a few small layers again and again. The memory plan leaves about this much room for them.
KEPT_WEIGHTS = 16
KEPT_BYTES = 128 * MIB


@dataclass
class _Entry:
    weights: Any
    size: int
    made: dict[Case, "_Made"] = field(default_factory=dict)


@dataclass
class _Made:
    """The keys are the inputs in which the secret batches differ from the case's own."""

    batches: list[Any]
    size: int
    secrets: dict[tuple[str, ...], list[Any]] = field(default_factory=dict)
    references: dict[tuple[str, ...], Reference] = field(default_factory=dict)


class InputCache:
    """Recently used weights, each with the batches and references made for it."""

    def __init__(self, progress: Progress) -> None:
        self._progress = progress
        self._entries: dict[object, _Entry] = {}
        self._pinned: set[object] = set()

    @contextmanager
    def pinned(self, cases: Iterable[Case]) -> Iterator[None]:
        """Interleaved kernels need all their inputs at once."""
        self._pinned = {case.weights_key for case in cases}
        try:
            yield
        finally:
            self._pinned = set()

    def weights(self, case: Case) -> Any:
        return self._entry(case).weights

    def batches(self, case: Case) -> list[Any]:
        return self._made(case).batches

    def secrets(self, case: Case, varied: tuple[str, ...]) -> list[Any]:
        """For each batch, one with other contents in these inputs. Only the audit of timed calls uses them."""
        made = self._made(case)
        if varied not in made.secrets:
            made.secrets[varied] = [_secret(case, draw, batch, varied) for draw, batch in enumerate(made.batches)]
        return made.secrets[varied]

    def reference(self, case: Case, varied: tuple[str, ...] = ()) -> Reference:
        """For the batches and then for their secrets, if there are any, since the weights are thus decoded once."""
        made = self._made(case)
        if varied not in made.references:
            batches = made.batches + (self.secrets(case, varied) if varied else [])
            made.references[varied] = operation_of(case).reference(case, self.weights(case), batches, self._progress)
        return made.references[varied]

    def make_room(self, case: Case) -> None:
        """Drop the oldest of the other weights until they are few and small."""
        others = [key for key in self._entries if key != case.weights_key and key not in self._pinned]
        for key in others:
            self._entries[key].made.clear()
        while len(others) >= KEPT_WEIGHTS or sum(self._entries[key].size for key in others) > KEPT_BYTES:
            del self._entries[others.pop(0)]

    def forget(self, case: Case) -> None:
        self._entries.pop(case.weights_key, None)

    def size(self) -> int:
        return sum(entry.size for entry in self._entries.values())

    def _made(self, case: Case) -> _Made:
        made = self._entry(case).made
        if case not in made:
            if sum(other.size for other in made.values()) > 4 * KEPT_BYTES:
                made.clear()
            made[case] = _Made(operation_of(case).batches(case), operation_of(case).working_bytes(case))
        return made[case]

    def _entry(self, case: Case) -> _Entry:
        entry = self._entries.pop(case.weights_key, None)
        if entry is None:
            self.make_room(case)
            operation = operation_of(case)
            with own_threads(case):
                entry = _Entry(operation.weights(case, self._progress), case.experts * operation.expert_bytes(case))
        self._entries[case.weights_key] = entry
        return entry


def _secret(case: Case, draw: int, batch: Any, varied: tuple[str, ...]) -> Any:
    operation, rng = operation_of(case), generator(case, "secret", draw)
    batch = operation.without_padding(batch)
    secret = replace(batch, **{name: getattr(batch, name).clone() for name in varied})
    changes = operation.changes(secret)
    for name in varied:
        for part in changes[name]:
            part.randomize(rng)
    return secret
