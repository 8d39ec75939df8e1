"""Every expert's weights, written to tensor-parallel buffers, bit for bit."""

import pytest

from pytest_moeperf import Model

cases = pytest.mark.moe_cases
SMALL = Model(3, 2, 384, 512)


@cases(op="export", model=SMALL, ranks=[1, 2, 4])
@cases(op="export", model=SMALL, ranks=2, expert_map=True)
@cases(op="export", model=SMALL, ranks=2, neighbour=True, sweep="standard")
@cases(op="export", model=SMALL, ranks=2, weights=["signed_scales", "wide_scales"], sweep="standard")
@cases(op="export", model=Model(18, 2, 128, 256), ranks=2, sweep="standard")
@cases(op="export", model=Model(3, 2, 256, 768), ranks=[3, 8], sweep="full")
@cases(op="export", model=Model(2, 2, 7168, 2048), ranks=[1, 2, 4, 8], sweep="full")
def test_buffers(moe_kernel):
    moe_kernel.check()
