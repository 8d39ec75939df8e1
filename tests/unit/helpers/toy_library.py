"""A kernel library that knows nothing of the suite. TOY_FAULT says what is wrong with it."""

import ctypes
import os

import torch
import torch.nn.functional as F


def fused_moe(x, w13, w2, ids, mix):
    fault = os.environ.get("TOY_FAULT")
    if fault == "raises" and len(x) > 2:
        raise ValueError("too many tokens")
    if fault == "crashes":
        ctypes.string_at(0)
    if fault == "changes_input":
        mix = mix.neg_().neg()
    gate, up = torch.einsum("th,tknh->tkn", x.float(), w13[ids].float()).chunk(2, -1)
    hidden = F.silu(gate) * up
    if fault == "tail":
        hidden[..., hidden.shape[-1] // 64 * 64 :] = 0
    out = torch.einsum("tki,tkhi,tk->th", hidden, w2[ids].float(), mix * (ids >= 0))
    if fault == "element":
        out[:, 0] += 0.1 * out.std(1)
    return (out * (1.007 if fault == "gain" else 1)).to(x.dtype)


def layer(weights, batch):
    w13 = torch.cat([weights.gate.data, weights.up.data], 1)
    w2 = torch.stack([weights.down.decode(expert) for expert in range(weights.experts)])
    return fused_moe(batch.x, w13, w2, batch.ids, batch.routing_weights)


def pack(gate, up, down):
    return torch.cat([gate, up], 1), down.clone()


class Layer:
    """It takes the address of its output."""

    def __init__(self, w13, w2):
        self.matrices = w13, w2

    def forward(self, x, ids, mix, *, out):
        result = fused_moe(x, *self.matrices, ids, mix)
        ctypes.memmove(out, result.data_ptr(), result.nbytes)
        if os.environ.get("TOY_FAULT") == "overruns":
            ctypes.memset(out + result.nbytes, 0, 16)
        if os.environ.get("TOY_FAULT") == "reads_on":
            ctypes.string_at(x.data_ptr() + x.nbytes, 1)
