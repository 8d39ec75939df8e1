"""Tensors that a worker maps instead of copying."""

import ctypes
import errno
import math
import mmap
import os
import weakref
from contextlib import ExitStack

import torch

from .errors import BadInput

PAGE = 4096
# All bits set is NaN in every float format, so a read past either end shows in the output.
POISON = 0xFF
LIMITS = {errno.EFBIG: "-f", errno.EMFILE: "-n", errno.ENOMEM: "-v"}
# This is from linux/memfd.h.
MFD_CLOEXEC = 1

_descriptors: dict[int, int] = {}


def shared_empty(shape: tuple[int, ...], dtype: torch.dtype) -> torch.Tensor:
    """A zeroed tensor between two poisoned pages. Its file has no name, so even a kill leaves nothing behind."""
    size = math.prod(shape) * dtype.itemsize
    try:
        with ExitStack() as on_failure:
            on_failure.callback(os.close, descriptor := _anonymous_file())
            os.ftruncate(descriptor, (-(-size // PAGE) + 2) * PAGE)
            mapping = mmap.mmap(descriptor, 0)
            on_failure.pop_all()
    except OSError as error:
        advice = f"; raise the limit that `ulimit {LIMITS[error.errno]}` shows" if error.errno in LIMITS else ""
        raise BadInput(f"cannot share a tensor of {size:,} bytes with the worker: {error.strerror}{advice}") from error
    whole = torch.frombuffer(mapping, dtype=torch.uint8)
    whole[:PAGE] = whole[PAGE + size :] = POISON
    _descriptors[whole.data_ptr()] = descriptor
    weakref.finalize(mapping, _forget, whole.data_ptr())
    return whole[PAGE : PAGE + size].view(dtype).view(shape)


def descriptor_of(tensor: torch.Tensor) -> int | None:
    return _descriptors.get(tensor.untyped_storage().data_ptr())


def attach(descriptor: int) -> torch.UntypedStorage:
    """Map another process's tensor. Writes stay private, so a kernel cannot alter what the reference reads."""
    mapping = mmap.mmap(descriptor, 0, access=mmap.ACCESS_COPY)
    os.close(descriptor)
    return torch.frombuffer(mapping, dtype=torch.uint8).untyped_storage()


def _anonymous_file() -> int:
    """conda's Python is built for a C library too old for `os.memfd_create`, so the machine's own is called."""
    descriptor: int = ctypes.CDLL(None, use_errno=True).memfd_create(b"moeperf", MFD_CLOEXEC)
    if descriptor < 0:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
    return descriptor


def _forget(address: int) -> None:
    os.close(_descriptors.pop(address))
