"""A bf16 MoE layer in CUDA C++. Nothing in it is written for the emulator."""

import ctypes
from functools import cache
from pathlib import Path

import torch
from torch.utils.cpp_extension import load

from pytest_moeperf import Needs, as_kernel


@cache
def library():
    """A source that includes none of torch's headers compiles in seconds."""
    return ctypes.CDLL(load("cuda_moe", [str(Path(__file__).with_name("moe.cu"))], is_python_module=False))


def fused_moe(x, w13, w2, topk_weights, topk_ids):
    inputs = [tensor.contiguous() for tensor in (x, w13, w2, topk_weights.float(), topk_ids.long())]
    output = x.new_empty(x.shape)
    pointers = [ctypes.c_void_p(tensor.data_ptr()) for tensor in (*inputs, output)]
    stream = ctypes.c_void_p(torch.cuda.current_stream().cuda_stream)
    if status := library().fused_moe(*pointers, *topk_ids.shape, *w2.shape[1:], stream):
        raise RuntimeError(f"CUDA error {status}")
    return output


Fused = as_kernel(fused_moe, hardware=Needs("cuda"), compiles=True)
