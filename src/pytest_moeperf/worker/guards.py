"""Catching a kernel that writes where it should not, or hands back something other than its output."""

import ctypes
import math
import zlib
from dataclasses import is_dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ..core.errors import KernelFailure
from ..core.shared_memory import PAGE
from ..ops.changes import bits_of, same_bits
from ..ops.verdict import UNWRITTEN
from .guard_pages import BetweenGuardPages, GuardPage
from .trees import map_tensors, named_tensors

# This is from malloc.h.
M_PERTURB = -6


def poison(tensor: Tensor) -> None:
    if not tensor.is_contiguous():
        tensor.fill_(torch.nan if tensor.is_floating_point() else torch.iinfo(tensor.dtype).max)
        return
    content = tensor.view(-1).view(torch.uint8)
    pairs = len(content) // 2 * 2
    content[:pairs].view(torch.int16).fill_(int.from_bytes(UNWRITTEN, "little"))
    content[pairs:].fill_(UNWRITTEN[0])


def poison_new_memory(on: bool) -> None:
    """From now on, malloc and torch.empty give NaN, or no longer do."""
    # malloc fills a block with the complement of this number's lowest byte, and 0 turns that off.
    ctypes.CDLL(None).mallopt(M_PERTURB, 0x100 if on else 0)
    # The public function also imports torch's compiler, which takes seconds.
    torch._C._set_deterministic_algorithms(on, warn_only=True)


def same_outputs(first: object, second: object) -> bool:
    return all(map(same_bits, named_tensors(first, "").values(), named_tensors(second, "").values()))


def distance(first: Tensor, second: Tensor) -> float:
    """The L2 distance, which is infinite if the two have NaNs in different places."""
    if not torch.equal(first.isfinite(), second.isfinite()):
        return math.inf
    return float((first.double() - second.double()).nan_to_num(0).norm())


def checksum(output: object) -> int:
    """An export's output is large, so pages are summed first. numpy does it, as torch would wake its threads."""
    total = 0
    for tensor in named_tensors(output, "").values():
        content = np.ascontiguousarray(bits_of(tensor)).reshape(-1).view(np.uint8)
        pages = len(content) // PAGE * PAGE
        sums = content[:pages].view(np.uint64).reshape(-1, PAGE // 8).sum(1)
        total = zlib.crc32(sums.tobytes() + content[pages:].tobytes(), total)
    return total


class WeightWatch:
    """Weights are too large to copy, so each page of them, and of their guard bands, is summed."""

    def __init__(self, weights: Any, guard_page: GuardPage) -> None:
        """With a guard page, the weights to load are copies."""
        tensors = named_tensors(weights, "weights") if guard_page.side != "none" else {}
        self._regions = {path: BetweenGuardPages(guard_page, tensor.nbytes) for path, tensor in tensors.items()}
        self.weights = map_tensors(weights, self._placed, "weights") if self._regions else weights
        self._tensors = named_tensors(self.weights, "weights")
        self.note_contents()

    def note_contents(self) -> None:
        self._sums = {path: _page_sums(tensor) for path, tensor in self._tensors.items()}

    def check(self) -> None:
        for path, tensor in self._tensors.items():
            if not torch.equal(_page_sums(tensor), self._sums[path]):
                raise KernelFailure(f"the kernel changed {path} or wrote beside it; work on a copy")
        if trespasses := [f"{what} {path}" for path, region in self._regions.items() if (what := region.trespass())]:
            raise KernelFailure(f"the kernel {', and '.join(trespasses)}")

    def _placed(self, path: str, tensor: Tensor) -> Tensor:
        return self._regions[path].holding(tensor)


def _page_sums(tensor: Tensor) -> Tensor:
    whole = torch.empty(0, dtype=torch.uint8, device=tensor.device).set_(tensor.untyped_storage())
    pages = len(whole) // PAGE * PAGE
    return torch.cat([whole[:pages].view(torch.int64).view(-1, PAGE // 8).sum(1), whole[pages:].long()])


def checked_output(result: object, out: Any) -> Any:
    """What a call returned, or else the buffer that it filled."""
    if is_dataclass(out):
        return _named_output(result, out)
    if not isinstance(out, Tensor):
        return out
    if isinstance(result, Tensor):
        if type(result) not in (Tensor, torch.nn.Parameter):
            raise KernelFailure(
                f"the call returned a {type(result).__name__}, which could put off its work; return a plain tensor"
            )
        if (result.shape, result.dtype) != (out.shape, out.dtype):
            raise KernelFailure(
                f"the call returned {result.dtype} {list(result.shape)}; it must return {out.dtype} {list(out.shape)}, "
                "or fill batch.out and return None"
            )
        return result
    parts = result if isinstance(result, tuple | list) else [result]
    if any(hasattr(part, "__array__") for part in parts) and out.isnan().all():
        raise KernelFailure(
            f"the call returned a {type(result).__name__}; return the output alone, as a tensor, or fill batch.out"
        )
    return out


def _named_output(result: object, out: Any) -> Any:
    """Libraries return such tensors as a tuple. Their shapes and dtypes are for the reference to judge."""
    if isinstance(result, Tensor) and not any(result is part for part in vars(out).values()):
        result = [result]
    if not isinstance(result, tuple | list):
        return result if type(result) is type(out) else out
    if len(result) != len(vars(out)) or any(type(part) is not Tensor for part in result):
        given = ", ".join(type(part).__name__ for part in result)
        raise KernelFailure(
            f"the call returned ({given}); return the tensors ({', '.join(vars(out))}), or fill batch.out"
        )
    return type(out)(*result)
