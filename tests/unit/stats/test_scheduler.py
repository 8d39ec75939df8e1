"""Which jobs take turns, when that stops, and what it shows. The times are made up and seeded."""

from itertools import pairwise
from unittest.mock import Mock

import pytest
from fake_timing import FakeSampler

from pytest_moeperf.core.errors import Interrupted
from pytest_moeperf.stats.evidence import Evidence
from pytest_moeperf.stats.rules import Fastest, Once, Ranking, Steps
from pytest_moeperf.stats.scheduler import schedule


def scheduled(rule, sampler):
    return schedule(rule, sampler, Evidence(tuple(range(len(sampler.times)))))


def table(evidence):
    """Each job from the fastest on, with its time over the first job's, and the jobs that it is tied with."""
    order = evidence.fastest_first()
    ties = {
        job: [other for other in sorted(order) if other != job and evidence.change(job, other).tied] for job in order
    }
    return [(job, round(evidence.change(min(order), job).ratio, 1), ties[job]) for job in order]


@pytest.mark.parametrize(
    ("room", "groups"),
    [(5, [(0, 1, 2, 3, 4)]), (3, [(0, 1, 2), (0, 3, 4)]), (2, [(0, 1), (0, 2), (0, 3), (0, 4)])],
)
def test_a_table_is_the_same_however_many_fit_at_once(room, groups):
    sampler = FakeSampler([1, 0.5, 2, 0.51, 1.2], room, noise=0.002)
    assert table(scheduled(Once(), sampler)) == [(1, 0.5, [3]), (3, 0.5, [1]), (0, 1, []), (4, 1.2, []), (2, 2, [])]
    assert sampler.groups == groups


def test_a_small_gain_is_shown_by_timing_only_the_tied_jobs_again():
    sampler = FakeSampler([2, 1, 0.97, 0.5], noise=0.002)
    assert table(scheduled(Once(), FakeSampler(sampler.times, noise=0.002)))[1:3] == [(2, 0.5, [1]), (1, 0.5, [2])]
    assert not any(ties for _, _, ties in table(scheduled(Ranking(100), sampler)))
    assert {*sampler.groups[1:]} == {(0, 1, 2)}


@pytest.mark.parametrize("noise", [0.002, 0.012])
def test_equal_jobs_stay_tied_and_their_interval_follows_the_spread_of_their_loads(noise):
    changes = [scheduled(Ranking(100), FakeSampler([1, 1], noise=noise, seed=seed)).change(0, 1) for seed in range(100)]
    assert sum(not change.tied for change in changes) <= 4
    # The rounds of one load add 0.002 of their own.
    assert noise < sorted(change.margin for change in changes)[50] < 3 * (noise + 0.002)


def test_a_tie_is_left_alone_when_the_time_is_up():
    scheduled(Ranking(3), sampler := FakeSampler([1, 1]))
    assert sampler.groups == [(0, 1)]


def test_a_lone_job_is_timed_once():
    assert scheduled(Once(), sampler := FakeSampler([1])).running == (0,)
    assert sampler.groups == [(0,)]


def test_when_the_first_job_fails_the_next_takes_its_place():
    sampler = FakeSampler([1, 2, 4, 8], room=2, noise=0.002, fails_in={0: 2})
    assert table(scheduled(Once(), sampler)) == [(1, 1, []), (2, 2, []), (3, 4, [])]
    assert sampler.groups == [(0, 1), (0, 2), (1, 2), (1, 3)]


def test_a_job_that_fits_beside_no_other_is_timed_alone_and_not_ranked():
    sampler = FakeSampler([1, 2, 3], too_large=(1,), noise=0.002)
    assert table(scheduled(Once(), sampler)) == [(0, 1, []), (2, 3, [])]
    assert sampler.groups == [(1,), (0, 2)]


def test_a_survey_stops_before_it_overruns_its_time():
    scheduled(Once(seconds=7), sampler := FakeSampler([1] * 9, room=3))
    assert sampler.groups == [(0, 1, 2), (0, 3, 4)]


@pytest.mark.parametrize(
    ("ratio", "seconds", "outcome", "repetitions"),
    [
        (1.5, 90, "slower", 6),
        (0.5, 90, "faster", 6),
        (1, 90, "same", 6),
        (1.04, 90, "slower", 13),
        (1.03, 50, "unclear", 25),
        (1.03, 1000, "unclear", 120),
        (1.5, 0, "slower", 3),
    ],
)
def test_two_builds_take_turns_until_they_are_clear_or_the_time_is_up(ratio, seconds, outcome, repetitions):
    rule = Steps(0.03, seconds)
    evidence = scheduled(rule, FakeSampler([1, ratio], noise=0.005))
    assert (evidence.change(0, 1, 0.03, rule.risk).outcome, len(evidence.repetitions)) == (outcome, repetitions)


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize("room", [12, 4])
def test_a_series_marks_its_one_real_step_and_spends_most_on_it(seed, room):
    rule, sampler = Steps(0.03, 360), FakeSampler([1] * 7 + [1.05] * 5, room, seed=seed)
    evidence = scheduled(rule, sampler)
    steps = {new: evidence.change(base, new, 0.03, rule.risk) for base, new in pairwise(range(12))}
    assert {new: change.outcome for new, change in steps.items() if not change.tied} == {7: "slower"}
    assert max(map(len, sampler.groups)) == room
    assert evidence.seconds < 250


def test_the_ends_of_a_series_are_interleaved_even_where_only_two_fit():
    rule = Steps(0.03, 360)
    evidence = scheduled(rule, FakeSampler([1.01**number for number in range(8)], room=2, noise=0.005))
    assert evidence.change_over_repetitions(0, 7, 0.03, rule.risk).outcome == "slower"


@pytest.mark.parametrize(("overtime", "outcome", "repetitions"), [(0, "unclear", 9), (500, "slower", 37)])
def test_a_case_that_a_gate_can_neither_pass_nor_fail_gets_the_overtime(overtime, outcome, repetitions):
    rule = Steps(0.03, seconds=1, overtime=overtime)
    evidence = scheduled(rule, FakeSampler([1, 1.3], noise=0.3, seed=1))
    assert (evidence.change(0, 1, 0.03, rule.risk).outcome, len(evidence.repetitions)) == (outcome, repetitions)


def test_a_narrow_interval_gets_none_of_the_overtime():
    evidence = scheduled(Steps(0.03, 50, overtime=1000), FakeSampler([1, 1.03], noise=0.005))
    assert len(evidence.repetitions) == 25


@pytest.mark.parametrize(("left", "cases", "shares"), [(270, 3, (90, 120)), (250, 1, (90, 160)), (-5, 2, (30, 0))])
def test_an_open_case_may_use_what_the_others_do_not_need(left, cases, shares):
    rule = Steps(0.03, 90, 3).within(left, cases)
    assert (rule.seconds, rule.overtime) == shares


def test_an_interruption_keeps_the_finished_repetitions():
    sampler = FakeSampler([1, 2])
    sampler.repeat = Mock(side_effect=[sampler.repeat((0, 1)), KeyboardInterrupt])
    with pytest.raises(Interrupted) as interruption:
        scheduled(Steps(0.03, 90), sampler)
    assert interruption.value.finished.fastest_first() == [0, 1]


def test_a_build_that_fails_is_stepped_over():
    evidence = scheduled(Steps(0.03, 90), sampler := FakeSampler([1, 1, 2], fails_in={1: 1}))
    assert (evidence.running, evidence.change(0, 2, 0.03).outcome) == ((0, 2), "slower")
    assert sampler.groups == [(0, 1, 2), *[(0, 2)] * 5]


def test_only_close_rivals_are_timed_again():
    sampler = FakeSampler([2, 1.07, 1, 1.4, 1.005], noise=0.004)
    evidence = schedule(rule := Fastest(100), sampler, scheduled(Once(), sampler))
    leader, *others = evidence.fastest_first()
    assert leader in (2, 4)
    assert [evidence.change(leader, job, 0.03, rule.steps.risk).outcome for job in others] == ["same", *["slower"] * 3]
    assert [len(evidence.shared(job)) for job in (0, 3)] == [1, 1]
    assert min(len(evidence.shared(job)) for job in (1, 2, 4)) >= 6


def test_without_time_the_survey_stands():
    sampler = FakeSampler([1, 1.01])
    assert schedule(Fastest(-1), sampler, scheduled(Once(), sampler)).change(0, 1).tied
    assert len(sampler.groups) == 1
