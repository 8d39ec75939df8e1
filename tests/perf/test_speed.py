"""The benchmarks. Each call is checked before it is timed, and once more after."""

import pytest

from pytest_moeperf import Model

cases = pytest.mark.moe_cases
SMALL = Model(8, 2, 1024, 512)


@cases(sweep=["quick"], model=SMALL, tokens=[1, 32])
@cases(sweep="standard", model="deepseek-v3", tokens=[1, 16])
@cases(sweep="full", model=[SMALL, "deepseek-v3"], tokens=[1, 4, 16, 64, 256], routing=["uniform", "skewed"])
@cases(op="export", sweep=["quick"], model=SMALL, format="int4", ranks=4)
@cases(op="export", sweep="standard", model="kimi-k2", format="int4", ranks=4, layers=2)
@cases(op="export", sweep="full", model="kimi-k2", ranks=[1, 2, 4], layers=2)
def test_speed(moe_kernel, moe_benchmark):
    moe_benchmark(moe_kernel)
