"""vLLM's wheel has the steps around its Triton GEMMs only as binaries, so on the emulator we supply those operators.

They refuse what the binaries refuse. All of vLLM's Python runs as on a GPU.
"""

import sys
from functools import cache, partial
from importlib import import_module
from types import ModuleType, SimpleNamespace
from typing import Any, NoReturn

import torch
from torch import Tensor
from torch.nn.functional import pad

from pytest_moeperf import LayerDescription, ptx

from ..shared.marlin_layout import align_blocks

BINARIES = ("vllm._C_stable_libtorch", "vllm._moe_C_stable_libtorch")
# The alignment has a thread for each expert, in fewer than 32 whole warps.
MOST_ALIGNED_EXPERTS = 992
GROUPS_IN_A_BLOCK = (1, 2, 4, 8)
TRITON_ROWS = 16
E4M3_MAX = torch.finfo(torch.float8_e4m3fn).max


def _align(
    ids: Tensor,
    experts: int,
    block: int,
    slots: Tensor,
    owners: Tensor,
    length: Tensor,
    expert_map: Tensor | None,
    scatter: Tensor | None = None,
) -> None:
    if experts > MOST_ALIGNED_EXPERTS:
        raise RuntimeError("padded_num_experts must be less than 1024")
    assert scatter is None
    local = ids if expert_map is None else expert_map[ids]
    # The slots of other ranks are sorted last, and then left out.
    all_slots, all_owners, _ = align_blocks(local % (experts + 1), experts + 1, block)
    blocks = int((all_owners < experts).sum())
    slots.fill_(ids.numel())[: blocks * block] = all_slots[: blocks * block]
    owners.fill_(-1)[:blocks] = all_owners[:blocks]
    length.fill_(blocks * block)


def _sum(slots: Tensor, out: Tensor, ids: Tensor | None, expert_map: Tensor | None) -> None:
    assert ids is None
    torch.sum(slots, 1, out=out)


def _activate(activation: str, out: Tensor, both: Tensor) -> None:
    halves = (both[:, ::2], both[:, 1::2]) if activation == "swiglu_oai" else both.chunk(2, 1)
    out.copy_(LayerDescription(activation, limit=7 if activation == "swiglu_oai" else 0).activate(*halves))


def _quantize(codes: Tensor, x: Tensor, scale: Tensor, group_shape: object = None) -> None:
    codes.copy_((x.float() / scale).clamp(-E4M3_MAX, E4M3_MAX))


def _quantize_by_peak(codes: Tensor, x: Tensor, scale: Tensor) -> None:
    # Like CUDA's fmaxf, it passes over a NaN.
    scale.copy_((x.float().abs().nan_to_num(0).max() / E4M3_MAX).clamp(min=torch.finfo(torch.float32).tiny))
    _quantize(codes, x, scale)


def _quantize_groups(
    x: Tensor, codes: Tensor, scales: Tensor, group: int, eps: float, least: float, most: float, *flags: bool
) -> None:
    """vLLM has the same kernel in Triton."""
    kernel = import_module("vllm.model_executor.layers.quantization.utils.fp8_utils")._per_token_group_quant_fp8
    is_power_of_two, is_transposed, _ = flags
    assert not is_transposed
    limits = {"fp8_min": least, "fp8_max": most, "use_ue8m0": is_power_of_two, "BLOCK": 1 << (group - 1).bit_length()}
    kernel[(scales.numel(),)](x, codes, scales, group, x.shape[1], x.stride(0), eps, **limits, num_warps=1)


def _int4_gemm(x: Tensor, out: Tensor, codes: Tensor, scales: Tensor, zeros: Tensor | None, *rest: Any) -> None:
    """vLLM's Triton kernel for the same weights takes its place, with each block padded to its least height."""
    mix, slots, owners, length, top_k, rows, _, depth, _ = rest
    group = x.shape[1] // scales.shape[2]
    if depth // group not in GROUPS_IN_A_BLOCK:
        raise RuntimeError(f"BLOCK_SIZE_K // group_size must be one of {list(GROUPS_IN_A_BLOCK)}")
    height, blocks = max(rows, TRITON_ROWS), int(length) // rows
    slots = pad(slots[: blocks * rows].view(blocks, rows), (0, height - rows), value=len(x) * top_k).flatten()
    language = import_module("triton.language")
    dtype = language.bfloat16 if x.dtype == torch.bfloat16 else language.float16
    config = {"BLOCK_SIZE_M": height, "GROUP_SIZE_M": 1, "SPLIT_K": 1}
    routing = (mix, slots, owners, length // rows * height, mix is not None, top_k)
    gemm = import_module("vllm.model_executor.layers.fused_moe.fused_moe").invoke_fused_moe_wna16_triton_kernel
    gemm(x, codes, out, scales, zeros, *routing, config, dtype, False, True, [0, group])


MOE_OPERATORS = {"moe_align_block_size": _align, "moe_sum": _sum, "moe_wna16_gemm": _int4_gemm}
OPERATORS = {
    "silu_and_mul": partial(_activate, "silu"),
    "gelu_and_mul": partial(_activate, "gelu"),
    "gelu_tanh_and_mul": partial(_activate, "gelu_tanh"),
    "swigluoai_and_mul": partial(_activate, "swiglu_oai"),
    "static_scaled_fp8_quant": _quantize,
    "dynamic_scaled_fp8_quant": _quantize_by_peak,
    "per_token_group_fp8_quant": _quantize_groups,
    "cutlass_scaled_mm_supports_block_fp8": lambda capability: False,
}


class _AbsentOperator(ptx.NotEmulated, AttributeError):
    """vLLM asks for some operators with `hasattr`, and needs others."""


class _Operators(SimpleNamespace):
    def __getattr__(self, name: str) -> NoReturn:
        raise _AbsentOperator(f"vLLM's operator {name} ships compiled, so the emulator gets no PTX of it")


@cache
def emulate_vllm() -> None:
    sys.modules.update({name: ModuleType(name) for name in BINARIES})
    # vLLM looks for a GPU with NVML. Its platform for machines without NVML asks torch instead.
    import_module("vllm.platforms").builtin_platform_plugins["cuda"] = lambda: "vllm.platforms.cuda.CudaPlatform"
    # This module registers the shapes of those operators that it finds, which only torch's own can take.
    import_module("vllm._custom_ops")
    vars(torch.ops).update(_C=_Operators(**OPERATORS), _moe_C=_Operators(**MOE_OPERATORS))
