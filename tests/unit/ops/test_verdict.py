"""The verdict on outputs with chosen errors, and the emulation on values that can be worked out by hand."""

import pytest
import torch

from pytest_moeperf import Arithmetic
from pytest_moeperf.formats import get_format
from pytest_moeperf.formats.matrices import Matrices
from pytest_moeperf.ops.rounding import Emulation
from pytest_moeperf.ops.verdict import Expected, first_different_byte, judge, judge_agreement, row_noise
from pytest_moeperf.worker.guards import poison

TOKENS, WIDTH, NOISE = 64, 256, 0.01


def normal(seed):
    return torch.randn(TOKENS, WIDTH, generator=torch.Generator().manual_seed(seed), dtype=torch.float64)


def expected_of(exact):
    size = exact.square().mean(1).sqrt()
    experts = torch.arange(TOKENS)[:, None] % 4
    return Expected(exact, exact + NOISE * size[:, None] * normal(1), size, NOISE / 10, experts, [TOKENS])


def problems(change=lambda output: None, exact=None):
    """Of an output that has the emulation's amount of noise, though not the same noise, after a change."""
    expected = expected_of(normal(0) if exact is None else exact)
    output = (expected.exact + NOISE * expected.size[:, None] * normal(2)).float()
    change(output)
    return "\n".join(judge(output, expected).problems)


def test_noise_of_the_declared_size_passes_and_is_reported():
    verdict = judge((normal(0) + NOISE * normal(2)).float(), expected_of(normal(0)))
    assert verdict.problems == []
    assert verdict.rel_error == pytest.approx(NOISE, rel=0.05)


@pytest.mark.parametrize(
    ("change", "named"),
    [
        (lambda output: output[5].mul_(1.1), "worst token, token 5 (experts 1)"),
        (lambda output: output.add_(2.2 * NOISE * normal(3)), "all tokens"),
        (lambda output: output[7, 9].add_(0.3), "worst element, token 7 (experts 3), column 9"),
        (lambda output: output[:, 11].add_(0.07), "worst column, 11"),
        (lambda output: output.mul_(1.009), "systematic gain, upwards"),
        (lambda output: output.sub_(0.009), "systematic bias, downwards"),
        (lambda output: output[2::4].mul_(1.1), "the tokens of expert 2"),
        (lambda output: output[3, 4].fill_(torch.inf), "1 of 16384 elements are NaN or infinite"),
        (lambda output: poison(output[8]), "256 of 16384 elements were never written"),
    ],
)
def test_each_kind_of_error_is_named(change, named):
    assert named in problems(change)


def test_a_small_token_counts_as_much_as_a_large_one():
    exact = normal(0)
    exact[3] *= 1e-6
    assert problems(exact=exact) == ""
    assert "token 3" in problems(lambda output: output[3].mul_(1.1), exact)


def test_an_idle_token_must_be_exactly_zero():
    exact = normal(0)
    exact[3] = 0
    assert problems(exact=exact) == ""
    assert "should be exactly zero" in problems(lambda output: output[3, 0].fill_(1e-30), exact)


def test_a_nan_in_the_input_must_reach_the_output():
    exact = normal(0)
    exact[3] = torch.nan
    assert problems(exact=exact) == ""
    assert "are finite although" in problems(lambda output: output[3].fill_(0), exact)


def test_agreement_allows_three_times_the_noise():
    noise = torch.full((len(normal(0)),), NOISE)
    assert judge_agreement(normal(0), normal(0) * 1.029, noise).problems == []
    assert judge_agreement(normal(0), normal(0) * 1.032, noise).problems != []


def test_a_token_whose_terms_cancel_may_disagree_more_and_its_neighbours_may_not():
    exact = normal(0).double()
    size = exact.square().mean(1).sqrt()
    exact[5] /= 4
    expected = Expected(exact, exact + NOISE * size[:, None], size, NOISE / 2, torch.zeros(len(exact), 1), [len(exact)])
    for token, agrees in ((5, True), (6, False)):
        other = exact.clone()
        other[token] *= 1.1
        assert (judge_agreement(exact, other, row_noise(expected)).problems == []) == agrees


def test_the_first_different_byte_is_located():
    wanted = torch.zeros(3, 2, dtype=torch.int16)
    found = wanted.clone()
    assert first_different_byte(found, wanted) is None
    found[1, 1] = 0x100
    assert first_different_byte(found, wanted) == "1 of 12 bytes differ; the first is in row 1, byte 3: 0x01 for 0x00"


@pytest.mark.parametrize(
    ("arithmetic", "x", "weights", "emulated"),
    [
        ({}, [1, 2**-9], [1, 1], 1 + 2**-9),
        ({"intermediates": "bf16"}, [1, 2**-9], [1, 1], 1),
        ({"activations": "bf16"}, [1 + 2**-9, 0], [1, 1], 1),
        ({"weights": "bf16"}, [1, 0], [1 + 2**-9, 1], 1),
        ({"activations": "int8"}, [127, 1.4, 0.25, 0.25], [1, 1, 1, 1], 128),
        ({"activations": "int8", "group": 2}, [127, 1.4, 0.25, 0.25], [1, 1, 1, 1], 128.5),
        ({"activations": "fp8"}, [448, 16.9], [1, 1], 464),
        ({"intermediates": "bf16"}, [256, 1, -256, 0], [1, 1, 1, 1], 1),
        ({"intermediates": "bf16", "partial_sums": 2}, [256, 1, -256, 0], [1, 1, 1, 1], 0),
    ],
)
def test_the_emulation_rounds_where_the_arithmetic_says(arithmetic, x, weights, emulated):
    x, weights = torch.tensor([x], dtype=torch.float32), torch.tensor([[weights]], dtype=torch.float32)
    matrices = Matrices(get_format("fp32"), 1, x.shape[1], weights)
    found = Emulation(Arithmetic(**arithmetic), torch.float32).products(x.double(), x, matrices, 0)
    assert float(found[0]) == float((x.double() * weights.double()).sum())
    assert float(found[1]) == pytest.approx(emulated, abs=1e-5)
