"""`moe_weights` and `moe_batch` as a test has them. It may override either fixture, or change its batch in place."""

from collections.abc import Callable
from typing import Any

from torch import Tensor

from ..core.errors import BadInput
from ..formats.matrices import Matrices
from ..ops import Case
from ..ops.changes import same_bits
from ..ops.forward import LayerDescription
from ..worker.trees import map_tensors
from .pool import WorkerPool


class OwnInputs:
    def __init__(self, case: Case, pool: WorkerPool, fixture: Callable[[str], Any]) -> None:
        """`fixture` gives a fixture's value, or None if the test neither uses nor overrides it."""
        self._case, self._pool, self._fixture = case, pool, fixture

    @property
    def weights(self) -> Any:
        usual, own = self._pool.inputs.case_weights(self._case), self._fixture("moe_weights")
        if own is None or own is usual:
            return usual
        _check_kind("moe_weights", own, usual)
        if _outline(own) != _outline(usual):
            raise BadInput(
                f"moe_weights must keep the shapes, formats and activation of {self._case}; "
                "choose others with moe_cases(model=..., format=...)"
            )
        return own

    @property
    def batch(self) -> Any:
        usual, own = self._usual_batch, self._fixture("moe_batch")
        if own is None:
            return usual
        _check_kind("moe_batch", own, usual)
        _check_batch(own, usual, self._case.all_experts)
        return own

    @property
    def has_other_weights(self) -> bool:
        own = self._fixture("moe_weights")
        return own is not None and self.weights is not self._pool.inputs.case_weights(self._case)

    @property
    def has_another_batch(self) -> bool:
        return self._fixture("moe_batch") is not None and not same_inputs(self.batch, self._usual_batch)

    @property
    def differ(self) -> bool:
        return self.has_other_weights or self.has_another_batch

    @property
    def _usual_batch(self) -> Any:
        return self._pool.inputs.batches(self._case)[0]


def copy_of(batch: Any) -> Any:
    """On the CPU. Later changes to the batch leave it alone."""
    return map_tensors(batch, lambda _, tensor: tensor.detach().to("cpu", copy=True))


def same_inputs(first: Any, second: Any) -> bool:
    def is_same(one: object, other: object) -> bool:
        if isinstance(one, Tensor) and isinstance(other, Tensor):
            return (one.device, one.stride()) == (other.device, other.stride()) and same_bits(one.detach(), other)
        return type(one) is type(other) and one == other

    return all(is_same(value, getattr(second, name)) for name, value in vars(first).items() if name != "out")


def _check_kind(name: str, own: object, usual: object) -> None:
    if not isinstance(own, type(usual)):
        raise BadInput(
            f"{name} is overridden by a {type(own).__name__}; it must give a {type(usual).__name__}, as "
            f"dataclasses.replace({name}, ...) does. Tensors of your own can go to assert_moe_close"
        )


def _check_batch(own: Any, usual: Any, experts: int) -> None:
    """It may have other tokens, if all its tensors do."""
    tensors = {name: (getattr(own, name), like) for name, like in vars(usual).items() if isinstance(like, Tensor)}
    lengths: dict[int, int] = {}
    for name, (tensor, like) in tensors.items():
        if not isinstance(tensor, Tensor) or tensor.shape[1:] != like.shape[1:] or tensor.dim() != like.dim():
            raise BadInput(f"moe_batch.{name} must be a tensor of {[*like.shape]}, but for its first dimension")
        if lengths.setdefault(len(like), len(tensor)) != len(tensor):
            raise BadInput(f"moe_batch.{name} has {len(tensor)} rows, and the tensors before it {lengths[len(like)]}")
    if "ids" in tensors and ((own.ids < -1) | (own.ids > experts)).any():
        raise BadInput(f"moe_batch.ids must be those of the case's {experts} experts, or -1 or {experts} to be skipped")


def _outline(weights: Any) -> list[object]:
    parts = vars(weights).values()
    matrices = [(m.format, m.data.shape, m.data.dtype, m.data.device) for m in parts if isinstance(m, Matrices)]
    return [*matrices, *(part for part in parts if isinstance(part, LayerDescription))]
