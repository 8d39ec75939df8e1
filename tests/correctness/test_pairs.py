"""Features together. Every two that a kernel takes meet in some case, since each may have a path of its own."""

from dataclasses import replace
from itertools import combinations

import pytest

from pytest_moeperf import LAYER_FEATURES, KernelFailure, Model

SMALL = Model(4, 2, 256, 128)
LIMITS = {"clamped_silu": 10, "silu_then_clamp": 4, "swiglu_oai": 7, "soft_caps": 4}
ACTIVATIONS = [name for name in LAYER_FEATURES if name not in ("biases", "weights_on_input")]
# Each choice is a field of the case or of its model, with a value.
CHOICES = [
    *(("activation", name) for name in ACTIVATIONS),
    *(("group", group) for group in (32, 64, 128, -1)),
    *(("layout", layout) for layout in ("sliced", "transposed", "unaligned")),
    *((name, True) for name in ("biases", "weights_on_input", "expert_map", "dirty", "multiply")),
    *(("routing", "skipped"), ("activations", "nan"), ("ep", 3), ("fence", "end"), ("threads", 3)),
]
OF_THE_MODEL = ("activation", "biases", "weights_on_input", "ep")
ONLY_FOR = {"activation": "layer", "biases": "layer", "weights_on_input": "layer", "multiply": "routed_gemm"}
# Some libraries take biases and gpt-oss's activation only together.
PARTNERS = [[], [("biases", True), ("activation", "swiglu_oai")]]


def case_with(case, choices):
    model = {name: value for name, value in choices.items() if name in OF_THE_MODEL}
    if model.get("activation") in LIMITS:
        model["limit"] = LIMITS[model["activation"]]
    fields = {name: value for name, value in choices.items() if name not in OF_THE_MODEL}
    return replace(case.whole, model=replace(case.model, **model), draws=0, **fields)


def covering(choices, is_taken):
    """A few sets of choices, in which each pair that the kernel takes is met."""
    unmet = [(one, other) for one, other in combinations(choices, 2) if one[0] != other[0]]
    while unmet:
        if is_taken(chosen := dict(unmet.pop(0))):
            for name, value in sorted(choices, key=lambda choice: -sum(choice in pair for pair in unmet)):
                if name not in chosen and is_taken(chosen | {name: value}):
                    chosen[name] = value
            unmet = [pair for pair in unmet if not set(pair) <= chosen.items()]
            yield chosen


@pytest.mark.moe_cases(sweep="standard", op=["layer", "routed_gemm"], model=SMALL, tokens=[1, 21], fixed_size=True)
def test_features_together(moe_kernel, moe_case):
    def kernel_with(choices):
        return moe_kernel.on(case_with(moe_case, choices))

    def failure_with(choices):
        try:
            if kernel := kernel_with(choices):
                kernel.check()
        except KernelFailure as failure:
            return failure
        return None

    offered = [choice for choice in CHOICES if ONLY_FOR.get(choice[0], moe_case.op) == moe_case.op]
    taken = [choice for choice in offered if any(kernel_with(dict([*partners, choice])) for partners in PARTNERS)]
    sets = list(covering(taken, kernel_with))
    if not sets:
        pytest.skip("the kernel takes no two features together")
    for choices in sets:
        if failure := failure_with(choices):
            # The report names only the features that the fault needs.
            for name in list(choices):
                if smaller := failure_with(fewer := {key: choices[key] for key in choices if key != name}):
                    choices, failure = fewer, smaller
            raise failure_with(choices) or failure
