"""Saved runs with counts from the emulated GPU. The sample is never edited."""

import copy
import json
from pathlib import Path

import msgspec
import pytest
from made_runs import make_run

from pytest_moeperf.runs.saved import read_run

SAMPLE = Path(__file__).parents[1] / "released/counted.json"
SAVED = json.loads(SAMPLE.read_text())


@pytest.fixture
def compare(moeperf, tmp_path):
    """Takes a function that edits the candidate's status, and compares that with the sample."""

    def with_edit(edit):
        document = copy.deepcopy(SAVED)
        edit(document["moeperf"])
        (tmp_path / "new.json").write_text(json.dumps(document))
        return moeperf("compare", str(SAMPLE), "new.json")

    return with_edit


def test_the_sample_opens_whole():
    assert json.loads(msgspec.json.encode(read_run(SAMPLE).status)) == SAVED["moeperf"]


def test_a_change_in_a_later_config_shows_and_fails_nothing(compare):
    status, output, _ = compare(
        lambda saved: saved["counted"][0]["calls"][1]["kernels"]["grouped_gemm"].update(spill_bytes=8)
    )
    pytest.LineMatcher(output.splitlines()).fnmatch_lines(
        ["*-t1, config 2", "spill bytes * 0 * 8 * new", "*1 changed, 3 unchanged*"]
    )
    assert status == 0


def test_a_config_that_went_is_named(compare):
    status, output, _ = compare(lambda saved: saved["counted"][0]["calls"].pop())
    assert (status, "config 2: only the baseline has this config" in output) == (0, True)


def test_a_case_that_was_to_be_counted_and_was_not_is_lost(compare):
    status, output, _ = compare(lambda saved: saved["counted"].pop())
    assert (status, "t32: lost, only the baseline has counts" in output) == (1, True)


def test_an_error_that_grew_fails(compare):
    status, output, _ = compare(lambda saved: saved["counted"][0].update(rel_error=0.5))
    assert (status, "grew from" in output) == (1, True)


def test_other_workloads_are_not_compared(compare):
    status, output, _ = compare(lambda saved: [counted.update(workload="other") for counted in saved["counted"]])
    assert (status, output.count("the workload or the emulated GPU differs")) == (2, 2)


@pytest.mark.parametrize("damage", [{"calls": []}, {"needed_flops": -1}, {"needed_bytes": 10**400}, {"gpu": None}])
def test_damaged_counts_are_refused(compare, damage):
    status, _, errors = compare(lambda saved: saved["counted"][0].update(damage))
    assert (status, "new.json is damaged" in errors) == (2, True)


def test_counts_are_never_set_against_times(moeperf, tmp_path):
    timed = make_run(tmp_path, 1, {counted["name"]: 1e-3 for counted in SAVED["moeperf"]["counted"]})
    status, output, _ = moeperf("compare", str(SAMPLE), str(timed))
    assert (status, "nothing was compared" in output) == (2, True)
    assert moeperf("report", str(SAMPLE), str(timed))[0] == 0
    assert all(heading in Path("report.html").read_text() for heading in ('id="cases"', 'id="counts"'))


@pytest.mark.parametrize(("floor", "is_noted"), [(0.9e-6, False), (3e-6, True)])
def test_a_time_near_the_timers_floor_is_noted(moeperf, tmp_path, floor, is_noted):
    for number in (1, 2):
        make_run(tmp_path, number, {"decode": 20e-6}, timer_floor_seconds=floor)
    assert ("3 us for an empty call, or up to 15% of its times" in moeperf("show", "1")[1]) == is_noted
    assert ("the timer's floor" in moeperf("compare", "1", "2")[1]) == is_noted
