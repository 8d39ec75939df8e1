"""Sorting slots into blocks of one expert, as `moe_align_block_size` does. The check is exact."""

from functools import partial

import pytest

from pytest_moeperf import Model

cases = partial(pytest.mark.moe_cases, op="align")
fixed = partial(cases, fixed_size=True, sweep="standard")


def experts(*counts, top_k=2):
    return [Model(count, min(top_k, count), 128, 128) for count in counts]


@cases(model="qwen3-30b-a3b", tokens=[1, 8, 33, 129])
@cases(model=["qwen3-30b-a3b", "deepseek-v3"], tokens=[0, 2, 9, 513], sweep="standard")
@cases(tokens=[1, 33], block_size=[8, 64])
@cases(tokens=[1, 33, 700], block_size=[1, 48, 128], sweep="standard")
def test_tokens_and_blocks(moe_kernel):
    moe_kernel.check()


@cases(routing=["skipped", "same", "repeated"], tokens=[1, 48])
@cases(
    routing=["skipped", "skewed", "overloaded", "same"], model="qwen3-30b-a3b", tokens=[4, 32, 260], sweep="standard"
)
@cases(expert_map=True, routing=["uniform", "skipped"], tokens=[1, 48])
@cases(expert_map=True, model="deepseek-v3", tokens=[1, 48, 260], sweep="standard")
def test_routing(moe_kernel):
    """Ids to skip, experts of other ranks, idle experts, and those whose slots fill their blocks exactly."""
    moe_kernel.check()


@fixed(model=experts(8, 300, top_k=1), tokens=[16, 17, 18, 32, 33, 64, 65, 1023, 1024, 1025, 4097])
@fixed(model=experts(1, 31, 32, 33, 63, 64, 65, 255, 256, 257, 511, 512, 991, 1023, 1024), tokens=[3, 100, 600])
@fixed(model=experts(65, 1023, 1024), routing=["skipped", "overloaded"], tokens=[3, 100, 600])
@fixed(model=experts(32, top_k=8), tokens=8193)  # past 16 bits
@fixed(model=experts(4, 257, 2049), tokens=[8193, 32769], sweep="full")
def test_counts(moe_kernel):
    """vLLM and SGLang change their method at 16, 64 and 1,024 slots, and at 64 and 1,024 experts with one for -1."""
    moe_kernel.check()


@cases(dirty=True, tokens=[1, 21, 400], routing=["uniform", "skipped"], sweep="standard")
@cases(layout=["sliced", "transposed", "unaligned"], tokens=[21, 400], sweep="standard")
@cases(tokens=101, threads=[3, 31], sweep="standard")
@fixed(tokens=[1, 21], fence=["end", "start", "malloc"], routing=["uniform", "skipped"])
@fixed(tokens=[17, 400], soak=700, threads=3, draws=4)
def test_stress(moe_kernel):
    """The output starts full of garbage in every test. Here the kernel's own scratch does too."""
    moe_kernel.check()
