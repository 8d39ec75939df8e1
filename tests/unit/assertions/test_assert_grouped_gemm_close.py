import pytest
import torch
from user_layers import fp4, fp8, random_layer, swizzle

from pytest_moeperf import assert_grouped_gemm_close

COUNTS = torch.tensor([5, 0, 17, 2, 8])
OWNERS = torch.repeat_interleave(COUNTS)


def rows_times(x, w, ids):
    return torch.einsum("mk,mjnk->mjn", x.float(), w.float()[ids.view(len(x), -1)])


@pytest.mark.parametrize(
    "grouping",
    [{"offsets": COUNTS.cumsum(0)}, {"offsets": torch.tensor([0, 5, 5, 22, 24, 32])}, {"topk_ids": OWNERS}],
)
def test_rows_one_expert_after_another(grouping):
    x, w, *_ = random_layer(tokens=32)
    output = rows_times(x, w, OWNERS)[:, 0].bfloat16()
    assert 0 < assert_grouped_gemm_close(output, x, w, **grouping) < 0.002
    output[21] = rows_times(x, w, OWNERS + 1 - (OWNERS == 4).long())[21, 0]
    with pytest.raises(AssertionError, match=r"worst row, row 21 \(experts 2\)"):
        assert_grouped_gemm_close(output, x, w, **grouping)


def test_rows_past_the_last_offset_are_not_checked():
    x, w, *_ = random_layer(tokens=40)
    output = torch.full((40, 256), torch.nan, dtype=torch.bfloat16)
    output[:32] = rows_times(x[:32], w, OWNERS)[:, 0]
    assert assert_grouped_gemm_close(output, x, w, offsets=COUNTS.cumsum(0)) < 0.002


def test_routed_rows_with_their_weights():
    x, w, _, mix, ids = random_layer()
    output = (rows_times(x, w, ids) * mix[..., None]).bfloat16()
    assert assert_grouped_gemm_close(output, x, w, topk_ids=ids, topk_weights=mix) < 0.002
    with pytest.raises(AssertionError, match="Cause: routing weights are ignored"):
        assert_grouped_gemm_close(rows_times(x, w, ids).bfloat16(), x, w, topk_ids=ids, topk_weights=mix)


def test_masked_nvfp4_is_judged_from_the_quantized_input():
    x, w, *_ = random_layer(tokens=5 * 20)
    (x, x_scale, inputs), (w, w_scale, weights) = fp4(x.view(5, 20, -1), 16, 1.0), fp4(w * 64, 16, 1.0)
    alpha = torch.linspace(0.01, 0.02, 5)
    output = (inputs @ weights.mT * alpha[:, None, None]).bfloat16()
    output[torch.arange(20) >= COUNTS[:, None]] = torch.nan
    keywords = {"masked_m": COUNTS, "x_scale": swizzle(x_scale), "w_scale": swizzle(w_scale), "alpha": alpha}
    keywords |= {"swizzled": True, "x_swizzled": True}
    assert assert_grouped_gemm_close(output, x, w, **keywords) < 0.002
    assert assert_grouped_gemm_close(output, x, w, **keywords | {"alpha": 0.5, "a_scale": 2 * alpha}) < 0.002
    with pytest.raises(AssertionError, match=r"Cause: the output is 1\.02 times"):
        assert_grouped_gemm_close(output * 1.02, x, w, **keywords)


def test_block_fp8_with_either_input():
    x, w, *_ = random_layer(tokens=32)
    (codes, x_scale, inputs), (w, w_scale, weights) = fp8(x, (1, 128)), fp8(w, (128, 128))
    output, keywords = rows_times(inputs, weights, OWNERS)[:, 0].bfloat16(), {"topk_ids": OWNERS, "w_scale": w_scale}
    assert assert_grouped_gemm_close(output, x, w, **keywords) > 0.02
    assert assert_grouped_gemm_close(output, codes, w, x_scale=x_scale, **keywords) < 0.002
    with pytest.raises(AssertionError, match="gain"):
        assert_grouped_gemm_close(output * 1.01, codes, w, x_scale=x_scale, **keywords)


@pytest.mark.parametrize(
    ("keywords", "message"),
    [
        ({}, "give one of offsets, masked_m and topk_ids"),
        ({"offsets": COUNTS}, "for counts, give their cumsum"),
        ({"offsets": torch.tensor([6, 6, 6, 7, 7])}, "for counts, give their cumsum"),
        ({"offsets": torch.full((5,), 6)}, "for counts, give their cumsum"),
        ({"offsets": COUNTS * 0}, "no row of x belongs to an expert"),
        ({"offsets": COUNTS[1:]}, r"must be \[5\]"),
        ({"masked_m": COUNTS}, r"must be \[E, M, K\]"),
        ({"topk_ids": OWNERS + 2}, "has the id 6, and there are 5 experts"),
        ({"topk_ids": OWNERS, "w": torch.ones(5, 256, 64)}, r"must be \[5, N, 256\]; give w.mT"),
    ],
)
def test_bad_arguments_are_no_verdict(keywords, message):
    x, w, *_ = random_layer(tokens=32)
    with pytest.raises(ValueError, match=message):
        assert_grouped_gemm_close(x + 1, x, **{"w": w, **keywords})
