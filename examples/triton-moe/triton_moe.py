"""A bf16 MoE layer in Triton. Nothing in it is written for the emulator."""

import torch
import triton
import triton.language as tl

from pytest_moeperf import Needs, as_kernel

BLOCK_M = 64
CONFIGS = [
    triton.Config({"BLOCK_N": 64, "BLOCK_K": 64}, num_warps=4, num_stages=3),
    triton.Config({"BLOCK_N": 128, "BLOCK_K": 32}, num_warps=4, num_stages=2),
]


@triton.autotune(CONFIGS, key=["n", "k"])
@triton.jit(do_not_specialize=["slot_count", "slots_per_row"])
def grouped_gemm(
    x,
    weights,
    out,
    slots,
    owners,
    slot_count,
    slots_per_row,
    n,
    k,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
    BLOCK_K: tl.constexpr,
):
    """Each program multiplies a block of one expert's slots by some columns of that expert's matrix."""
    slot = tl.load(slots + tl.program_id(0) * BLOCK_M + tl.arange(0, BLOCK_M))
    column = tl.program_id(1) * BLOCK_N + tl.arange(0, BLOCK_N)
    rows = x + (slot // slots_per_row)[:, None] * k
    columns = weights + (tl.load(owners + tl.program_id(0)) * n + column)[None, :] * k
    is_slot, is_column = (slot < slot_count)[:, None], (column < n)[None, :]
    total = tl.zeros((BLOCK_M, BLOCK_N), tl.float32)
    for start in range(0, k, BLOCK_K):
        depth = start + tl.arange(0, BLOCK_K)
        left = tl.load(rows + depth[None, :], is_slot & (depth < k)[None, :], 0.0)
        right = tl.load(columns + depth[:, None], is_column & (depth < k)[:, None], 0.0)
        total = tl.dot(left, right, total)
    tl.store(out + slot[:, None] * n + column[None, :], total, is_slot & is_column)


def sort_into_blocks(topk_ids, experts):
    """A slot is one choice of one token. Returns the slots, with each expert's padded to blocks, and their experts."""
    ids, order = topk_ids.flatten().long().sort()
    counts = torch.bincount(ids, minlength=experts)
    blocks = triton.cdiv(counts, BLOCK_M)
    padding = blocks * BLOCK_M - counts
    slots = torch.full((int(blocks.sum()) * BLOCK_M,), len(ids), device=ids.device)
    slots[torch.arange(len(ids), device=ids.device) + (padding.cumsum(0) - padding)[ids]] = order
    return slots, torch.repeat_interleave(blocks)


def fused_moe(x, w13, w2, topk_weights, topk_ids):
    slots, owners = sort_into_blocks(topk_ids, len(w13))
    tokens, top_k = topk_ids.shape

    def project(rows, weights, slots_per_row):
        _, n, k = weights.shape
        out = rows.new_empty(tokens * top_k, n)
        grid = lambda config: (len(owners), triton.cdiv(n, config["BLOCK_N"]))  # noqa: E731
        grouped_gemm[grid](rows, weights, out, slots, owners, len(out), slots_per_row, n, k, BLOCK_M)
        return out

    gate, up = project(x, w13, top_k).chunk(2, dim=1)
    down = project(torch.nn.functional.silu(gate) * up, w2, 1).view(tokens, top_k, x.shape[1])
    return (down * topk_weights[..., None]).sum(1).to(x.dtype)


Fused = as_kernel(fused_moe, hardware=Needs("cuda"))
