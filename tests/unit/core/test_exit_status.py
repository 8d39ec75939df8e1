"""From outcomes to an exit status."""

import pytest

from pytest_moeperf.core.outcome import ALLOWABLE, Outcome
from pytest_moeperf.core.report import Finding, Report, never_ran

# The status of each outcome alone, beside one that is correct, and beside one that is broken.
STATUSES = {
    "wrong": (1, 1, 1),
    "slower": (1, 1, 1),
    "less_accurate": (1, 1, 1),
    "lost": (1, 1, 1),
    "unmet": (1, 1, 1),
    "faster": (0, 0, 2),
    "fixed": (0, 0, 2),
    "same": (0, 0, 2),
    "right": (0, 0, 2),
    "broken_on_both": (2, 0, 2),
    "known_fault": (2, 0, 2),
    "refused": (2, 0, 2),
    "unmeasured": (2, 0, 2),
    "unclear": (2, 2, 2),
    "unchecked": (2, 2, 2),
    "stopped": (2, 2, 2),
    "broken": (2, 2, 2),
}


def exit_status(outcomes, allowed=()):
    return Report(None, [*map(Finding, outcomes)], allowed=allowed).exit_status


@pytest.mark.parametrize("outcome", Outcome)
def test_every_outcome_has_its_status(outcome):
    beside = ([], [Outcome.CORRECT], [Outcome.BROKEN])
    assert tuple(exit_status([outcome, *others]) for others in beside) == STATUSES[outcome]


def test_nothing_shows_nothing():
    assert exit_status([]) == 2


@pytest.mark.parametrize("outcome", ALLOWABLE)
def test_an_allowance_covers_its_own_outcome_alone(outcome):
    assert exit_status([outcome, Outcome.CORRECT], [outcome]) == 0
    assert exit_status([outcome, Outcome.CORRECT], ALLOWABLE.keys() - {outcome}) != 0


def test_each_choice_needs_one_kernel_that_ran():
    named = {"a.*": ["a.x", "a.y"], "b.x": ["b.x"], "not.tried": ["not.tried"]}
    tried = [("a.x", "missing"), ("a.y", "ragged"), ("a.y", None), ("b.x", "missing")]
    assert never_ran(named, tried) == [Finding(Outcome.UNCHECKED, "b.x was not checked on any case: missing")]


def test_two_findings_with_one_sentence_both_count():
    findings = [Finding(Outcome.WRONG, "same"), Finding(Outcome.UNCHECKED, "same"), Finding(Outcome.CORRECT)]
    report = Report(None, findings, allowed=[Outcome.UNCHECKED])
    assert (report.exit_status, report.remarks()) == (1, ["same"])
