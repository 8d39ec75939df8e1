"""The rule that ends a repetition, on made-up times."""

import random
from itertools import chain, cycle, repeat

import pytest

from pytest_moeperf.measure.rounds import Round, RoundRule
from pytest_moeperf.worker.host import Turn

KERNELS = [0, 1]


def made_round(starved=0.0, samples=((1.0,), (1.0,))):
    """It takes one second."""
    return Round({kernel: Turn(list(own), 0.5, 1, starved) for kernel, own in zip(KERNELS, samples, strict=True)})


QUIET, CROWDED = made_round(), made_round(starved=0.5)


def noisy_rounds(noise):
    rng = random.Random(0)
    while True:
        yield made_round(samples=[[rng.lognormvariate(0, noise)] for _ in KERNELS])


def taken_under(rule, supply):
    rounds, supply = [], iter(supply)
    while not rule.is_done(rounds, KERNELS):
        rounds.append(next(supply))
    return rounds


@pytest.mark.parametrize(
    ("patience", "supply", "taken", "counted", "in_vain"),
    [
        pytest.param(0, repeat(QUIET), 12, [QUIET] * 12, False, id="a quiet machine"),
        pytest.param(
            20, chain([CROWDED] * 20, repeat(QUIET)), 32, [QUIET] * 12, False, id="a spell that is waited out"
        ),
        pytest.param(20, repeat(CROWDED), 21, [CROWDED] * 21, True, id="a spell that outlasts patience"),
        pytest.param(0, cycle([QUIET, CROWDED]), 12, [QUIET] * 6, False, id="enough quiet rounds"),
        pytest.param(0, chain([QUIET] * 2, repeat(CROWDED)), 12, [QUIET] * 2 + [CROWDED] * 10, True, id="too few"),
    ],
)
def test_crowded_rounds_count_only_if_nothing_better_came(patience, supply, taken, counted, in_vain):
    rule = RoundRule(seconds=12, patience=patience)
    rounds = taken_under(rule, supply)
    assert (len(rounds), rule.counted(rounds, KERNELS)) == (taken, counted)
    assert rule.waited_in_vain(rounds, KERNELS) == in_vain


def test_rounds_go_on_past_their_time_for_the_calls_that_a_kernel_lacks():
    rule, uneven = RoundRule(seconds=2, min_samples=5), made_round(samples=([1.0], [1.0] * 3))
    assert len(taken_under(rule, repeat(uneven))) == 5
    assert [rule.last_calls([uneven] * count, KERNELS) for count in (1, 2, 4)] == [{}, {0: 3}, {0: 1}]


@pytest.mark.parametrize(
    ("seconds", "ends_early", "noise", "taken"),
    [(100, True, 0, 25), (20, True, 0, 10), (100, True, 0.5, 100), (100, False, 0, 100)],
)
def test_only_steady_rounds_end_early(seconds, ends_early, noise, taken):
    assert len(taken_under(RoundRule(seconds, ends_early=ends_early), noisy_rounds(noise))) == taken


@pytest.mark.parametrize(("noise", "taken"), [(0.001, 5), (0.5, 100)])
def test_a_precision_ends_the_rounds_once_every_kernel_has_it(noise, taken):
    assert len(taken_under(RoundRule(100, min_samples=5, precision=0.01), noisy_rounds(noise))) == taken


def test_no_round_is_taken_once_all_kernels_have_failed():
    assert RoundRule(100).is_done([], [])
