"""Weights and references that are made ahead, in a thread."""

import threading

import pytest
import torch

from pytest_moeperf import Arithmetic, Case, Model
from pytest_moeperf.measure.input_cache import InputCache
from pytest_moeperf.ops.layer import Layer, LayerReference

CASE = Case(model=Model(4, 2, 128, 128), format="int4", tokens=5, draws=2, layers=1)
INT8 = Arithmetic(activations="int8")


@pytest.fixture
def inputs():
    return InputCache(lambda _: None)


@pytest.fixture
def threads(monkeypatch):
    """The thread in which each reference was computed."""
    real, threads = LayerReference.compute, []

    def compute(*arguments):
        threads.append(threading.current_thread())
        return real(*arguments)

    monkeypatch.setattr(LayerReference, "compute", compute)
    return threads


def test_a_reference_made_ahead_is_the_usual_one_and_is_not_made_again(inputs, threads):
    usual = InputCache(lambda _: None).reference(CASE).expected(INT8)
    inputs.make_ahead(CASE, [(CASE, INT8), (CASE, INT8)])
    ahead = inputs.reference(CASE).expected(INT8)
    assert torch.equal(ahead.exact, usual.exact)
    assert torch.equal(ahead.emulated, usual.emulated)
    assert [thread is threading.main_thread() for thread in threads] == [True, False]


def test_a_failure_ahead_is_left_to_the_test_that_meets_it(inputs, monkeypatch):
    real, other = Layer.batches, CASE.planned(draws=3)
    monkeypatch.setattr(Layer, "batches", lambda self, case: 1 / 0 if case == other else real(self, case))
    inputs.make_ahead(CASE, [(other, INT8)])
    assert len(inputs.batches(CASE)) == 2
    with pytest.raises(ZeroDivisionError):
        inputs.batches(other)


def test_nothing_is_being_made_once_kernels_are_timed(inputs, threads):
    cases = [CASE.planned(draws=draws) for draws in range(1, 20)]
    inputs.make_ahead(CASE, [(case, INT8) for case in cases])
    with inputs.pinned([]):
        assert len(threads) == len(cases)
