"""Weights quantized from known values. The summary shows the kernel's error beside the format's."""

import pytest

PATTERNS = ["random", "uniform_scale", "alternating_scale", "ramp_scale"]
ONE_TOKEN = {"tokens": 1, "draws": 10, "activations": "small", "mixing": "signed"}


@pytest.mark.moe_cases(weights=PATTERNS, format="int4", **ONE_TOKEN)
@pytest.mark.moe_cases(sweep="standard", weights="random", **ONE_TOKEN)
@pytest.mark.moe_cases(sweep="full", weights=PATTERNS, **ONE_TOKEN)
def test_patterns(moe_kernel):
    moe_kernel.check()
