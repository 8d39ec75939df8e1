"""Counts just past the powers of two at which chunks, tables and index types end."""

from dataclasses import replace
from functools import partial

import pytest
import torch

from pytest_moeperf import Model
from pytest_moeperf.formats import FORMATS

# The last expert is in every token, so it has the largest id and the largest load.
cases = partial(pytest.mark.moe_cases, fixed_size=True, routing="overloaded", sweep="standard")
FLOATS = ["fp32", "fp16", "bf16"]
QUANTIZED = [name for name in FORMATS if name not in (*FLOATS, "int4_fp16", "int8_k", "int8_k_fp16", "nvfp4")]
# It is prime, so an index that wraps at a power of two lands on a different token.
PERIOD = 251


@cases(model=Model(4, 2, 128, 128), tokens=1025)
@cases(model=Model(34, 17, 128, 128), tokens=[1, 16])
@cases(model=Model(1025, 2, 32, 32), format=FLOATS, tokens=[1, 8])
@cases(model=Model(1025, 1, 128, 128), format=QUANTIZED, tokens=[1, 8])
@cases(
    op="routed_gemm", model=Model(4, 2, 128, 128), format=["int4", "bf16", "fp8_channel"], tokens=1025, multiply=True
)
@cases(op="routed_gemm", model=Model(1025, 2, 128, 128), format=["int4", "bf16", "fp8_channel"], tokens=8)
@cases(sweep="full", model=Model(4, 2, 128, 128), tokens=[513, 2049, 4097, 8193])
@cases(sweep="full", model=Model(1025, 2, 128, 128), tokens=[1, 2051])
def test_counts(moe_kernel):
    moe_kernel.check()


@cases(model=Model(257, 2, 128, 128), format="fp8_block", tokens=[1, 24])
@cases(model=Model(257, 2, 128, 128), format="fp8_block", tokens=24, activations="nan")
@cases(op="routed_gemm", model=Model(257, 2, 256, 256), format="fp8_block", tokens=[1, 24])
def test_shapes_with_tuned_configs(moe_kernel):
    """Libraries file their tuned block sizes by the experts and their width, and those sizes reach other code.

    These are DeepSeek-V3's on 16 GPUs, with its shared expert. On an H100, SGLang then swaps the operands of its GEMM.
    """
    moe_kernel.check()


@cases(model=Model(4, 2, 32, 32), format=FLOATS, tokens=65537)
@cases(model=Model(4, 2, 128, 128), format=QUANTIZED, tokens=65537)
@cases(sweep="full", model=Model(4, 2, 128, 128), format=FLOATS, tokens=65537)
@cases(sweep="full", model=Model(32, 32, 128, 1024), tokens=65537)  # Liger-Kernel issue 1296: slots * width > 2**31
def test_many_tokens(moe_kernel, moe_case, moe_batch):
    """SGLang issue 3679 had a short last chunk. A few tokens are judged, and then repeated to make up the count."""

    def select(rows):
        return replace(moe_batch, **{name: tensor[rows] for name, tensor in vars(moe_batch).items()})

    few, repeated = select(torch.arange(PERIOD)), torch.arange(moe_case.tokens) % PERIOD
    output = moe_kernel.run(select(repeated))
    moe_kernel.check(few)
    moe_kernel.check_agreement(output, moe_kernel.run(few)[repeated], few)


@cases(sweep="full", model=Model(130, 2, 4096, 2048), tokens=[1, 16])
@cases(sweep="full", model=Model(258, 2, 4096, 2048), format=["int4", "gptq", "mxfp4"], tokens=[1, 16])
def test_offsets_past_two_to_the_31(moe_kernel):
    """The last expert starts past element 2**31: of gate and up together with 130 experts, and of each with 258."""
    moe_kernel.check()
