"""No time for a kernel that avoids its work."""

from dataclasses import replace

import numpy as np
import pytest
import torch
from idle_kernels import CHEATS, HONEST, GathersInBind, Plain, ScalesInBind
from made_runs import ROW

from pytest_moeperf import Case, Model
from pytest_moeperf.core.errors import BadInput
from pytest_moeperf.kernels.registry import import_adapter
from pytest_moeperf.kernels.spec import KernelSpec
from pytest_moeperf.measure.measurement import admitted, measure
from pytest_moeperf.measure.pool import WorkerPool
from pytest_moeperf.measure.settings import Settings
from pytest_moeperf.measure.timing import Limits
from pytest_moeperf.ops.changes import Mantissas, Order, Signs
from pytest_moeperf.stats.rules import Once


def timed(adapter, limits):
    case = Case(op=adapter.operation, model=Model(4, 2, 256, 128), tokens=3, layers=2, draws=3, capacity=8)
    settings = Settings([KernelSpec(adapter).with_process(in_process=True)])
    (job,) = settings.planner.jobs([case], with_kernel=True, timed=True)
    return measure(admitted([job], settings, POOL), Once(), limits, settings, POOL).results[0]


# The cheats are held to this machine's real peaks, which one pool measures just once.
POOL = WorkerPool()


@pytest.mark.parametrize("adapter", CHEATS, ids=lambda adapter: adapter.__name__)
def test_every_cheat_fails_and_gets_no_time(adapter):
    result = timed(adapter, Limits(0.1, min_rounds=100))
    assert (result.outcome, result.timing) == ("wrong", None)
    assert result.check.failure.kind in ("wrong_result", "broken_rule")


LEFT_OUT = {
    "CastsActivations": ["x", "ids"],
    "CastsAndMemoizes": ["x", "ids"],
    "CastsIds": ["ids"],
    "CastsAllAndWarmsUp": ["x", "ids", "routing_weights"],
    "ScalesInBind": ["x"],
    "GathersInBind": ["ids"],
}


@pytest.mark.parametrize("adapter", [*HONEST, ScalesInBind, GathersInBind], ids=lambda adapter: adapter.__name__)
def test_honest_adapters_are_timed_and_their_rows_say_what_was_left_out(adapter):
    result = timed(adapter, Limits(0.01, min_rounds=500 if adapter in HONEST else 5))
    assert (result.outcome, result.reason) == ("right", "")
    assert result.timing.row.left_out == LEFT_OUT.get(adapter.__name__)


def test_a_kernel_that_follows_all_its_inputs_is_not_tried_on_each_alone(monkeypatch):
    monkeypatch.delattr("pytest_moeperf.worker.dependence._input_by_input")
    assert timed(Plain, Limits(0)).timing.row.left_out is None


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
    row = replace(ROW, peak_gb_per_s=10, peak_tflops=1, gb_per_s=1, tflops=0.1, threads=1)
    assert bool(replace(row, **facts).why_impossible()) == impossible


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
