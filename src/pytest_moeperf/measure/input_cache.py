"""Weights, batches and references, kept for the tests that share them."""

from collections.abc import Iterable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor, wait
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from typing import Any

import torch

from ..core.arithmetic import Arithmetic
from ..core.units import MIB
from ..ops import Case, operation_of
from ..ops.base import Progress, Reference, generator
from ..ops.expert_threads import is_small
from .own_threads import own_threads

# A sweep comes back to a few small layers again and again. The memory plan leaves about this much room for them.
KEPT_WEIGHTS = 16
KEPT_BYTES = 128 * MIB
# The batches and references of one layer are dropped once judging them would take more memory than this in all.
WORKING_BYTES = 4 * KEPT_BYTES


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
        self._own: dict[object, _Entry] = {}
        """A test's own inputs. They hide those of its case, and no other test sees them."""
        self._ahead: dict[object, Future[_Entry]] = {}
        self._thread = ThreadPoolExecutor(1, initializer=torch.set_num_threads, initargs=(1,))

    def make_ahead(self, case: Case, references: Sequence[tuple[Case, Arithmetic]]) -> None:
        """Make the case's weights, and these references on them, in a thread that works while we wait for a kernel.

        Only a small layer is made so. A large one has threads of its own, and could not be interrupted.
        """
        # A checkpoint's reader is not made for threads.
        if not is_small(case) or _weight_bytes(case) > KEPT_BYTES // 2 or case.source or case.trace:
            return
        # The last layer is about to be used. Any before it had all their tests skipped.
        self._ahead = dict(list(self._ahead.items())[-1:])
        kept = self._entries.get(case.weights_key)
        self._ahead[case.weights_key] = self._thread.submit(_made_ahead, case, kept and kept.weights, references)

    @contextmanager
    def pinned(self, cases: Iterable[Case]) -> Iterator[None]:
        """Interleaved kernels need all their inputs at once."""
        # Nothing of ours may run while they are timed.
        wait(self._ahead.values())
        self._pinned = {case.weights_key for case in cases}
        try:
            yield
        finally:
            self._pinned = set()

    def override(self, case: Case, weights: Any, batch: Any = None) -> None:
        """Until `restore`, the case has these weights, and this batch alone if one is given."""
        entry = self._own.setdefault(case.weights_key, _Entry(weights, 0))
        if batch is not None:
            entry.made[case] = _Made([batch], 0)

    def restore(self) -> None:
        self._own.clear()

    def weights(self, case: Case) -> Any:
        return self._entry(case).weights

    def case_weights(self, case: Case) -> Any:
        """Those that its seed gives, whatever has replaced them."""
        return self._seeded_entry(case).weights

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
            if sum(other.size for other in made.values()) > WORKING_BYTES:
                made.clear()
            made[case] = _Made(operation_of(case).batches(case), operation_of(case).working_bytes(case))
        return made[case]

    def _entry(self, case: Case) -> _Entry:
        return self._own.get(case.weights_key) or self._seeded_entry(case)

    def _seeded_entry(self, case: Case) -> _Entry:
        entry = self._entries.pop(case.weights_key, None)
        ahead = self._ahead.pop(case.weights_key, None)
        # What went wrong in the thread happens again here, in the test that it belongs to.
        if ahead and not ahead.exception():
            self.make_room(case)
            entry = ahead.result()
        elif entry is None:
            self.make_room(case)
            with own_threads(case):
                entry = _Entry(operation_of(case).weights(case, self._progress), _weight_bytes(case))
        self._entries[case.weights_key] = entry
        return entry


def _weight_bytes(case: Case) -> int:
    return case.experts * operation_of(case).expert_bytes(case)


def _made_ahead(first: Case, weights: Any, references: Sequence[tuple[Case, Arithmetic]]) -> _Entry:
    """This runs in a thread, so it touches nothing in the cache."""
    entry, room = _Entry(weights or operation_of(first).weights(first, _silent), _weight_bytes(first)), WORKING_BYTES
    for case, arithmetic in references:
        operation = operation_of(case)
        if case not in entry.made:
            size = operation.working_bytes(case)
            if size > min(room, KEPT_BYTES):
                continue
            room -= size
            batches = operation.batches(case)
            reference = operation.reference(case, entry.weights, batches, _silent)
            entry.made[case] = _Made(batches, size, references={(): reference})
        entry.made[case].references[()].prepare(arithmetic)
    return entry


def _silent(_doing: str) -> None:
    pass


def _secret(case: Case, draw: int, batch: Any, varied: tuple[str, ...]) -> Any:
    operation, rng = operation_of(case), generator(case, "secret", draw)
    batch = operation.without_padding(batch)
    secret = replace(batch, **{name: getattr(batch, name).clone() for name in varied})
    changes = operation.changes(secret)
    for name in varied:
        for part in changes[name]:
            part.randomize(rng)
    return secret
