"""Libraries choose a kernel by the model's shape and a bucket of tokens. These tests need a --moe-model."""

from dataclasses import replace

import pytest

from pytest_moeperf.measure.sweeps import BUCKETS

cases = pytest.mark.moe_cases


def next_bucket(tokens):
    return next((bucket for bucket in BUCKETS if bucket >= tokens), BUCKETS[-1])


@cases(sweep="standard", op=["layer", "routed_gemm", "router", "align"], tokens="buckets")
def test_buckets_of_tokens(moe_kernel, moe_case):
    """In aiter's reports 3933 and 4315, one entry of such a table was wrong."""
    moe_kernel.check()
    for tokens in moe_kernel.tuned_token_counts():
        # The configs that no bucket reaches are checked with the next larger one, or with the last.
        if next_bucket(tokens) == moe_case.tokens and (at_count := moe_kernel.on(replace(moe_case, tokens=tokens))):
            at_count.check()
