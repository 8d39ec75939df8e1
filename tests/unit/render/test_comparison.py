"""The table for a pull request."""

import pytest

from pytest_moeperf.core.outcome import Outcome
from pytest_moeperf.render.comparison import FORMATS
from pytest_moeperf.runs.compared import Compared
from pytest_moeperf.runs.comparison import Comparison


@pytest.mark.parametrize(("paired", "new_rate"), [(True, "800"), (False, "500")])
def test_interleaved_builds_have_rates_that_agree_with_their_speed_up(paired, new_rate):
    case = Compared("a", Outcome.SLOWER, 1.25, 1.2, 1.3, 1e-3, 2e-3, paired=paired, op="layer", tokens=1)
    (line,) = [
        text for text in FORMATS["markdown"](Comparison("b", "n", 0.03, [case])).splitlines() if "0.800x" in text
    ]
    assert [cell.strip() for cell in line.split("|")[5:8]] == ["1,000", new_rate, "0.800x"]
