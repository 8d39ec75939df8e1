"""The division of work among threads. Checking needs no free cores, so every machine runs a server's count."""

from functools import partial

import pytest

from pytest_moeperf import Model

cases = partial(pytest.mark.moe_cases, sweep="standard", threads=[2, 3, 31], draws=1)


@cases(model=[Model(4, 2, 768, 256), Model(4, 2, 416, 352)], tokens=[1, 7, 101])
@cases(op=["layer", "routed_gemm"], model=Model(70, 5, 128, 128), tokens=[1, 45], threads=[3, 32])
@cases(op="routed_gemm", model=[Model(4, 2, 256, 1096), Model(4, 2, 256, 40)], tokens=[1, 7, 101], multiply=True)
@cases(op="grouped_gemm", model=Model(5, 1, 256, 416), tokens=[1, 45], capacity=64)
@cases(op="export", model=Model(3, 2, 384, 768), ranks=2)
@cases(sweep="full", model=Model(8, 2, 2048, 768), tokens=[1, 13, 200], threads=[4, 7, 26, 64])
def test_thread_counts(moe_kernel):
    """The counts divide neither the widths, the tokens nor the experts, and some threads get no work."""
    moe_kernel.check()
