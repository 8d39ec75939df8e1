"""Two builds of one kernel, on the same inputs. Each may have an interpreter of its own."""

import pytest


@pytest.mark.moe_cases(op=["layer", "routed_gemm"], tokens=[1, 48])
def test_builds_agree(moe_kernel, moe_twin, moe_batch):
    moe_kernel.check_agreement(moe_kernel.run(moe_batch), moe_twin.run(moe_batch), moe_batch)
