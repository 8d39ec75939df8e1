"""Shapes and routing that nobody thought of, chosen by Hypothesis."""

from dataclasses import replace

import pytest
from hypothesis import HealthCheck, Phase, given, seed, settings
from hypothesis import strategies as st

from pytest_moeperf import KernelFailure

EXAMPLES = {"quick": 3, "standard": 5, "full": 60}


@st.composite
def variations(draw):
    experts = draw(st.integers(1, 9))
    return {
        "shape": (experts, draw(st.integers(1, experts)), draw(st.integers(1, 12)), draw(st.integers(1, 8))),
        "tokens": draw(st.integers(1, 40)),
        "routing": draw(st.sampled_from(["uniform", "skewed", "same", "overloaded"])),
        "mixing": draw(st.sampled_from(["softmax", "signed", "uneven"])),
    }


def test_generated_cases(moe_kernel, moe_case, pytestconfig):
    sweep = pytestconfig.getoption("moe_sweep") or pytestconfig.getini("moe_sweep") or "standard"
    checked, failures = [], []

    @seed(moe_case.seed)
    @settings(
        max_examples=EXAMPLES[sweep],
        deadline=None,
        database=None,
        phases=[Phase.generate, Phase.shrink],
        report_multiple_bugs=False,
        suppress_health_check=list(HealthCheck),
    )
    @given(variations())
    def check(variation):
        (experts, top_k, *widths), fields = variation["shape"], {k: v for k, v in variation.items() if k != "shape"}
        # Each width is rounded up until the kernel takes it.
        for step in (32, 64, 128, 256):
            steps = (step, step * moe_case.plan.pools)
            hidden, intermediate = (-(-32 * w // s) * s for w, s in zip(widths, steps, strict=True))
            shape = {"experts": experts, "top_k": top_k, "hidden": hidden, "intermediate": intermediate, "ep": 1}
            model = replace(moe_case.model, name="", **shape)
            if kernel := moe_kernel.on(replace(moe_case.whole, model=model, draws=0, source=None, **fields)):
                try:
                    checked.append(kernel.check())
                except KernelFailure as failure:
                    failures.append(failure)
                    raise
                return

    try:
        check()
    except Exception:
        if not failures:
            raise
    if failures:
        # The last failure is that of the smallest case. Hypothesis would add the numbers that the case was made from.
        raise KernelFailure(str(failures[-1]), failures[-1].kind)
    if not checked:
        pytest.skip("the kernel takes none of the generated shapes")
