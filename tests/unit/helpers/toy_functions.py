"""Layers as plain functions, which know nothing of the suite."""

import torch
import torch.nn.functional as F


def fused_moe(x, w13, w2, topk_weights, topk_ids):
    gate, up = torch.einsum("th,tknh->tkn", x.float(), w13[topk_ids].float()).chunk(2, -1)
    return torch.einsum("tki,tkhi,tk->th", F.silu(gate) * up, w2[topk_ids].float(), topk_weights)


def ids_first(hidden_states, gate_up_proj, down_proj, top_k_index, top_k_weights):
    return fused_moe(hidden_states, gate_up_proj, down_proj, top_k_weights, top_k_index), "the router's logits"


def own_names(tokens, first, second, chosen_idx, gains):
    return fused_moe(tokens, first, second, gains, chosen_idx).to(tokens.dtype)


def fills(out, a, w1, w2, topk_weight, topk_ids, topk, *, num_experts):
    assert (topk, num_experts) == (topk_ids.shape[1], len(w1))
    out.copy_(fused_moe(a, w1, w2, topk_weight, topk_ids))


def in_place(x, *others):
    x.copy_(fused_moe(x, *others))


def returns_x(x, *others):
    return x.copy_(fused_moe(x, *others)).view(x.shape)


def spoils_x(x, *others):
    output = fused_moe(x, *others)
    x[0, 0] = 9
    return output


def forgets_to_return(*arguments):
    fused_moe(*arguments)


class Experts(torch.nn.Module):
    def forward(self, x, topk_ids, topk_weights, w13, w2):
        return fused_moe(x, w13, w2, topk_weights, topk_ids)


class Autograd(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, w13, w2, topk_ids, topk_weights):
        return fused_moe(x, w13, w2, topk_weights, topk_ids)


_library = torch.library.Library("toy_functions", "FRAGMENT")
_library.define("moe(Tensor x, Tensor topk_ids, Tensor topk_weights, Tensor w13, Tensor w2) -> Tensor")
_library.impl("moe", Experts().forward, "CPU")
module, operator = Experts(), torch.ops.toy_functions.moe
