"""The statistics, on seeded noise like a shared machine's: a spread of 2.5%, and one pair in ten far out."""

import numpy as np
import pytest

from pytest_moeperf.stats.evidence import LOOKS
from pytest_moeperf.stats.intervals import from_repetitions, from_rounds
from pytest_moeperf.stats.rules import Steps


def against_zero(logs, cases=1):
    return from_repetitions([0] * len(logs), logs, 0.03, Steps(0.03, 0, cases).risk)


def verdicts(ratio, trials, most_pairs=45):
    rng = np.random.default_rng(0)
    for _ in range(trials):
        noise = rng.normal(0, 0.025, most_pairs) + rng.normal(0, 0.25, most_pairs) * (rng.random(most_pairs) < 0.1)
        logs = np.log(ratio) + noise
        looks = (against_zero(logs[:pairs]).outcome for pairs in LOOKS if pairs <= most_pairs)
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
    one, many = (against_zero(logs, cases) for cases in (1, 100))
    assert many.low < one.low < one.high < many.high


def test_one_repetition_never_claims_to_resolve_less_than_two_loads_differ():
    change = from_rounds([0.03] * 1000, 0)
    assert np.log(change.ratio) == pytest.approx(0.03)
    assert change.tied
    assert from_rounds([0.5, 0.5], 0).tied
