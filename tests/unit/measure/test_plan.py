"""The memory plan. None of this allocates."""

from dataclasses import replace

import pytest
from hypothesis import given
from hypothesis import strategies as st

from pytest_moeperf import Case, Model
from pytest_moeperf.core.machine import Machine, asks_for_whole_layers
from pytest_moeperf.core.units import GIB, MIB
from pytest_moeperf.kernels.registry import select
from pytest_moeperf.measure.admission import why_not_run
from pytest_moeperf.measure.job import NO_KERNEL, Job
from pytest_moeperf.measure.pick.cases import format_error
from pytest_moeperf.measure.plan import Planner, faithful_plans
from pytest_moeperf.models.presets import PRESETS
from pytest_moeperf.ops.inputs import draw_ids

KIMI = Case(model=PRESETS["kimi-k2"])


def plan(case, kernels, gibibytes, timed=True, formats=(), cache=32 * MIB):
    """As with --moe-memory."""
    budget, machine = gibibytes * GIB, Machine(1024 * GIB, cache, 1)
    planner = Planner(select(kernels), formats, budget, whole_layers=asks_for_whole_layers(budget), machine=machine)
    return planner, planner.jobs([case], with_kernel=True, timed=timed)


@pytest.mark.parametrize(
    ("preset", "tokens", "gibibytes", "experts", "top_k", "scale"),
    [
        ("kimi-k2", 1, 4, 8, 8, 1),
        ("kimi-k2", 3, 8, 24, 8, 1),
        ("kimi-k2", 16, 4, 16, 1, 8),
        ("kimi-k2", 256, 8, 48, 1, 8),
        ("qwen3-30b-a3b", 1, 1, 8, 8, 1),
    ],
)
def test_ranked_kernels_get_the_same_reduced_layer(preset, tokens, gibibytes, experts, top_k, scale):
    for kernels in (["kt.AMXInt4_KGroup"], ["torch.expert"], ["kt.AMXInt4_KGroup", "torch.expert", "torch.int4"]):
        _, jobs = plan(Case(model=PRESETS[preset], tokens=tokens), kernels, gibibytes, formats=("int4", "bf16"))
        assert {(job.case.experts, job.case.top_k, job.case.plan.scale) for job in jobs} == {(experts, top_k, scale)}


@pytest.mark.parametrize(
    ("kernels", "tokens", "gibibytes", "experts", "scale"),
    [
        (["torch.int4"], 1, 4, 8, 1),
        (["torch.int4"], 15, 4, 120, 1),
        (["torch.int4"], 16, 4, 128, 1),
        (["torch.int4", "torch.int8", "kt.AMXBF16"], 16, 4, 16, 8),
        (["torch.int4", "torch.int8", "kt.AMXBF16"], 1, 5, 128, 1),
    ],
)
def test_a_large_layer_is_projected_only_if_its_kernels_do_not_fit_together(kernels, tokens, gibibytes, experts, scale):
    _, jobs = plan(
        Case(model=PRESETS["qwen3-30b-a3b"], tokens=tokens), kernels, gibibytes, formats=("int4", "int8", "bf16")
    )
    assert {(job.case.experts, job.case.plan.scale) for job in jobs} == {(experts, scale)}


def test_a_layer_with_no_faithful_plan_in_the_budget_skips_with_its_need():
    planner, (job,) = plan(Case(model=KIMI.model, tokens=256, format="bf16"), ["torch.expert"], 4)
    assert "GiB with 48 experts, and the budget is 4.00 GiB" in why_not_run(job, planner.budget).reason


def test_many_threads_get_more_work_in_a_call():
    job = Job(Case(model=PRESETS["qwen3-30b-a3b"], format="int4", tokens=128), NO_KERNEL)
    assert [list(faithful_plans(job, threads))[-1].case.plan.scale for threads in (1, 64)] == [8, 4]


@given(
    preset=st.sampled_from(sorted(PRESETS)),
    tokens=st.integers(1, 300),
    routing=st.sampled_from(["uniform", "skewed", "same", "overloaded"]),
)
def test_a_stand_in_keeps_the_models_load(preset, tokens, routing):
    case = Case(model=PRESETS[preset], format="int4", tokens=tokens, routing=routing)
    model_loads = draw_ids(case, 0).unique(return_counts=True)[1]
    for job in faithful_plans(Job(case, NO_KERNEL), threads=1):
        small, ids = job.case, draw_ids(job.case, 0)
        loads = ids.unique(return_counts=True)[1]
        assert ids.shape == (tokens, case.top_k // small.plan.scale)
        assert 0 <= ids.min() <= ids.max() < small.experts
        assert (ids.sort(1).values.diff(dim=1) > 0).all()
        assert abs(len(loads) - len(model_loads) / small.plan.scale) <= 0.5
        assert loads.max() <= model_loads.max() + 1
        assert (tokens > 4 * small.experts // small.top_k) == (tokens > 4 * case.experts // case.top_k)


def test_the_standard_sweep_has_decode_a_small_batch_and_prefill(pytester, perf):
    items, _ = pytester.inline_genitems(perf, "--import-mode=importlib", "--moe-kernel=kt.AMXInt8")
    cases = [item.callspec.params["moe_case"].case for item in items]
    assert [(case.tokens, case.tokens > 4 * case.experts // case.top_k) for case in cases] == [
        (1, False),
        (16, False),
        (128, True),
    ]


def test_a_layer_that_fits_is_held_whole():
    assert {job.case.experts for job in plan(KIMI, ["kt.AMXInt4_KGroup"], 40)[1]} == {384}
    sixteen = Case(model=Model(16, 8, 7168, 2048))
    assert [job.case.experts for job in plan(sixteen, ["kt.AMXInt4_KGroup"], 4, timed=False)[1]] == [16]


def test_gathered_weights_count():
    planner, jobs = plan(
        Case(model=KIMI.model, tokens=64, format="bf16"), ["torch.bmm", "torch.expert"], 4, timed=False
    )
    bmm, loop = jobs
    assert bmm.memory > 64 * 8 * 7168 * 2048 * 2
    assert "raise --moe-memory" in why_not_run(bmm, planner.budget).reason
    assert why_not_run(loop, planner.budget) is None


@pytest.mark.parametrize("kernel", ["torch.int4", "torch.copy"])
@pytest.mark.parametrize(("cache_mib", "layers"), [(32, 15), (300, 134), (1000, 256)])
def test_layers_rotate_until_they_fill_the_cache_three_times(kernel, cache_mib, layers):
    op = "export" if kernel == "torch.copy" else "layer"
    (job,) = plan(Case(op=op, model=Model(8, 2, 1024, 512), format="int4"), [kernel], 16, cache=cache_mib * MIB)[1]
    assert (job.weight_bytes, job.case.plan.layers) == (8 * 3 * 1024 * 512 * 9 // 16, layers)


@pytest.mark.parametrize("name", PRESETS)
@pytest.mark.parametrize("threads", [1, 31, 191])
def test_a_share_of_a_prompt_has_the_models_widths_and_load_and_fits(name, threads):
    model, planner, (spec,) = PRESETS[name], Planner([], (), 4 * GIB, threads), select(["kt.AMXInt4"])
    for tokens in (32, 100, 512, 2048):
        job = planner.smallest_reduced_layer(Job(Case(model=model, format="int4_absmax", tokens=tokens, draws=1), spec))
        share = job.case
        assert replace(share.model, experts=model.experts, name=name) == model
        load = max(tokens * model.top_k / model.experts, 1)
        assert share.tokens * share.top_k / share.experts == pytest.approx(load, rel=0.05)
        assert job.memory <= 8 * GIB


@pytest.mark.parametrize("name", PRESETS)
@pytest.mark.parametrize("threads", [1, 3, 31])
def test_the_smallest_stand_in_for_decode_has_the_models_top_k(name, threads):
    job = Job(Case(model=PRESETS[name], format="int4"), NO_KERNEL)
    case = Planner([], (), 4 * GIB, threads).smallest_reduced_layer(job).case
    assert (case.experts, case.top_k, case.plan.scale) == (PRESETS[name].top_k, PRESETS[name].top_k, 1)


def test_each_bit_more_halves_a_formats_error():
    q4, q5, q6, fp32 = (format_error(Model(8, 2, 256, 256), name) for name in ("q4_k", "q5_k", "q6_k", "fp32"))
    assert (q4 / q5, q5 / q6) == pytest.approx((2, 2), rel=0.1)
    assert fp32 < 1e-6
