"""Features together. Every two that a kernel takes meet in a case of their own, since a third can hide their fault."""

from dataclasses import replace
from itertools import combinations

import pytest

from pytest_moeperf import KernelFailure, Model

SMALL = Model(4, 2, 256, 128)
# These are fields of the case or of its model.
FOR_BOTH = [
    *({"group": group} for group in (32, 64, 128, -1)),
    *({"layout": layout} for layout in ("sliced", "transposed", "unaligned")),
    *({"routing": "skipped"}, {"activations": "nan"}, {"ep": 3}, {"threads": 3}),
]
FEATURES = {
    "routed_gemm": [*FOR_BOTH, {"multiply": True}],
    "layer": [
        *({name: True} for name in ("expert_map", "biases", "weights_on_input")),
        *({"activation": name} for name in ("gelu", "gelu_tanh", "relu2", "ungated_gelu")),
        *({"activation": name, "limit": 7} for name in ("clamped_silu", "silu_then_clamp", "swiglu_oai")),
        {"activation": "soft_caps", "limit": 4, "up_limit": 25},
        # Some libraries take these only together.
        {"activation": "swiglu_oai", "limit": 7, "biases": True},
        *FOR_BOTH,
    ],
}


@pytest.mark.moe_cases(sweep="standard", op=[*FEATURES], model=SMALL, tokens=[1, 21], fixed_size=True)
@pytest.mark.moe_cases(sweep="full", op=[*FEATURES], model=SMALL, tokens=[2, 65], fixed_size=True)
def test_features_together(moe_kernel, moe_case):
    def kernel_with(features):
        model = {name: value for name, value in features.items() if hasattr(SMALL, name)}
        fields = {name: value for name, value in features.items() if name not in model}
        draws = 4 if moe_case.tokens == 1 else 1
        return moe_kernel.on(replace(moe_case, model=replace(moe_case.model, **model), draws=draws, **fields))

    # The activations are many, so they are left out at one token.
    offered = [feature for feature in FEATURES[moe_case.op] if "activation" not in feature or moe_case.tokens > 1]
    taken = [*filter(kernel_with, offered)]
    pairs = (one | other for one, other in combinations(taken, 2) if one.keys().isdisjoint(other))
    kernels = [*filter(None, map(kernel_with, pairs))]
    if not kernels:
        pytest.skip("the kernel takes no two features together")

    # It goes on after a failure, so that an old fault cannot hide a new one when two builds are compared.
    last_failure = None
    for kernel in kernels:
        try:
            kernel.check()
        except KernelFailure as failure:
            last_failure = failure
            if failure.kind == "hang":
                break
    if last_failure:
        raise last_failure
