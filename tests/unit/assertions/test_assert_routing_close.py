"""`assert_routing_close` on tensors as users' tests have them."""

import pytest
import torch

from pytest_moeperf import Arithmetic, assert_routing_close
from pytest_moeperf.core.errors import BadInput


@pytest.fixture
def logits():
    return torch.randn(64, 32, generator=torch.Generator().manual_seed(0)) * 2


def softmax_topk(logits, top_k=4):
    weights, ids = logits.softmax(-1).topk(top_k)
    return weights / weights.sum(-1, keepdim=True), ids


@pytest.mark.parametrize("dtype", [torch.float64, torch.float32, torch.bfloat16, torch.float16])
@pytest.mark.parametrize("shape", [(64, 32), (4, 16, 32), (32,), (0, 32)])
def test_plain_torch_passes_in_any_dtype_and_shape(logits, dtype, shape):
    logits = logits.flatten()[: torch.Size(shape).numel()].view(shape).to(dtype).requires_grad_()
    weights, ids = softmax_topk(logits)
    assert assert_routing_close(weights.float(), ids.int(), logits) < 4 * torch.finfo(dtype).eps + 1e-7


def test_deepseeks_router_passes_only_with_its_own_settings(logits):
    bias = torch.linspace(-0.3, 0.3, 32)
    groups = (logits.sigmoid() + bias).view(64, 4, 8)
    ranks = groups.topk(2).values.sum(2)
    ids = groups.masked_fill((ranks < ranks.topk(2).values[:, 1:])[..., None], -9).flatten(1).topk(4).indices
    weights = torch.nn.functional.normalize(logits.sigmoid().gather(1, ids), p=1) * 2.5
    settings = {"scoring": "sigmoid", "bias": bias, "scale": 2.5, "num_expert_group": 4, "topk_group": 2}
    assert_routing_close(weights, ids, logits, **settings)
    for other in ({"scoring": "softmax"}, {"bias": None}, {"scale": 1}, {"topk_group": 3}, {"renormalize": False}):
        with pytest.raises(AssertionError, match="wrong result"):
            assert_routing_close(weights, ids, logits, **settings | other)


def test_a_kernel_that_declares_fp32_may_not_round_to_its_logits_dtype(logits):
    weights, ids = softmax_topk(logits.bfloat16())
    assert_routing_close(weights.float(), ids, logits.bfloat16())
    with pytest.raises(AssertionError):
        assert_routing_close(weights.float(), ids, logits.bfloat16(), arithmetic=Arithmetic(intermediates="fp32"))


@pytest.mark.parametrize("value", [torch.nan, torch.inf, -torch.inf])
def test_a_row_without_a_softmax_may_have_any_weights_but_needs_distinct_experts(logits, value):
    logits[5] = value
    weights, ids = softmax_topk(logits)
    assert_routing_close(weights, ids, logits)
    for wrong, words in ((ids[5, 0], "an expert twice"), (32, "none of the 32"), (-1, "none of the 32")):
        with pytest.raises(AssertionError, match=f"token 5, whose logits are not all finite, has .*{words}"):
            assert_routing_close(
                weights, ids.index_put((torch.tensor(5), torch.tensor(1)), torch.as_tensor(wrong)), logits
            )


@pytest.mark.parametrize("wrong", [torch.nan, torch.inf, 0.0, 1.0001])
def test_one_wrong_weight_fails(logits, wrong):
    weights, ids = softmax_topk(logits)
    weights[9, 2] *= wrong
    with pytest.raises(AssertionError, match=f"token 9 gives expert {ids[9, 2]} the weight"):
        assert_routing_close(weights, ids, logits)


def test_too_few_tokens_are_the_kernels_failure(logits):
    with pytest.raises(AssertionError, match=r"topk_weights is \[63, 4\], and should be \[64, 4\]"):
        assert_routing_close(*softmax_topk(logits[1:]), logits)


@pytest.mark.parametrize(
    ("keywords", "words"),
    [
        ({"scoring": "relu"}, "softmax, sigmoid"),
        ({"bias": torch.zeros(31)}, r"bias is \[31\], and must be \[32\]"),
        ({"bias": torch.full((32,), torch.nan)}, "bias holds NaN"),
        ({"num_expert_group": 4}, "together"),
        ({"num_expert_group": 5, "topk_group": 2}, "do not divide"),
        ({"num_expert_group": 16, "topk_group": 1}, "fewer than 4"),
        ({"scale": 0}, "above 0"),
        ({"arithmetic": "fp32"}, "must be an Arithmetic"),
    ],
)
def test_a_mistake_in_the_arguments_is_no_failure_of_the_kernel(logits, keywords, words):
    with pytest.raises(BadInput, match=words):
        assert_routing_close(*softmax_topk(logits), logits, **keywords)


def test_swapped_arguments_are_named(logits):
    with pytest.raises(BadInput, match="the arguments are topk_weights, topk_ids and logits"):
        assert_routing_close(*softmax_topk(logits)[::-1], logits)


def test_transposed_logits_are_named(logits):
    with pytest.raises(BadInput, match="transpose it"):
        assert_routing_close(*softmax_topk(logits), logits.T)


@pytest.mark.parametrize("offset", [0, 20, 100])
def test_large_logits_buy_no_tolerance_in_bf16(logits, offset):
    logits = (logits + offset).bfloat16()
    weights, ids = logits.softmax(1).topk(4)
    assert_routing_close(weights, ids, logits, renormalize=False)
    with pytest.raises(AssertionError, match="which should be"):
        assert_routing_close(weights * 1.1, ids, logits, renormalize=False)


def test_a_softmax_may_be_rounded_as_a_logarithm():
    logits = (torch.randn(64, 256, generator=torch.Generator().manual_seed(0)) / 4).bfloat16()
    assert_routing_close(*logits.log_softmax(1).exp().topk(8), logits, renormalize=False)


def test_a_bias_may_be_added_in_bf16_only_where_that_is_declared(logits):
    logits, bias = logits.bfloat16(), torch.linspace(8, 8.2, 32)
    ids = (logits.sigmoid() + bias.bfloat16()).topk(4).indices
    arguments = (logits.sigmoid().gather(1, ids), ids, logits)
    settings = {"scoring": "sigmoid", "renormalize": False}
    assert_routing_close(*arguments, **settings, bias=bias.bfloat16())
    assert_routing_close(*arguments, **settings, bias=bias, arithmetic=Arithmetic(weights="bf16"))
    with pytest.raises(AssertionError, match="score with the bias"):
        assert_routing_close(*arguments, **settings, bias=bias)
