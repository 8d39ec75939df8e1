"""Tests that override `moe_weights` or `moe_batch`, or change their batch."""

TESTS = """
from dataclasses import replace
import pytest, torch
from toy_functions import fused_moe
from pytest_moeperf import KernelFailure, gate_and_up

pytestmark = pytest.mark.moe_cases(format="bf16", tokens=4, model="experts=3,top_k=2,hidden=64,intermediate=64")

def layer(weights, batch):
    return fused_moe(batch.x, gate_and_up(weights).data, weights.down.data, batch.routing_weights, batch.ids).bfloat16()

def test_changed_in_place(moe_weights, moe_batch, moe_reference, moe_benchmark):
    before = layer(moe_weights, moe_batch)
    moe_reference.check(before)
    moe_batch.ids.copy_(moe_batch.ids.flip(0))
    with pytest.raises(KernelFailure, match="moe_batch has changed"):
        moe_reference.check(layer(moe_weights, moe_batch))
    moe_benchmark(layer, moe_weights, moe_batch)

def test_output_in_place_of_x(moe_weights, moe_batch, moe_reference):
    moe_reference.check(moe_batch.x.copy_(layer(moe_weights, moe_batch)))

def test_a_kernel_that_clears_its_input(moe_batch, moe_reference):
    with pytest.raises(KernelFailure):
        moe_reference.check(moe_batch.x.zero_().clone())

def test_refused_lengths(moe_batch, moe_kernel):
    object.__setattr__(moe_batch, "x", moe_batch.x[1:])
    moe_kernel.check()

def test_refused_ids(moe_batch, moe_kernel):
    moe_batch.ids.add_(50)
    moe_kernel.check()

def test_kernel_before(moe_kernel):
    moe_kernel.check()

class TestOverridden:
    @pytest.fixture
    def moe_weights(self, moe_weights):
        return moe_weights.rolled()

    @pytest.fixture
    def moe_batch(self, moe_batch):
        return replace(moe_batch, **{name: tensor[1:].clone() for name, tensor in vars(moe_batch).items()})

    def test_function(self, moe_weights, moe_batch, moe_reference, moe_benchmark):
        moe_reference.check(layer(moe_weights, moe_batch))
        with pytest.raises(KernelFailure):
            moe_reference.check(layer(moe_weights.rolled(), moe_batch))
        moe_benchmark(layer, moe_weights, moe_batch)

    def test_kernel(self, moe_kernel, moe_weights, moe_batch):
        assert moe_kernel.run(moe_batch).equal(layer(moe_weights, moe_batch))

    def test_kernel_without_naming_them(self, moe_kernel, request):
        error = moe_kernel.check()
        assert error == moe_kernel.check(request.getfixturevalue("moe_batch"))

    def test_refused_timing(self, moe_kernel, moe_benchmark):
        moe_benchmark(moe_kernel)

def test_kernel_after(moe_kernel, moe_weights, moe_batch):
    assert moe_kernel.run(moe_batch).equal(layer(moe_weights, moe_batch))

@pytest.mark.parametrize("moe_weights", [(1, 2)])
def test_refused_kind(moe_weights, moe_reference):
    moe_reference.exact
"""


def test_they_are_honoured_or_refused(run_here, pytester, saved_rows, monkeypatch):
    monkeypatch.setattr("pytest_moeperf.measure.pool.WorkerPool.peak", lambda *_: 1e12)
    pytester.makepyfile(TESTS)
    timing = ("--benchmark-json=run.json", "--benchmark-max-time=0.01")
    result = run_here("--moe-kernel=toy_functions:fused_moe", *timing)
    result.assert_outcomes(passed=8, failed=3, errors=1)
    for refusal in ("has another moe_weights", "overridden by a tuple", "ids has 4 rows", "the case's 3 experts"):
        result.stdout.fnmatch_lines([f"*{refusal}*"])
    rows = [row["extra_info"] for row in saved_rows()]
    assert [(row["tokens"], row["variations"]) for row in rows] == [(4, ["own_inputs"]), (3, ["own_inputs"])]
