"""Triton compiles as it would for the GPU, and its kernels are launched on the emulator."""

import torch
from torch import Tensor


def scaled_fp8_quant(x: Tensor, scale: Tensor | None, *, use_per_token_if_dynamic: bool) -> tuple[Tensor, Tensor]:
    """Both libraries have this as a compiled CUDA kernel. The adapters ask it only for a scale per tensor."""
    top = torch.finfo(torch.float8_e4m3fn).max
    if scale is None:
        # Like CUDA's fmaxf, it passes over a NaN.
        scale = (x.float().abs().nan_to_num(0).max() / top).clamp(min=torch.finfo(torch.float32).tiny)[None]
    return (x.float() / scale).clamp(-top, top).to(torch.float8_e4m3fn), scale
