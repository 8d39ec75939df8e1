"""Torch kernels that take the very arguments that Marlin and FlashInfer are given, so those paths run anywhere."""

from collections.abc import Callable
from dataclasses import replace

import torch
from torch import Tensor

from pytest_moeperf import Arithmetic, Case

from ..flashinfer import NVFP4, MaskedNvfp4
from ..shared.marlin import TYPE_IDS, Marlin, MarlinGemm, MarlinLayer, WeightType
from ..shared.marlin_layout import permute_scales, unpack_codes
from .common import OnlyTorch

E2M1 = [sign * magnitude for sign in (1.0, -1.0) for magnitude in (0, 0.5, 1, 1.5, 2, 3, 4, 6)]
# These are the two values in each byte of codes, the low one first.
BYTE_VALUES = torch.tensor([(low, high) for high in E2M1 for low in E2M1])


def marlin_gemm(
    a: Tensor,
    c: Tensor,
    b_q_weight: Tensor,
    bias: None,
    b_scales: Tensor,
    global_scale: None,
    zeros: None,
    g_idx: None,
    perm: None,
    workspace: Tensor,
    sorted_token_ids: Tensor,
    expert_ids: Tensor,
    num_tokens_post_padded: Tensor,
    topk_weights: Tensor,
    block: int,
    top_k: int,
    mul_topk_weights: bool,
    is_ep: bool,
    b_q_type: WeightType,
    size_m: int,
    size_n: int,
    size_k: int,
    *flags: bool,
) -> None:
    bits = next(bits for bits, type_id in TYPE_IDS.items() if type_id == b_q_type.id)
    blocks = sorted_token_ids[: int(num_tokens_post_padded)].view(-1, block).long()
    experts, counts = expert_ids[: len(blocks)].unique_consecutive(return_counts=True)
    for expert, padded in zip(experts.tolist(), blocks.split(counts.tolist()), strict=True):
        if is_ep and expert == -1:
            continue
        slots, scales = padded[padded < size_m * top_k], permute_scales(b_scales[expert])
        matrix = unpack_codes(b_q_weight[expert], bits).to(a.dtype).sub_(1 << (bits - 1))
        matrix.view(len(scales), size_k // len(scales), size_n).mul_(scales[:, None])
        output = (a[slots // top_k].float() @ matrix.float()).to(a.dtype)
        c[slots] = output * topk_weights.reshape(-1, 1)[slots].to(a.dtype) if mul_topk_weights else output


def masked_gemm(
    lhs: tuple[Tensor, Tensor],
    rhs: tuple[Tensor, Tensor],
    out: Tensor,
    masked_m: Tensor,
    *,
    alpha: Tensor,
    **types: object,
) -> None:
    assert types == {**NVFP4, "alpha_dtype": "float32"}
    for group, rows in enumerate(masked_m.tolist()):
        if rows:
            out[:rows, :, group] = _decode(*lhs, group, rows) @ _decode(*rhs, group, out.shape[1]).T * alpha[group]


def _decode(codes: Tensor, scales: Tensor, group: int, rows: int) -> Tensor:
    """Goes by the views' indices alone, so it is correct only if their strides are."""
    values = BYTE_VALUES.to(codes.device).index_select(0, codes[:rows, :, group].flatten().int()).view(rows, -1, 16)
    tiles = scales[:, :, : -(-rows // 128), :, :, group].float()
    by_row = tiles.permute(2, 1, 0, 4, 3).flatten(3).flatten(0, 2)
    return values.mul_(by_row[:rows, : values.shape[1], None]).flatten(1)


class _Marlin(Marlin, OnlyTorch):
    name, served = "torch.marlin_layout", False

    def gemm(self) -> Callable[..., object]:
        return marlin_gemm

    @classmethod
    def arithmetic_for(cls, case: Case) -> Arithmetic:
        return replace(super().arithmetic_for(case), partial_sums=1)


class MarlinLayoutGemm(_Marlin, MarlinGemm):
    features = ("skipped_ids",)


class MarlinLayoutLayer(_Marlin, MarlinLayer):
    pass


class Nvfp4Layout(MaskedNvfp4, OnlyTorch):
    name = "torch.nvfp4_layout"

    def gemm(self) -> Callable[..., object]:
        return masked_gemm
