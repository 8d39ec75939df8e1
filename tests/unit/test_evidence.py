"""The statistics, on seeded noise like a shared machine's: a spread of 2.5%, and one pair in ten far out."""

import numpy as np
import pytest

from pytest_moeperf.history.evidence import LOOKS, from_pairs, from_separate_runs


def verdicts(ratio, trials, cases=1, most_pairs=45):
    rng = np.random.default_rng(0)
    for _ in range(trials):
        noise = rng.normal(0, 0.025, most_pairs) + rng.normal(0, 0.25, most_pairs) * (rng.random(most_pairs) < 0.1)
        logs = np.log(ratio) + noise
        looks = (from_pairs(logs[:pairs], 0.03, cases).conclusion for pairs in LOOKS if pairs <= most_pairs)
        yield next((verdict for verdict in looks if verdict != "unclear"), "unclear")


def test_identical_sides_are_not_called_different():
    found = list(verdicts(1, 200))
    assert found.count("slower") + found.count("faster") <= 2
    assert found.count("same") >= 180


@pytest.mark.parametrize(("ratio", "verdict"), [(1.1, "slower"), (1 / 1.1, "faster")])
def test_ten_per_cent_is_found(ratio, verdict):
    assert list(verdicts(ratio, 200)).count(verdict) >= 196


def test_a_change_at_the_threshold_is_called_slower_within_the_risk_over_all_looks():
    assert list(verdicts(1.03, 200)).count("slower") <= 10


def test_many_cases_widen_each_interval():
    logs = np.random.default_rng(0).normal(0, 0.025, 13)
    one, many = (from_pairs(logs, 0.03, cases) for cases in (1, 100))
    assert many.low < one.low < one.high < many.high


def test_separate_runs_need_a_large_change_or_repeats():
    assert from_separate_runs([1], [1.1], 0.03).conclusion == "unclear"
    assert from_separate_runs([1], [1.67], 0.03).conclusion == "slower"
    assert from_separate_runs([1, 1.01, 0.99, 1, 1], [1.1, 1.11, 1.09, 1.1, 1.1], 0.03).conclusion == "slower"
    assert from_separate_runs([1, 1.4, 0.8, 1, 0.7], [1.1, 1.5, 0.8, 1.1, 0.9], 0.03).conclusion == "unclear"
    assert from_separate_runs([1] * 10, [1] * 10, 0.03).conclusion == "same"
