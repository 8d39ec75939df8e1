"""A user's tests, written against the first release. They write down what they were given."""

import hashlib
from dataclasses import fields, is_dataclass
from pathlib import Path

import pytest
import torch

from pytest_moeperf import Model

cases = pytest.mark.moe_cases
TINY = Model(4, 2, 256, 128)


def tensors_in(value):
    if isinstance(value, torch.Tensor):
        yield value
    elif is_dataclass(value):
        for field in fields(value):
            if field.name != "out":
                yield from tensors_in(getattr(value, field.name))


@cases(format=["int4", "gptq", "fp8_block", "mxfp4", "int4_minmax_k", "bf16"], tokens=3)
@cases(weights=["signed_scales", "wide_scales", "ramp_scale"], group=[0, 64], expert_map=True)
@cases(routing=["skewed", "same", "overloaded", "skipped", "repeated"], tokens="first_prefill")
@cases(mixing=["signed", "uneven"], activations=["small", "magnitudes", "outliers", "sparse", "nan"], tokens=7)
@cases(op="export", model=TINY, ranks=[1, 2], tokens=5, neighbour=True)
@cases(op="routed_gemm", model=TINY, tokens=9, block=[0, 16], multiply=True, reduce="fp32", group=-1)
@cases(op="grouped_gemm", model=TINY, format=["nvfp4", "bf16"], tokens=6, capacity=16, routing=["uniform", "skewed"])
@cases(op="grouped_gemm", model=TINY, capacity=8, rows=[(8, 0, 1, 2)])
@cases(op=["layer", "grouped_gemm"], model=TINY, capacity=32, block=8, cache="warm", draws=[2, 3])
def test_bytes(request, moe_weights, moe_batch):
    digest = hashlib.sha256()
    for tensor in (*tensors_in(moe_weights), *tensors_in(moe_batch)):
        # The last bit of a float32 exp, and the bits of a NaN, depend on the CPU.
        stable = tensor.float().nan_to_num(7).bfloat16() if tensor.is_floating_point() else tensor
        digest.update(stable.contiguous().view(torch.uint8).numpy().tobytes())
    with Path("bytes.txt").open("a") as file:
        print(request.node.callspec.id, digest.hexdigest()[:16], file=file)


@cases(model=TINY, format="bf16", tokens=[1, 5], routing=["uniform", "skewed"], layers=1)
@cases(model=Model(4, 2, 256, 128, "gelu-model", activation="gelu"), format="bf16", layers=1)
@cases(op="export", model=TINY, ranks=2, layers=1)
@cases(op="routed_gemm", model=TINY, format="bf16", tokens=9, block=[0, 16], multiply=True, layers=1)
@cases(op="grouped_gemm", model=TINY, format="bf16", tokens=6, capacity=16, layers=1)
def test_speed(moe_kernel, moe_benchmark):
    moe_benchmark(moe_kernel)
