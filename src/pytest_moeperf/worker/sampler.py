"""Timing the calls of a rotation, and auditing them while doing so.

Every call gets new inputs. At random, one gets a secret batch instead, whose correct output the suite knows. The kernel
cannot tell such a call from the others. Its output is kept to be judged, and its time is dropped.
"""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field
from time import perf_counter
from typing import Any

import numpy as np
import torch

from ..core.shared_memory import POISON
from ..ops.changes import Change, Signs, bits_of
from .guards import checksum, distance
from .rotation import Rotation
from .trees import named_tensors

# An audited call gives no sample. This share costs little, and a kernel that often skips its work is soon caught.
AUDITED_SHARE = 1 / 8
# This many calls are first made on a batch that is nearly the secret one. A kernel that remembers results under a few
# elements of the input then mistakes the one for the other.
NEAR_MISSES = 8


@dataclass(frozen=True)
class AuditPlan:
    varied: tuple[str, ...]
    """The inputs that change from call to call."""
    rebinds: bool
    """The adapter reads the operand in `bind`, so that is called again, untimed, before every call."""


@dataclass
class Findings:
    """What the audited calls gave, by the number of their batch."""

    checksums: dict[int, set[int]] = field(default_factory=lambda: defaultdict(set))
    outputs: dict[int, list[Any]] = field(default_factory=lambda: defaultdict(list))
    """The first output, and the one that differs most from it. Bit-exact operations need only the checksums."""
    bind_seconds: list[float] = field(default_factory=list)


class Sampler:
    def __init__(self, rotation: Rotation, plan: AuditPlan, secrets: Sequence[Any]) -> None:
        self._rotation, self._plan, self.next = rotation, plan, 0
        self._changes = [self._varied(held.batch) for held in rotation.batches]
        self._secrets = [
            [bits_of(new.tensor.to(own.tensor.dtype)) for own, new in zip(changes, self._varied(secret), strict=True)]
            for changes, secret in zip(self._changes, secrets, strict=True)
        ]
        self._findings, self._audits = Findings(), 0
        self._timed: set[int] = set()
        self._audited: set[int] = set()

    def wake(self) -> None:
        self._rotation.calls[self.next - 1]()

    def sample(self, seconds: float, most: int, cold: bool, seed: int) -> list[float]:
        """Go on with the rotation, for at least one timed call and at most `most`, until `seconds` have passed."""
        rng, deadline = np.random.default_rng(seed), perf_counter() + seconds
        samples: list[float] = []
        while not samples or (len(samples) < most and perf_counter() < deadline):
            place, self.next = self.next, (self.next + 1) % len(self._rotation.calls)
            audited = rng.random() < AUDITED_SHARE
            sample = self._visit(place, audited, cold, rng)
            if not audited:
                samples.append(sample)
        return samples

    def finish(self, least: int, cold: bool, seed: int) -> Findings:
        """Audit each timed call that chance has spared, and make at least `least` audits in all."""
        rng = np.random.default_rng(seed)
        places = rng.permutation(sorted(self._timed - self._audited)).tolist()
        places += rng.choice(sorted(self._timed) or [0], max(least - self._audits - len(places), 1)).tolist()
        for place in places:
            self._visit(place, True, cold, rng)
        for held, changes in zip(self._rotation.batches, self._changes, strict=True):
            for change in changes:
                change.restore()
            held.check()
        return self._findings

    def _varied(self, batch: Any) -> list[Change]:
        changes = self._rotation.operation.changes(batch)
        return [part for name in self._plan.varied for part in changes[name]]

    def _visit(self, place: int, audited: bool, cold: bool, rng: np.random.Generator) -> float:
        rotation, draw = self._rotation, self._rotation.draw_of(place)
        if audited and place not in self._audited and len(self._audited) < NEAR_MISSES:
            self._near_miss(place, rng)
        for change, secret in zip(self._changes[draw], self._secrets[draw], strict=True):
            if audited:
                change.write(secret)
            else:
                change.randomize(rng)
        if rotation.operation.operand not in self._plan.varied:
            _spoil(rotation.batches[draw].batch.out, rng)
        if self._plan.rebinds:
            self._findings.bind_seconds.append(rotation.bind_again(place))
        seconds, result = rotation.device.time(rotation.calls[place], cold)
        (self._audited if audited else self._timed).add(place)
        if audited:
            self._note(place, rotation.output(place, result))
        return seconds

    def _near_miss(self, place: int, rng: np.random.Generator) -> None:
        draw = self._rotation.draw_of(place)
        for change, secret in zip(self._changes[draw], self._secrets[draw], strict=True):
            if isinstance(change, Signs):
                change.write_near(secret, rng)
            else:
                change.write(secret)
        if self._plan.rebinds:
            self._rotation.bind_again(place)
        self._rotation.calls[place]()

    def _note(self, place: int, output: Any) -> None:
        self._audits += 1
        draw = self._rotation.draw_of(place)
        if (digest := checksum(output)) not in self._findings.checksums[draw]:
            self._findings.checksums[draw].add(digest)
            if self._rotation.operation.computes:
                kept = self._findings.outputs[draw]
                kept.append(self._rotation.kept(place, output))
                first = self._rotation.comparable(place, kept[0])
                kept[1:] = sorted(kept[1:], key=lambda other: distance(self._rotation.comparable(place, other), first))[
                    -1:
                ]


def _spoil(out: Any, rng: np.random.Generator) -> None:
    """Where the correct output is the same every time, a call that did nothing must not find it there already."""
    for tensor in named_tensors(out, "").values():
        if tensor.numel():
            tensor.view(-1, 1)[int(rng.integers(tensor.numel()))].view(torch.uint8).fill_(POISON)
