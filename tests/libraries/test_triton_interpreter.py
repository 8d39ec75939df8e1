"""The mended interpreter must round as a GPU does, or it would hide faults and invent others."""

import pytest
import torch

from pytest_moeperf.kernels.triton_interpreter import start_interpreter

start_interpreter()

import triton  # noqa: E402
import triton.language as tl  # noqa: E402


@triton.jit
def product(left, right, out, side: tl.constexpr):
    places = tl.arange(0, side)[:, None] * side + tl.arange(0, side)
    tl.store(out + places, tl.dot(tl.load(left + places), tl.load(right + places)).to(out.dtype.element_ty))


@triton.jit
def squares(values, out, count: tl.constexpr):
    loaded = tl.load(values + tl.arange(0, count))
    tl.store(out + tl.arange(0, count), loaded * loaded)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float8_e4m3fn])
def test_a_product_of_narrow_floats_is_rounded_to_nearest(dtype):
    # Small whole numbers make every sum exact, so that only the last rounding counts.
    left, right = torch.randint(-6, 7, (2, 32, 32), generator=torch.Generator().manual_seed(0)).to(dtype)
    out = torch.empty_like(left)
    product[(1,)](left, right, out, 32)
    assert torch.equal(out.float(), (left.float() @ right.float()).to(dtype).float())


def test_bf16_values_are_multiplied_as_numbers():
    values = torch.linspace(-3, 3, 64).bfloat16()
    squares[(1,)](values, out := torch.empty_like(values), 64)
    assert torch.equal(out, values * values)
