"""Checking the tensors that a user gives, with messages that say what would fit."""

from collections.abc import Collection, Sequence

import torch
from torch import Tensor

from ..core.errors import BadInput, FailureKind, KernelFailure

FLOATS = (torch.bfloat16, torch.float16, torch.float32)
INTEGERS = (torch.int64, torch.int32, torch.int16, torch.int8, torch.uint8, torch.uint32, torch.uint16, torch.uint64)


def described(tensor: Tensor) -> str:
    return f"{dtype_name(tensor.dtype)} {[*tensor.shape]}"


def dtype_name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


def tensor_of(name: str, value: object, dtypes: Collection[torch.dtype] = ()) -> Tensor:
    """It stays on its device, and is not copied."""
    if not isinstance(value, Tensor):
        raise BadInput(f"{name} must be a torch tensor, not a {type(value).__name__}")
    if value.is_meta:
        raise BadInput(f"{name} is on the meta device, so it has no values")
    if dtypes and value.dtype not in dtypes:
        raise BadInput(f"{name} is {described(value)}, and must be one of {', '.join(map(dtype_name, dtypes))}")
    return value.detach()


def with_shape(name: str, tensor: Tensor, shape: Sequence[int], meaning: str) -> Tensor:
    if [*tensor.shape] != [*shape]:
        raise BadInput(f"{name} is {[*tensor.shape]}, and must be {[*shape]}: {meaning}")
    return tensor


def factors_of(name: str, value: object, experts: int, parts: int = 1) -> Tensor:
    """float32 [experts, parts], from one number, one for each expert, or one for each part of each expert."""
    is_number = isinstance(value, int | float)
    factors = (torch.tensor(value) if is_number else tensor_of(name, value)).cpu().float()
    if factors.numel() != 1 and (factors.shape[:1] != (experts,) or factors.numel() not in (experts, experts * parts)):
        for_parts = f", or {[experts, parts]} for gate and up" if parts > 1 else ""
        raise BadInput(f"{name} is {[*factors.shape]}, and must be one number, or {[experts]} by expert{for_parts}")
    return factors.reshape(experts if factors.numel() > 1 else 1, -1).expand(experts, parts)


def expert_ids(name: str, value: object, experts: int, advice: str = "") -> Tensor:
    """Libraries mark a slot to skip with -1, or with the number of experts."""
    ids = tensor_of(name, value, INTEGERS).cpu().long()
    if len(strays := ids[(ids < -1) | (ids > experts)]):
        raise BadInput(f"{name} has the id {int(strays[0])}, and there are {experts} experts{advice}")
    return ids


def output_of(output: object, x: Tensor) -> Tensor:
    output = tensor_of("output", output, FLOATS)
    if output.numel() and (output.device, output.data_ptr()) == (x.device, x.data_ptr()):
        raise BadInput("output lies where x does, so the kernel has overwritten its input; give it a clone of x")
    return output


def require_shape(output: Tensor, shapes: Sequence[Sequence[int]]) -> None:
    """The kernel made the output, so a wrong shape is its failure."""
    if [*output.shape] not in [[*shape] for shape in shapes]:
        raise KernelFailure(f"the output is {[*output.shape]}, and should be {[*shapes[0]]}", FailureKind.WRONG_RESULT)
