"""Each condition of serving shows its kind of fault, and raises no false alarm."""

from contextlib import closing
from dataclasses import replace

import pytest
import serving_kernels as kernels
import torch
from checking import checked, job_for, refusal_of, run_inline

from pytest_moeperf import Case, KernelFailure, Model
from pytest_moeperf.core.errors import CouldNotRun
from pytest_moeperf.formats import get_format
from pytest_moeperf.measure.admission import why_not_timed
from pytest_moeperf.measure.pool import WorkerPool
from pytest_moeperf.ops.base import among
from pytest_moeperf.ops.inputs import draw_ids
from pytest_moeperf.ops.verdict import Expected, judge

TINY, SHARED, CUT = Model(2, 2, 64, 32), Model(4, 2, 64, 32, ep=3), Model(2, 2, 128, 192)


@pytest.fixture(scope="module")
def pool():
    with closing(WorkerPool()) as pool:
        yield pool


def job(kernel, **fields):
    return job_for(kernel, Case(**{"model": TINY, "format": "bf16", **fields}))


@pytest.mark.parametrize(
    ("kernel", "fields", "said"),
    [
        (kernels.KeepsItsSlots, {"dirty": True, "routing": "skipped"}, "are NaN"),
        (kernels.TrustsNewMemory, {"dirty": True}, "are NaN"),
        (kernels.ReadsPastDown, {"fence": "end"}, r"read or wrote past the end of weights\.down\.data$"),
        (kernels.ReadsBeforeIds, {"fence": "start"}, r"read or wrote before batch\.ids$"),
        (kernels.ReadsPastItsScratch, {"fence": "malloc"}, "past the end of a block of 192 bytes from malloc"),
        (kernels.ReadsPastAlignedScratch, {"fence": "malloc"}, "a block of 192 bytes"),
        (kernels.ReadsPastGrownScratch, {"fence": "malloc"}, "a block of 192 bytes"),
        (kernels.ReadsPastATensorFromItsLoad, {"fence": "malloc", "threads": 3}, "a block of 192 bytes"),
        (kernels.KeepsManyBlocksAtFirst, {"fence": "malloc", "draws": 1}, "a block of 192 bytes"),
        (kernels.LosesTheRemainder, {"threads": 31}, "columns 62-63"),
        (kernels.WrongOnce, {"soak": 200, "draws": 4}, "then came call 146 of 200"),
        (kernels.LeaksObjects, {"soak": 3500}, r"leaks 2,\d{3} bytes a call"),
        (kernels.LeaksMappings, {"soak": 500}, r"leaks 4,\d{3} bytes a call: mapped"),
        (kernels.LeaksFast, {"soak": 3500}, r"leaks 4,\d{3},\d{3} bytes a call"),
        (kernels.DropsNan, {"activations": "nan"}, "are finite although"),
        (kernels.ThinksItIsRankZero, {"model": SHARED}, "wrong result"),
        (kernels.SpreadsItsScalesEvenly, {"model": CUT, "format": "fp8_block"}, "wrong result"),
    ],
)
def test_a_condition_shows_its_fault_and_passes_a_right_kernel(pool, kernel, fields, said):
    checked(job(kernels.Right, **fields), pool)
    with pytest.raises(KernelFailure, match=said):
        checked(job(kernel, **fields), pool)


@pytest.mark.parametrize(
    ("kernel", "fields"),
    [
        (kernels.SaysThatItReadsPastDown, {"fence": "end"}),
        (kernels.NeedsPages, {"fence": "end"}),
        (kernels.NeedsPages, {}),
        (kernels.SaysThatItReadsPastItsScratch, {"fence": "malloc"}),
        (kernels.SkipsOnlyTheCount, {"routing": "skipped"}),
        (kernels.SkipsOnlyTheCount, {"model": SHARED, "routing": "skipped"}),
        (
            kernels.DropsNan,
            {"activations": "nan", "model": replace(TINY, activation="clamped_silu", limit=7), "tokens": 9},
        ),
        (kernels.Wobbles, {"soak": 50}),
        (kernels.FillsACache, {"soak": 1000}),
    ],
)
def test_a_stated_rule_is_no_fault_and_nor_is_noise(pool, kernel, fields):
    assert checked(job(kernel, **fields), pool)[-1].problems == []


@pytest.mark.parametrize(
    ("kernel", "test", "said"),
    [
        ("OutgrowsItsScratch", "test_sizes_in_any_order", "*its first calls were correct*"),
        ("MapsMinusOne", "test_features_together and t21", "* on layer-bf16-e4k2h256i128-t21-mapped-skipped: wrong*"),
    ],
)
def test_the_sweep_shows_faults_that_need_two_things(pytester, correctness, kernel, test, said):
    result = run_inline(
        pytester, correctness, f"--moe-kernel=serving_kernels:{kernel}", "--moe-format=bf16", "-k", test
    )
    result.assert_outcomes(failed=1)
    result.stdout.fnmatch_lines([said])


def test_threads_that_share_a_core_are_never_timed(pool):
    assert "share one core" in why_not_timed(job(kernels.Right, threads=4000), pool).reason


def test_a_kernel_must_declare_short_blocks_and_other_ranks():
    assert "does not declare short_blocks" in refusal_of(job(kernels.SkipsOnlyTheCount, format="fp8_block", model=CUT))
    assert "does not declare expert_parallel" in refusal_of(job("torch.bmm", model=SHARED))


@pytest.mark.parametrize("model", [Model(32, 8, 64, 32, ep=8), Model(1, 2, 64, 32, ep=8), Model(2, 4, 64, 32, ep=2)])
@pytest.mark.parametrize("tokens", [1, 5, 64])
def test_a_rank_gets_its_share_of_the_slots(model, tokens):
    case = Case(model=model, tokens=tokens)
    ids = draw_ids(case, 0)
    assert case.first_expert > 0
    assert int(among(ids, case.own_experts).sum()) == max(round(tokens * model.top_k / model.ep), 1)
    assert among(ids, range(case.all_experts)).all()
    assert {len(set(row)) for row in ids.tolist()} == {model.top_k}


def test_a_short_block_is_quantized_as_the_start_of_a_whole_one():
    values, fp8 = torch.randn(192, 200, generator=torch.Generator().manual_seed(0)), get_format("fp8_block")
    encoded = fp8.quantize(values)
    assert encoded.scales.shape == (2, 2)
    assert encoded.scales[1, 1] == pytest.approx(values[128:, 128:].abs().max() / 448)
    assert (fp8.decode(encoded) - values).norm() / values.norm() < 0.03


def test_a_failure_says_when_only_busy_experts_are_wrong():
    exact, experts = torch.ones(60, 8).double(), torch.tensor([0] * 20 + [1, 2, 3, 4] * 10)[:, None]
    expected, output = Expected(exact, exact.float(), torch.ones(60).double(), 1e-3, experts, [60]), exact.float()
    output[14:20] *= 2
    assert "only experts with over 16 tokens" in judge(output, expected).problems[-1]
    assert "only experts" not in judge(output, replace(expected, experts=experts * 0)).problems[-1]


def test_a_call_with_too_many_blocks_to_guard_does_not_pass(pool):
    with pytest.raises(CouldNotRun, match="too many to guard"):
        checked(job(kernels.KeepsManyBlocks, fence="malloc", draws=1), pool)
