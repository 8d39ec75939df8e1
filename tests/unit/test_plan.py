"""The memory plan. None of this allocates."""

import pytest

from pytest_moeperf import Case, Model
from pytest_moeperf.kernels.registry import select
from pytest_moeperf.models.presets import PRESETS
from pytest_moeperf.runner.admission import why_not_run
from pytest_moeperf.runner.plan import Planner
from pytest_moeperf.units import GIB

KIMI = Case(model=PRESETS["kimi-k2"])


def plan(case, kernels, gibibytes, timed=True):
    planner = Planner(select(kernels), (), gibibytes * GIB)
    return planner, planner.jobs([case], with_kernel=True, timed=timed)


@pytest.mark.parametrize(("gibibytes", "held"), [(4, 8), (8, 24)])
def test_ranked_kernels_hold_the_same_experts_whichever_are_chosen(gibibytes, held):
    for kernels in ([], ["kt.AMXInt4_KGroup"], ["torch.expert"]):
        planner, jobs = plan(KIMI, kernels, gibibytes)
        assert {(job.case.experts, job.case.top_k, job.case.hidden) for job in jobs} == {(held, 8, 7168)}
        assert max(job.memory for job in jobs) <= planner.budget


def test_a_layer_that_fits_is_held_whole():
    assert {job.case.experts for job in plan(KIMI, ["kt.AMXInt4_KGroup"], 40)[1]} == {384}
    sixteen = Case(model=Model(16, 8, 7168, 2048))
    assert [job.case.experts for job in plan(sixteen, ["kt.AMXInt4_KGroup"], 4, timed=False)[1]] == [16]


def test_gathered_weights_count():
    planner, jobs = plan(Case(model=KIMI.model, tokens=64, format="bf16"), ["torch.bmm", "torch.expert"], 4)
    bmm, loop = jobs
    assert bmm.memory > 64 * 8 * 7168 * 2048 * 2
    assert "raise --moe-memory" in why_not_run(bmm, planner.budget).reason
    assert why_not_run(loop, planner.budget) is None
