"""Marlin's operation against the reference."""

from functools import partial

import pytest

from pytest_moeperf import Model

# K and N differ, so that passing one for the other cannot go unnoticed.
cases = partial(pytest.mark.moe_cases, op="routed_gemm", model=Model(5, 2, 384, 256))
ONE_OF_EACH_KIND = ["int4", "int8_k_fp16", "bf16", "fp8_channel"]


@cases(tokens=[1, 21], multiply=[False, True])
@cases(sweep="standard", format=ONE_OF_EACH_KIND, tokens=0)
@cases(sweep="standard", format="int4_fp16", tokens=170, block=[8, 16, 32, 48, 64])
@cases(sweep="standard", format="int4", tokens=[1, 21], reduce=["fp32", "plain"], multiply=True)
@cases(sweep="full", tokens=[1, 33, 170], block=[8, 16, 32, 48, 64], multiply=[False, True], reduce=["atomic", "fp32"])
def test_blocks_and_options(moe_kernel):
    moe_kernel.check()


@cases(sweep="standard", tokens=[2, 3, 9, 10, 33, 65])
@cases(sweep="standard", routing="same", tokens=[4, 16, 17, 31, 33, 65, 129])
@cases(sweep="standard", routing="overloaded", tokens=260)
@cases(sweep="standard", routing=["skewed", "skipped", "repeated"], tokens=[1, 48], multiply=True)
@cases(sweep="full", routing=["uniform", "same"], tokens=[*range(3, 35), 63, 64, 127, 128, 255, 256, 257, 1025])
def test_token_counts_and_loads(moe_kernel):
    """As for a layer. With `same`, two experts get every token."""
    moe_kernel.check()


@cases(sweep="standard", model=[Model(4, 2, 256, 352), Model(4, 2, 416, 40), Model(3, 2, 264, 145)], tokens=[1, 40])
@cases(sweep="standard", format="fp8_block", model=[Model(4, 2, 256, 192), Model(4, 2, 320, 128)], tokens=[1, 24])
def test_ragged_widths(moe_kernel):
    moe_kernel.check()


@cases(sweep="standard", model=Model(4, 3, 128, 128, ep=3), tokens=[1, 24], multiply=True)
@cases(sweep="standard", model=Model(8, 4, 128, 128, ep=64), tokens=160)
def test_expert_parallelism(moe_kernel):
    moe_kernel.check()


@cases(tokens=21, group=[32, 64, 128, -1], format=["int4", "int4_fp16", "int8_k", "int8_k_fp16"])
@cases(sweep="standard", tokens=21, format=["int4", "int8_k_fp16", "fp8_channel"], weights="signed_scales")
@cases(sweep="standard", tokens=21, format=ONE_OF_EACH_KIND, weights="zero_scales")
@cases(sweep="standard", tokens=21, format=["int4", "bf16", "fp8_channel"], weights="wide_scales")
def test_groups_and_scales(moe_kernel):
    moe_kernel.check()


@cases(tokens=32, format=ONE_OF_EACH_KIND, routing=["same", "skewed"], block=16, multiply=True, mixing="signed")
@cases(sweep="standard", tokens=21, format=ONE_OF_EACH_KIND, activations=["magnitudes", "outliers"])
@cases(sweep="standard", tokens=21, format=ONE_OF_EACH_KIND, neighbour=True)
def test_inputs(moe_kernel):
    """With `same`, three experts have no tokens (GPTQModel issue 1361) and two have only full blocks."""
    moe_kernel.check()


# vLLM issue 48895 saw wrong rows here, and pull 28619 routing weights read for padding slots.
@cases(sweep="standard", model=Model(32, 4, 2944, 128), format="int4", tokens=32, block=16, multiply=True)
@cases(sweep="standard", model=Model(144, 2, 128, 128), format="int4", tokens=256)  # vLLM issue 56064
@cases(sweep="standard", model=Model(2, 2, 256, 672), format=["int4", "bf16"], tokens=9)  # vLLM pull 36807
@cases(sweep="standard", model=Model(2, 2, 192, 640), format="int4", tokens=9)
@cases(sweep="full", model=Model(8, 8, 256, 7168), format="int4_fp16", tokens=16384)  # SGLang issue 13234
@cases(sweep="full", model=[Model(8, 2, 4096, 4096), Model(8, 8, 7168, 2048)], tokens=[1, 128])
def test_shapes_and_public_reports(moe_kernel):
    moe_kernel.check()
