"""Layers as a user's test would hold and run them. Nothing here uses the package, so it is a second opinion."""

import torch
import torch.nn.functional as F

E2M1 = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6, -0.0, -0.5, -1, -1.5, -2, -3, -4, -6])
E4M3 = torch.float8_e4m3fn


def random_layer(experts=5, top_k=2, hidden=256, width=128, tokens=12, dtype=torch.bfloat16, gated=True, seed=0):
    """x, w13, w2, topk_weights and topk_ids."""
    chance = torch.Generator().manual_seed(seed)
    x = torch.randn(tokens, hidden, generator=chance)
    w13, w2 = (
        torch.randn(experts, n, k, generator=chance) * (0.5 + torch.rand(experts, n, 1, generator=chance)) / k**0.5
        for n, k in (((1 + gated) * width, hidden), (hidden, width))
    )
    mix, ids = torch.randn(tokens, experts, generator=chance).softmax(1).topk(top_k)
    return x.to(dtype), w13.to(dtype), w2.to(dtype), mix, ids.int()


def silu_and_mul(both):
    gate, up = both.chunk(2, -1)
    return F.silu(gate) * up


def fused_moe(x, w13, w2, mix, ids, activate=silu_and_mul, first=None, second=None, biases=(None, None)):
    """`first` and `second` change the input of each matmul, as quantizing it does."""
    total = torch.zeros(x.shape)
    for expert in range(len(w13)):
        tokens, slots = (ids == expert).nonzero(as_tuple=True)
        b13, b2 = (bias if bias is None else bias[expert].float() for bias in biases)
        rows = x[tokens].float()
        rows = activate(F.linear(first(rows) if first else rows, w13[expert].float(), b13).to(x.dtype)).float()
        rows = F.linear(second(rows) if second else rows, w2[expert].float(), b2)
        total.index_add_(0, tokens, rows * mix[tokens, slots, None])
    return total.to(x.dtype)


def spread(scales, block, shape):
    return scales.float().repeat_interleave(block[0], -2).repeat_interleave(block[1], -1)[..., : shape[-2], : shape[-1]]


def peaks(values, block):
    padded = F.pad(values.float().abs(), (0, -values.shape[-1] % block[1], 0, -values.shape[-2] % block[0]))
    return padded.unflatten(-1, (-1, block[1])).amax(-1).unflatten(-2, (-1, block[0])).amax(-2).clamp(min=1e-20)


def fp8(values, block, powers=False):
    """Codes, scales, and what they stand for, as from each function below."""
    scales = peaks(values, block) / 448
    scales = scales.log2().ceil().exp2() if powers else scales
    codes = (values / spread(scales, block, values.shape)).clamp(-448, 448).to(E4M3)
    return codes, scales, codes.float() * spread(scales, block, values.shape)


def integers(values, block, top, dtype=torch.float32, zero_points=None):
    """The codes are signed, and so are the zero points."""
    scales = (peaks(values, block) / top).to(dtype)
    each_scale = spread(scales, block, values.shape)
    each_zero = 0 if zero_points is None else spread(zero_points, block, values.shape)
    codes = ((values / each_scale).round() + each_zero).clamp(-top - 1, top)
    return codes.to(torch.int8), scales, (codes - each_zero) * each_scale


def fp4(values, group, global_scale=None):
    """It is NVFP4 with a global scale, and MXFP4 without."""
    scales = peaks(values, (1, group)) / 6
    scales = scales.log2().ceil().exp2() if global_scale is None else (scales / global_scale).clamp(max=448).to(E4M3)
    each_scale = spread(scales, (1, group), values.shape) * (1 if global_scale is None else global_scale)
    codes = ((values / each_scale).nan_to_num()[..., None] - E2M1).abs().argmin(-1)
    return nibbles(codes), scales, E2M1[codes] * each_scale


def nibbles(codes):
    return (codes[..., ::2] + 16 * codes[..., 1::2].int()).to(torch.uint8)


def exponents(powers):
    return (powers.log2() + 127).to(torch.uint8)


def swizzle(scales):
    """[E, N, groups] in tiles of 128 x 4, each of which is [32, 4, 4]."""
    padded = F.pad(scales.view(torch.uint8), (0, -scales.shape[2] % 4, 0, -scales.shape[1] % 128))
    tiles = torch.empty(len(padded), padded[0].numel(), dtype=torch.uint8)
    n, k = torch.arange(padded.shape[1])[:, None], torch.arange(padded.shape[2])
    tiles[:, (n // 128 * padded.shape[2] // 4 + k // 4) * 512 + n % 32 * 16 + n % 128 // 32 * 4 + k % 4] = padded
    return tiles.view(padded.shape).view(scales.dtype)
