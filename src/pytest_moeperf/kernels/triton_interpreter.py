"""Triton's interpreter, which runs a GPU kernel on the CPU with numpy, and what it needs to compute as a GPU does."""

import os
from dataclasses import replace
from functools import cache
from typing import Any

import numpy as np
import torch

# numpy lacks these types, so the interpreter holds them as integers of the same size.
NARROW = {"bf16": (torch.bfloat16, torch.uint16), "fp8e4nv": (torch.float8_e4m3fn, torch.uint8)}


@cache
def start_interpreter() -> None:
    """This must come before any kernel is imported."""
    # Unless the devices are hidden on purpose, vLLM takes a missing driver for a broken Triton.
    os.environ.update(TRITON_INTERPRET="1", CUDA_VISIBLE_DEVICES="")
    # Some steps around the kernels would be compiled for the CPU, which takes long and proves nothing.
    os.environ["TORCHDYNAMO_DISABLE"] = "1"
    from triton.runtime.interpreter import InterpreterBuilder, interpreter_builder

    _mend(InterpreterBuilder)
    # A third of its time goes to checks for overflow, whose results it drops unless it is debugging.
    interpreter_builder.options = replace(interpreter_builder.options, sanitize_overflow=False)


def _mend(builder: Any) -> None:
    """As it comes, it multiplies bf16 values as if they were integers, and it cuts results where a GPU rounds them."""
    cast, binary, dot = builder.cast_impl, builder.binary_op, builder.create_dot

    def converted(self: Any, source: Any, wanted: Any, _rounding: object = None) -> Any:
        return (
            _narrowed(_widened(source), wanted.scalar) if _is_narrow(wanted) else cast(self, _widened(source), wanted)
        )

    def combined(self: Any, left: Any, right: Any, operation: Any) -> Any:
        result = binary(self, _widened(left), _widened(right), operation)
        return _narrowed(result, left.dtype.scalar) if _is_narrow(left.dtype) and result.data.dtype != bool else result

    builder.cast_impl = builder.create_fp_to_fp = converted
    builder.binary_op = combined
    builder.create_dot = lambda self, left, right, *rest: dot(self, _widened(left), _widened(right), *rest)


def _is_narrow(dtype: Any) -> bool:
    return dtype.scalar.name in NARROW


def _widened(handle: Any) -> Any:
    import triton.language as tl

    if not _is_narrow(handle.dtype):
        return handle
    values = torch.from_numpy(np.array(handle.data)).view(NARROW[handle.dtype.scalar.name][0])
    return type(handle)(values.float().numpy(), tl.float32)


def _narrowed(handle: Any, dtype: Any) -> Any:
    narrow, bits = NARROW[dtype.name]
    return type(handle)(torch.from_numpy(handle.data.astype(np.float32)).to(narrow).view(bits).numpy(), dtype)
