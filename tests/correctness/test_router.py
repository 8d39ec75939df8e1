"""From logits to ids and routing weights. A kernel skips a router whose features it does not declare."""

from functools import partial

import pytest

from pytest_moeperf import Model, Router

cases = partial(pytest.mark.moe_cases, op="router")
# These keep their own shape and router, so they are left out once a model is named.
fixed = partial(cases, fixed_size=True)
SIGMOID = Router(scoring="sigmoid", bias=True)
SQRTSOFTPLUS = Router(scoring="sqrtsoftplus", bias=True, scale=1.5)
# Kernels are compiled for each shape and router, so the tests share a few.
SHAPE, RAGGED = Model(128, 8, 128, 128), Model(60, 5, 128, 128)
MODELS = ["qwen3-30b-a3b", "deepseek-v3"]
KINDS = ["ties", "negative", "underflow", "large", "nonfinite"]


@cases(model=MODELS, tokens=[1, 33])
@cases(model=["kimi-k2", "gpt-oss-20b", "deepseek-v2-lite", "llama-4-scout"], tokens=33, sweep="standard")
@cases(model=MODELS, tokens=[0, 2, 1025], sweep="standard")
@cases(model=["glm-4.5-air", "mixtral-8x7b", "qwen3-next-80b-a3b"], tokens=[1, 33, 4097], sweep="full")
def test_routers_of_real_models(moe_kernel):
    moe_kernel.check()


@cases(model=MODELS, logits=KINDS, tokens=33)
@cases(model=MODELS, logits=KINDS, tokens=1, sweep="standard")
@cases(model="deepseek-v3", logits="large_bias", tokens=33)
@fixed(model=RAGGED, router=[Router(), SIGMOID], logits=KINDS, tokens=33, sweep="standard")
@fixed(model=[SHAPE, RAGGED], router=SQRTSOFTPLUS, logits=["normal", "large_bias", *KINDS], tokens=33, sweep="standard")
def test_logits(moe_kernel):
    """Ties, scores that are all negative, underflow, overflow, a bias that dwarfs the scores, and NaN and infinity."""
    moe_kernel.check()


@fixed(model=RAGGED, router=[Router(renormalize=False), Router(scoring="sigmoid", scale=2.5)], tokens=33)
@fixed(
    model=RAGGED,
    router=[
        Router(bias=True, renormalize=False, scale=6),
        Router(scoring="sigmoid", bias=True, renormalize=False, scale=2.5),
        Router(scoring="softmax_of_chosen", bias=True),
        Router(renormalize=False, num_expert_group=6, topk_group=3, scale=16),  # as in DeepSeek-V2
        Router(scoring="sigmoid", bias=True, num_expert_group=5, topk_group=2),
    ],
    logits=["normal", "ties", "negative"],
    tokens=33,
    sweep="standard",
)
def test_settings(moe_kernel):
    """The scale must not depend on renormalizing, nor the weights on the bias."""
    moe_kernel.check()


@fixed(
    model=[Model(experts, top_k, 128, 128) for experts, top_k in [(3, 3), (9, 1), (160, 7), (896, 16), (1024, 11)]],
    router=[Router(), SIGMOID],
    logits=["normal", "negative", "nonfinite"],
    tokens=17,
    sweep="standard",
)
@fixed(
    model=[Model(experts, top_k, 128, 128) for experts, top_k in [(1, 1), (33, 32), (257, 9), (513, 22), (1000, 3)]],
    router=[Router(), SIGMOID],
    logits=["normal", *KINDS],
    tokens=17,
    sweep="full",
)
def test_counts_of_experts(moe_kernel):
    """A vector's or a warp's last lanes must never be chosen. 896 at top-16 is Kimi K3's, which has its own kernels."""
    moe_kernel.check()


@cases(model=MODELS, tokens=[1, 33], dirty=True, sweep="standard")
@cases(model=MODELS, tokens=101, threads=[3, 31], sweep="standard")
@fixed(model=RAGGED, router=[Router(), SIGMOID], tokens=[1, 33], fence=["end", "start", "malloc"], sweep="standard")
@fixed(model=SHAPE, tokens=17, soak=700, threads=3, draws=4, sweep="standard")
def test_stress(moe_kernel):
    moe_kernel.check()
