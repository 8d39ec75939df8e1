"""Finding out which inputs a call reads, and which were read once and for all by `bind`."""

import os
from collections.abc import Callable
from dataclasses import dataclass, field

import numpy as np
import torch
from torch import Tensor

from ..ops.changes import Change
from .guards import distance
from .rotation import Rotation

# A shuffle of two ids leaves them as they were half of the time.
TRIES = 16


@dataclass
class Dependence:
    """The names of the inputs, by what happens when they are given new contents in place."""

    followed: list[str] = field(default_factory=list)
    """The next call gives the new result."""
    bound: list[str] = field(default_factory=list)
    """The new result comes only after another `bind`."""
    inert: list[str] = field(default_factory=list)
    """The result stays the same even then."""
    bind_seconds: list[float] = field(default_factory=list)
    bind_flops: int = 0
    call_flops: int = 0
    """These two count torch's matrix products, and only where `bind` reads the operand."""


def dependence_of(rotation: Rotation) -> Dependence:
    """It is tried on the first call of the rotation. The audit then holds every other call to the same."""
    found, rng = Dependence(), np.random.default_rng(0)
    if not (changes := rotation.operation.changes(rotation.batches[0].batch)):
        return found
    plain = _output(rotation)
    for name, parts in changes.items():
        rotation.bind_again(0)
        if not _change(parts, rng):
            continue
        late = _output(rotation)
        found.bind_seconds.append(rotation.bind_again(0))
        early = _output(rotation)
        for part in parts:
            part.restore()
        effect = distance(early, plain)
        follows = distance(late, early) < effect / 4 and not _keeps_a_summary(rotation, parts, plain)
        (found.inert if not effect else found.followed if follows else found.bound).append(name)
    if rotation.operation.operand in found.bound:
        found.bind_flops = _products(lambda: rotation.bind_again(0))
        found.call_flops = _products(rotation.calls[0])
    return found


def _keeps_a_summary(rotation: Rotation, parts: list[Change], plain: Tensor) -> bool:
    """Whether `bind` works out something that the timed calls' inputs all share, such as scales or the busy experts."""
    rotation.bind_again(0)
    try:
        for part in parts:
            part.transform(rotation.case.all_experts)
        try:
            late = _output(rotation)
        except (LookupError, RuntimeError, ValueError):
            return True
        rotation.bind_again(0)
        early = _output(rotation)
        return distance(late, early) > distance(early, plain) / 4 > 0
    finally:
        for part in parts:
            part.restore()


def _change(parts: list[Change], rng: np.random.Generator) -> bool:
    """Returns False for an input that has only one form, such as a single id."""
    for _ in range(TRIES):
        for part in parts:
            part.randomize(rng)
        if any(part.differs for part in parts):
            return True
    return False


def _output(rotation: Rotation) -> Tensor:
    rotation.batches[0].poison_outputs()
    result = rotation.calls[0]()
    rotation.device.synchronize()
    output: Tensor = rotation.kept(0, rotation.output(0, result))
    return output


def _products(work: Callable[[], object]) -> int:
    # The profiler would otherwise announce itself in the output that is shown with a failure.
    os.environ.setdefault("KINETO_LOG_LEVEL", "6")
    with torch.autograd.profiler.profile(with_flops=True) as profile:
        work()
    return sum(event.flops or 0 for event in profile.function_events if event.name.endswith("mm"))
