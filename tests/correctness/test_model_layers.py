"""Layers other than gated SiLU. A kernel whose adapter does not declare one among its features skips it."""

from dataclasses import replace

import pytest

from pytest_moeperf import Model

SMALL = Model(5, 2, 256, 256)
CLAMPED = replace(SMALL, activation="clamped_silu", limit=10)
GPT_OSS = replace(SMALL, activation="swiglu_oai", limit=7, biases=True)
OTHERS = [
    *(replace(SMALL, activation=name) for name in ("gelu", "gelu_tanh", "relu2", "ungated_gelu")),
    replace(SMALL, activation="silu_then_clamp", limit=4),
    replace(SMALL, activation="swiglu_oai", limit=7),
    replace(SMALL, activation="soft_caps", limit=4, up_limit=25),
    replace(SMALL, biases=True),
    replace(SMALL, top_k=1, weights_on_input=True),
]
cases = pytest.mark.moe_cases


@cases(sweep="standard", model=[CLAMPED, GPT_OSS], tokens=[1, 24])
@cases(sweep="standard", model=OTHERS, tokens=24)
@cases(sweep="standard", model=OTHERS[-1], tokens=24, mixing="uneven")  # a lone softmax weight is always 1
@cases(sweep="standard", model=replace(SMALL, biases=True, weights_on_input=True), tokens=24)
@cases(sweep="full", model=[*OTHERS, replace(SMALL, weights_on_input=True)], tokens=[1, 65])
@cases(sweep="full", model=[CLAMPED, GPT_OSS], tokens=24, activations=["magnitudes", "large"])
def test_layers_of_real_models(moe_kernel):
    """The synthetic weights are so large that a fifth of the values pass a clamp."""
    moe_kernel.check()
