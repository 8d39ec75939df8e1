"""A test for a GPU. Without one it skips, and with --moe-emulate it runs."""

import pytest
import torch
from cuda_moe import fused_moe

from pytest_moeperf import assert_moe_close


@pytest.mark.cuda
@pytest.mark.parametrize("tokens", [1, 9])
def test_fused_moe(tokens):
    torch.manual_seed(0)
    x = torch.randn(tokens, 256, dtype=torch.bfloat16, device="cuda")
    w13 = torch.randn(8, 2 * 128, 256, dtype=torch.bfloat16, device="cuda") / 16
    w2 = torch.randn(8, 256, 128, dtype=torch.bfloat16, device="cuda") / 16
    topk_weights, topk_ids = torch.randn(tokens, 8, device="cuda").softmax(1).topk(2)

    output = fused_moe(x, w13, w2, topk_weights, topk_ids)

    assert_moe_close(output, x, w13, w2, topk_weights, topk_ids)
