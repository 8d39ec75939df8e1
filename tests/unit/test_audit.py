"""No time for a kernel that avoids its work."""

import json
from dataclasses import replace

import numpy as np
import pytest
import torch
from idle_kernels import CHEATS, HONEST, GathersInBind, Plain, ScalesInBind
from made_runs import RELEASED

from pytest_moeperf.errors import BadInput
from pytest_moeperf.history.runs import read_run
from pytest_moeperf.kernels.registry import import_adapter
from pytest_moeperf.ops.changes import Mantissas, Order, Signs
from pytest_moeperf.runner.audit import why_impossible

BENCH = """
import pytest
from pytest_moeperf import Model

@pytest.mark.moe_cases(
    op=["layer", "routed_gemm", "grouped_gemm", "export"],
    model=Model(4, 2, 256, 128), tokens=3, layers=2, draws=3, capacity=8,
)
def test_it(moe_kernel, moe_benchmark):
    moe_benchmark(moe_kernel)
"""
FUNCTIONS = """
import pytest
from idle_kernels import Plain
from pytest_moeperf import Model

pytestmark = pytest.mark.moe_cases(format="bf16", model=Model(4, 2, 1024, 512), tokens=8)

@pytest.fixture
def layer(moe_weights):
    kernel = Plain()
    kernel.load(moe_weights)
    return kernel.layer

def test_live(layer, moe_batch, moe_benchmark):
    x = moe_batch.x.clone()
    moe_benchmark(lambda: layer(moe_batch.x, moe_batch.ids, moe_batch.routing_weights).bfloat16())
    assert moe_batch.x.equal(x)

def test_cast_before(layer, moe_batch, moe_benchmark):
    x = moe_batch.x.float()
    moe_benchmark(lambda: moe_batch.out.copy_(layer(x, moe_batch.ids, moe_batch.routing_weights)))

def test_computed_before(layer, moe_batch, moe_benchmark):
    result = layer(moe_batch.x, moe_batch.ids, moe_batch.routing_weights).bfloat16()
    moe_benchmark(lambda: moe_batch.out.copy_(result))
"""


def timed(run, pytester, adapters, *options):
    pytester.makepyfile(BENCH)
    kernels = [f"--moe-kernel=idle_kernels:{adapter.__name__}" for adapter in adapters]
    result = run(*kernels, "--benchmark-json=run.json", "--moe-threads=1", *options)
    return result, json.loads((pytester.path / "run.json").read_text())


def test_every_cheat_fails_and_gets_no_time(run, pytester):
    result, saved = timed(run, pytester, CHEATS, "--benchmark-max-time=0.1", "--benchmark-min-rounds=100")
    assert [row["name"] for row in saved["benchmarks"]] == []
    result.assert_outcomes(failed=len(CHEATS))
    messages = [failure["message"] for failure in saved["moeperf"]["failed"]]
    assert len(messages) == len(CHEATS)
    assert [message for message in messages if "adapter raised" in message] == []


def test_honest_adapters_are_timed_and_their_rows_say_what_was_left_out(run, pytester):
    result, saved = timed(run, pytester, HONEST, "--benchmark-max-time=0.01", "--benchmark-min-rounds=500")
    result.assert_outcomes(passed=len(HONEST))
    rows = {row["extra_info"]["kernel"]: row["extra_info"] for row in saved["benchmarks"]}
    assert {name: row["left_out"] for name, row in rows.items() if "left_out" in row} == {
        "idle.CastsActivations": ["x", "ids"],
        "idle.CastsAndMemoizes": ["x", "ids"],
        "idle.CastsIds": ["ids"],
        "idle.CastsAllAndWarmsUp": ["x", "ids", "routing_weights"],
    }
    result.stdout.fnmatch_lines(["idle.CastsIds: its time leaves out preparing ids, which takes * in bind()"])


def test_a_function_is_audited_on_the_tests_own_batch(run, pytester, saved_rows):
    pytester.makepyfile(FUNCTIONS)
    result = run("--benchmark-json=run.json", "--benchmark-max-time=0.05")
    result.assert_outcomes(passed=2, failed=1)
    result.stdout.fnmatch_lines(["*a time of * is impossible*"])
    live, cast = (row["extra_info"] for row in saved_rows())
    assert "left_out" not in live
    assert cast["left_out"] == ["x"]
    assert live["isa"].endswith("(torch)")
    assert "unknown" not in live["isa"]


@pytest.mark.parametrize(
    ("facts", "impossible"),
    [
        ({"cache": "cold", "gb_per_s": 70}, False),
        ({"cache": "cold", "gb_per_s": 90}, True),
        ({"cache": "warm", "gb_per_s": 90}, False),
        ({"cache": "cold", "gb_per_s": 90, "cores_wanted": 2}, False),
        ({"tflops": 15}, False),
        ({"tflops": 17}, True),
    ],
)
def test_a_time_far_beyond_the_peaks_is_impossible(facts, impossible):
    row = replace(read_run(RELEASED).results[0].row, peak_gb_per_s=10, peak_tflops=1, gb_per_s=1, tflops=0.1, threads=1)
    assert bool(why_impossible(replace(row, **facts), unproven=False)) == impossible


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float32])
def test_new_contents_keep_sizes_and_can_be_undone(dtype):
    original = torch.randn(5, 64, generator=torch.Generator().manual_seed(0)).to(dtype)
    original[0] = 0
    signs, mantissas = Signs(original.clone()), Mantissas(original.clone())
    for change in (signs, mantissas):
        change.randomize(np.random.default_rng(0))
        assert change.differs
    assert signs.tensor.abs().equal(original.abs())
    ratios = (mantissas.tensor / original)[1:]
    assert 0.5 <= ratios.min() < ratios.max() <= 1
    assert not mantissas.tensor[0].any()
    signs.restore()
    assert signs.tensor.equal(original)


def test_shuffled_ids_keep_each_tokens_experts_together():
    ids = torch.arange(24).view(8, 3)
    (change := Order(ids.clone())).randomize(np.random.default_rng(0))
    assert change.differs
    assert sorted(map(sorted, change.tensor.tolist())) == ids.tolist()


@pytest.mark.parametrize(
    ("wanted", "message"),
    [
        (("ids",), "must be a dict"),
        ({"id": torch.int32}, "unknown name in input_dtypes 'id'"),
        ({"ids": torch.float32}, "takes torch.int32 or torch.int64 for ids"),
        ({"x": "fp32"}, "not 'fp32'"),
    ],
)
def test_mistaken_input_dtypes_are_named(monkeypatch, wanted, message):
    monkeypatch.setattr(Plain, "input_dtypes", wanted)
    with pytest.raises(BadInput, match=message):
        import_adapter("idle_kernels:Plain")


def test_scales_and_busy_experts_that_bind_works_out_are_said_to_be_left_out(run, pytester):
    _, saved = timed(run, pytester, [ScalesInBind, GathersInBind], "--benchmark-max-time=0.02")
    assert [row["extra_info"].get("left_out") for row in saved["benchmarks"]] == [["x"], ["ids"]]
