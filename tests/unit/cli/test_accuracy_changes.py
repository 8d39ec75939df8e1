"""What two builds' checks of one case add up to."""

import json
import math
from dataclasses import asdict

import pytest

from pytest_moeperf.core.outcome import Outcome
from pytest_moeperf.core.report import Report
from pytest_moeperf.render.comparison import FORMATS
from pytest_moeperf.runs.compared import Compared
from pytest_moeperf.runs.comparison import Comparison, SweepTally
from pytest_moeperf.runs.correctness import Checked, correctness_change
from pytest_moeperf.runs.findings import judged

CORRECT, CRASH = Checked(Outcome.CORRECT, "", 0.01, "bf16"), Checked(Outcome.WRONG, "SIGSEGV", math.inf)


def wrong(error):
    return Checked(Outcome.WRONG, "wrong result", error, "bf16")


@pytest.mark.parametrize(
    ("baseline", "candidate", "verdict"),
    [
        (CORRECT, CORRECT, None),
        (CORRECT, wrong(0.3), "wrong"),
        (Checked(Outcome.REFUSED), wrong(0.3), "wrong"),
        (Checked(Outcome.UNCHECKED), CRASH, "wrong"),
        (CRASH, Checked(Outcome.WRONG, loads=False), "wrong"),
        (CRASH, CORRECT, "fixed"),
        (wrong(0.3), Checked(Outcome.REFUSED), None),
        (wrong(0.3), wrong(0.33), "broken_on_both"),
        (wrong(0.3), CRASH, "less_accurate"),
        (wrong(1.4), CRASH, "broken_on_both"),
        (CRASH, CRASH, "broken_on_both"),
        (wrong(0.3), Checked(Outcome.WRONG, "ValueError"), "broken_on_both"),
        (wrong(0.03), Checked(Outcome.CORRECT, "", 0.03, "fp8"), "same"),
        (wrong(0.3), Checked(Outcome.CORRECT, "", 0.03, "fp8"), "fixed"),
        (wrong(3), wrong(math.inf), "broken_on_both"),
        (wrong(0.3), wrong(0.6), "less_accurate"),
        (wrong(0.3), wrong(math.inf), "less_accurate"),
        (CORRECT, Checked(Outcome.CORRECT, "", 0.02, "bf16"), None),
        (CORRECT, Checked(Outcome.CORRECT, "", 0.02, "int8"), "less_accurate"),
    ],
)
def test_the_verdict(baseline, candidate, verdict):
    change = correctness_change("case", baseline, candidate)
    assert (change and change.verdict) == verdict
    json.dumps(change and asdict(change), allow_nan=False)


@pytest.mark.parametrize(
    ("timed", "swept", "status"),
    [("same", "broken_on_both", 0), ("same", "fixed", 0), ("same", "wrong", 1), ("broken_on_both", "fixed", 2)],
)
def test_the_sweep_can_fail_a_comparison_and_cannot_pass_it(timed, swept, status):
    cases = [Compared("timed", Outcome(timed)), Compared("swept", Outcome(swept), swept=True)]
    assert judged(Report(None, []), cases, [], 0.03).exit_status == status


def test_one_fault_in_many_tests_keeps_the_table_short():
    cases = [
        Compared(f"test_{n}", Outcome.BROKEN_ON_BOTH, base_error=0.5, new_error=0.5, swept=True) for n in range(99)
    ]
    cases.append(Compared("test_last", Outcome.WRONG, note="it crashed", base_error=0.01, swept=True))
    tally = SweepTally("a.b", "layer", "quick", {Outcome.WRONG: 1, Outcome.BROKEN_ON_BOTH: 99})
    comparison = Comparison("old", "new", 0.03, cases, sweeps=[tally])
    text = FORMATS["terminal"](comparison)
    assert [line.split()[0] for line in text.splitlines() if line.startswith("test_")][:2] == ["test_last", "test_0"]
    assert ("and 91 more" in text, "- test_last: it crashed" in text) == (True, True)
    assert "100 layer tests: 0 fixed, 1 newly broken, 99 broken on both." in text
    assert len(FORMATS["csv"](comparison).splitlines()) == 101
