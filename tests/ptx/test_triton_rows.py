"""What Triton emits around the matrix products of an MoE layer."""

import pytest
import torch

triton = pytest.importorskip("triton")

import triton.language as tl  # noqa: E402


@triton.jit
def add_less_the_largest(values, sums):
    places = tl.arange(0, 1024)
    row = tl.load(values + tl.program_id(0) * 1024 + places, eviction_policy="evict_first")
    tl.atomic_add(sums + places, (row - tl.max(row, 0)).to(tl.bfloat16))


def test_rows_are_reduced_and_added_atomically(use_gpu):
    use_gpu("b200")
    values = torch.randint(-20, -1, (3, 1024), generator=torch.Generator().manual_seed(0)).float()
    values[0, 77], values[1, 1000] = 5, -1
    sums = torch.zeros(1024, dtype=torch.bfloat16).cuda()
    ptx = add_less_the_largest[(3,)](values.cuda(), sums).asm["ptx"]
    assert all(instruction in ptx for instruction in ("createpolicy", "redux.sync.max.f32", "noftz.v8.bf16"))
    assert torch.equal(sums.cpu().float(), (values - values.amax(1, keepdim=True)).sum(0))
