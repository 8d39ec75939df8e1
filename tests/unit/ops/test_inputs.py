"""Weights, batches and their cost."""

import hashlib
from dataclasses import replace

import pytest
import torch

from pytest_moeperf import Arithmetic, Case, Model
from pytest_moeperf.ops import expert_threads
from pytest_moeperf.ops.case import PATTERNS
from pytest_moeperf.ops.inputs import busiest_expert, draw_activations, draw_ids
from pytest_moeperf.ops.layer import Layer

LAYER = Layer()
CASE = Case(model=Model(16, 4, 128, 64), format="int4", tokens=200, draws=1)


def weights_of(case):
    return LAYER.weights(case, lambda _: None)


def test_a_case_always_gives_the_same_bytes():
    """Saved runs are compared on the promise that equal fingerprints mean equal inputs."""
    weights, (batch,) = weights_of(CASE), LAYER.batches(CASE)
    tensors = (weights.gate.data, weights.down.scales, batch.x, batch.ids)
    content = b"".join(tensor.view(torch.uint8).numpy().tobytes() for tensor in tensors)
    assert hashlib.sha256(content).hexdigest()[:16] == "967242823e453904"


def test_experts_that_are_made_and_judged_side_by_side_give_the_same_result(monkeypatch):
    monkeypatch.setattr(expert_threads, "SMALL_MATRIX", 0)
    monkeypatch.setattr(expert_threads, "parallel_runs", lambda: 1)
    found = []
    for cores in (1, 3):
        monkeypatch.setattr(expert_threads, "usable_cores", lambda cores=cores: cores)
        found.append(LAYER.reference(CASE, weights_of(CASE), LAYER.batches(CASE), lambda _: None).first_exact())
    torch.testing.assert_close(*found, rtol=1e-12, atol=1e-12)


def test_the_seed_changes_everything_and_holding_fewer_experts_changes_none_of_them():
    assert not torch.equal(weights_of(replace(CASE, seed=1)).up.data, weights_of(CASE).up.data)
    assert not torch.equal(draw_ids(replace(CASE, seed=1), 0), draw_ids(CASE, 0))
    assert torch.equal(weights_of(CASE.planned(resident_experts=4)).up.data, weights_of(CASE).up.data[:4])


@pytest.mark.parametrize("kind", ["drawn", *PATTERNS])
def test_no_two_matrices_are_equal(kind):
    weights = weights_of(replace(CASE, weights=kind))
    assert len(torch.cat([weights.gate.data, weights.up.data]).unique(dim=0)) == 32


@pytest.mark.parametrize(
    ("pattern", "magnitudes"),
    [
        ("uniform_scale", [0.02] * 4),
        ("alternating_scale", [0.015, 0.03] * 2),
        ("ramp_scale", [0.005, 0.01667, 0.02833, 0.04]),
    ],
)
def test_patterns_give_each_group_its_magnitude(pattern, magnitudes):
    gate = weights_of(replace(CASE, weights=pattern)).gate
    torch.testing.assert_close(gate.scales[0, 0].float() * 7, torch.tensor(magnitudes) + 0.0005, rtol=0.01, atol=0)
    assert torch.equal(gate.decode(0)[0::2].sign(), -gate.decode(0)[1::2].sign())


def test_each_routing_has_its_shape():
    def loads(routing):
        ids = draw_ids(replace(CASE, routing=routing), 0)
        assert (ids.sort(1).values.diff(dim=1) > 0).all()
        return ids.flatten().bincount(minlength=16).sort().values.tolist()

    assert loads("uniform")[-1] < 2 * loads("uniform")[0]
    assert loads("skewed")[-1] > 4 * loads("skewed")[0]
    assert loads("same") == [0] * 12 + [200] * 4
    assert loads("overloaded")[-1] == busiest_expert(replace(CASE, routing="overloaded")) == 200
    assert {-1, 16} <= set(draw_ids(replace(CASE, routing="skipped"), 0).flatten().tolist())


def test_bytes_count_each_used_expert_once():
    case = replace(CASE, routing="same")
    cost = LAYER.cost(case, LAYER.batches(case))
    expert = 3 * 128 * 64 // 2 + 2 * 3 * 128 * 64 // 32
    assert (cost.bytes, cost.flops) == (4 * expert + 2 * 200 * 128 * 2, 6 * 128 * 64 * 4 * 200)


@pytest.mark.parametrize(("tokens", "draws", "lanes"), [(24, 1, 8), (1, 3, 3)])
def test_nans_fall_in_different_vector_lanes_under_every_seed(tokens, draws, lanes):
    """A kernel that drops a NaN from all lanes but one must not pass by luck."""
    for seed in range(50):
        case = replace(CASE, activations="nan", seed=seed)
        x = torch.cat([draw_activations(case, tokens, torch.bfloat16, draw) for draw in range(draws)])
        assert len((x.isnan().nonzero()[:, 1] % 16).unique()) == lanes


def test_layers_with_different_activations_share_neither_weights_nor_fingerprints():
    relu = replace(CASE, model=replace(CASE.model, activation="relu2"))
    assert relu.weights_key != CASE.weights_key
    assert LAYER.details(relu, []) == {**LAYER.details(CASE, []), "activation": "relu2"}

    weights, (batch,) = weights_of(relu), LAYER.batches(relu)
    x, by_hand = batch.x[0].double(), 0
    for expert, mix in zip(batch.ids[0].tolist(), batch.routing_weights[0], strict=True):
        up, down = (part.decode(expert).double() for part in (weights.up, weights.down))
        by_hand += mix * (down @ (up @ x).relu().square())
    expected = LAYER.reference(relu, weights, [batch], lambda _: None).expected(Arithmetic())
    torch.testing.assert_close(expected.exact[0], by_hand)
    assert (expected.emulated[0] - by_hand).norm() < 0.01 * by_hand.norm()


def test_a_neighbour_gets_other_matrices_and_the_same_expert_map():
    weights = weights_of(replace(CASE, expert_map=True))
    assert torch.equal(weights.rolled().down.decode(1), weights.down.decode(0))
    assert torch.equal(weights.rolled().expert_map, weights.expert_map)
