"""Finding out which inputs a call reads, and which were read once and for all by `bind`."""

import os
from collections.abc import Callable
from dataclasses import dataclass, field

import numpy as np
import torch
from torch import Tensor

from ..ops.changes import Change, Changes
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
    """These two count torch's matmuls, and only where `bind` reads the operand."""


def dependence_of(rotation: Rotation) -> Dependence:
    """It is tried on the first call of the rotation. The audit then holds every other call to the same."""
    rng = np.random.default_rng(0)
    changes = rotation.operation.changes(rotation.batches[0].batch)
    if not changes:
        return Dependence()
    plain = _output(rotation)
    # Most kernels follow all their inputs, and showing that for all at once takes half as many calls.
    if followed := _all_followed(rotation, changes, plain, rng):
        return Dependence(followed)
    return _input_by_input(rotation, changes, plain, rng)


def _all_followed(rotation: Rotation, changes: Changes, plain: Tensor, rng: np.random.Generator) -> list[str] | None:
    """The inputs that can change, if each alters the output and another `bind` then alters nothing at all."""
    followed, output = [], plain
    try:
        for name, parts in changes.items():
            if _change(parts, rng):
                before, output = output, _output(rotation)
                if not distance(output, before):
                    return None
                followed.append(name)
        rotation.bind_again(0)
        if distance(_output(rotation), output):
            return None
        outputs = _transformed_outputs(rotation, [part for name in followed for part in changes[name]])
        return followed if outputs and not distance(*outputs) else None
    finally:
        for parts in changes.values():
            _restore(parts)


def _input_by_input(rotation: Rotation, changes: Changes, plain: Tensor, rng: np.random.Generator) -> Dependence:
    dependence = Dependence()
    for name, parts in changes.items():
        rotation.bind_again(0)
        if not _change(parts, rng):
            continue
        late = _output(rotation)
        dependence.bind_seconds.append(rotation.bind_again(0))
        early = _output(rotation)
        _restore(parts)
        effect = distance(early, plain)
        if not effect:
            dependence.inert.append(name)
        elif distance(late, early) < effect / 4 and not _keeps_a_summary(rotation, parts, plain):
            dependence.followed.append(name)
        else:
            dependence.bound.append(name)
    if rotation.operation.operand in dependence.bound:
        dependence.bind_flops = _matmul_flops(lambda: rotation.bind_again(0))
        dependence.call_flops = _matmul_flops(rotation.calls[0])
    return dependence


def _keeps_a_summary(rotation: Rotation, parts: list[Change], plain: Tensor) -> bool:
    """Whether `bind` works out something that the timed calls' inputs all share, such as scales or the busy experts."""
    rotation.bind_again(0)
    outputs = _transformed_outputs(rotation, parts)
    if outputs is None:
        return True
    late, early = outputs
    return distance(late, early) > distance(early, plain) / 4 > 0


def _transformed_outputs(rotation: Rotation, parts: list[Change]) -> tuple[Tensor, Tensor] | None:
    """The outputs before and after another `bind`, or None if the call refuses such inputs without one."""
    try:
        for part in parts:
            part.transform(rotation.case.all_experts)
        try:
            late = _output(rotation)
        except (LookupError, RuntimeError, ValueError):
            return None
        rotation.bind_again(0)
        return late, _output(rotation)
    finally:
        _restore(parts)


def _restore(parts: list[Change]) -> None:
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
    return rotation.comparable(0, rotation.kept(0, rotation.output(0, result)))


def _matmul_flops(work: Callable[[], object]) -> int:
    # The profiler would otherwise announce itself in the output that is shown with a failure.
    os.environ.setdefault("KINETO_LOG_LEVEL", "6")
    with torch.autograd.profiler.profile(with_flops=True) as profile:
        work()
    return sum(event.flops or 0 for event in profile.function_events if event.name.endswith("mm"))
