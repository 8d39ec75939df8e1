"""The benchmarks. Each call is checked before it is timed, and is audited while it is."""

import pytest

from pytest_moeperf import Model

cases = pytest.mark.moe_cases
SMALL = Model(8, 2, 1024, 512)
MARLIN = {
    "op": "routed_gemm",
    "model": Model(8, 2, 4096, 4096),
    "format": ["int4_fp16", "bf16", "fp8_channel"],
    "block": [64, 0],
}

# FlashInfer's benchmark: groups and the rows expected in each, for both of DeepSeek-V3's GEMMs.
GROUPS_AND_ROWS = [(6, 1024), (6, 512), (1, 1024), (2, 512), (4, 256)] + [
    (288 // ranks, tokens * 8 // (288 // ranks))
    for ranks in (4, 8, 16, 32, 36, 48, 72)
    for tokens in (64, 128, 256, 384, 512, 768, 1024)
]


def grouped_cases(test):
    for groups, rows in reversed(GROUPS_AND_ROWS):
        models = [Model(groups, 1, 7168, 4096), Model(groups, 1, 2048, 7168)]
        sweep = "standard" if (groups, rows) == (4, 128) else "full"
        test = cases(op="grouped_gemm", sweep=sweep, model=models, tokens=rows)(test)
    return test


@cases(sweep=["quick"], model=SMALL, tokens=[1, 32])
# Decode, a small batch, and a prefill that is past 4 * experts / top_k, where kernels change their method.
@cases(sweep="standard", model="qwen3-30b-a3b", tokens=[1, 16, 128])
@cases(sweep="full", model=[SMALL, "deepseek-v3"], tokens=[1, 4, 16, 64, 256], routing=["uniform", "skewed"])
@cases(op="export", sweep=["quick"], model=SMALL, format="int4", ranks=4)
@cases(op="export", sweep="standard", model="kimi-k2", format="int4", ranks=4, layers=2)
@cases(op="export", sweep="full", model="kimi-k2", ranks=[1, 2, 4], layers=2)
@cases(op="routed_gemm", sweep=["quick"], model=SMALL, format=MARLIN["format"], tokens=16)
@cases(**MARLIN, sweep="standard", tokens=[1, 16, 128])
@cases(**MARLIN, sweep="full", tokens=[2**power for power in range(10)])
@cases(op="routed_gemm", sweep="standard", model="qwen3-30b-a3b", format="q4_k", tokens=[1, 32])
@cases(op="grouped_gemm", sweep=["quick"], model=Model(4, 1, 1024, 512), tokens=32, capacity=128)
@grouped_cases
@cases(op=["router", "align"], sweep=["quick"], model="deepseek-v3", format="fp32", tokens=32)
@cases(op=["router", "align"], sweep="standard", model="deepseek-v3", format="fp32", tokens=[1, 128])
@cases(op=["router", "align"], sweep="full", model=["qwen3-30b-a3b", "deepseek-v3"], tokens=[1, 16, 128, 4096])
def test_speed(moe_kernel, moe_benchmark):
    moe_benchmark(moe_kernel)
