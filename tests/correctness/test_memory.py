"""Inputs and weights as they lie in a server's memory: strided, unaligned, and in buffers that are used again."""

from dataclasses import replace

import pytest

cases = pytest.mark.moe_cases


@cases(layout=["sliced", "unaligned"], tokens=24)
@cases(sweep="standard", layout=["sliced", "unaligned"], tokens=[1, 2])
@cases(sweep="standard", layout="transposed", tokens=24)
@cases(sweep="standard", op="routed_gemm", layout=["sliced", "transposed", "unaligned"], tokens=21, multiply=True)
def test_layouts(moe_kernel):
    """Only for kernels that declare them. vLLM issue 57167 and SGLang issue 36407 had slices of a wider tensor."""
    moe_kernel.check()


@cases(tokens=24)
@cases(sweep="standard", tokens=1)
@cases(sweep="standard", op="routed_gemm", tokens=21, multiply=True)
def test_same_buffers_with_new_contents(moe_kernel, moe_case, moe_batch):
    """Each check has the addresses of the one before it, and one input changes at a time."""
    moe_kernel.check(moe_batch)
    for tensor, new in (
        (moe_batch.ids, (moe_batch.ids + 1) % moe_case.all_experts),
        (moe_batch.x, moe_batch.x.flip(1)),
        (moe_batch.routing_weights, moe_batch.routing_weights / 2),
    ):
        tensor.copy_(new)
        moe_kernel.check(moe_batch)


@cases(sweep="standard", op="grouped_gemm", tokens=24, capacity=64)
def test_same_buffers_with_other_groups(moe_kernel, moe_batch):
    moe_kernel.check(moe_batch)
    inputs = {name: tensor for name, tensor in vars(moe_batch).items() if name != "out" and tensor is not None}
    moe_kernel.check(
        replace(moe_batch, **{name: tensor[[*range(1, len(tensor)), 0]] for name, tensor in inputs.items()})
    )


@cases(sweep="standard", tokens=40)
def test_same_buffers_with_fewer_tokens(moe_kernel, moe_batch):
    for tokens in (7, 40, 1, 7):
        moe_kernel.check(replace(moe_batch, **{name: t[-tokens:].clone() for name, t in vars(moe_batch).items()}))


@cases(reloaded=True, tokens=24)
@cases(sweep="standard", op=["routed_gemm", "grouped_gemm", "export"], reloaded=True, tokens=21, capacity=64)
def test_new_weights_at_the_same_addresses(moe_kernel):
    """A library may keep repacked weights under the address that they came from."""
    moe_kernel.check()
