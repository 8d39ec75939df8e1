"""`moeperf compare` on runs with chosen times."""

import csv
import io
import json

import pytest
from made_runs import RELEASED, make_run

from pytest_moeperf.history.runs import read_run


def test_the_first_releases_run_opens_whole():
    run, saved = read_run(RELEASED), json.loads(RELEASED.read_text())
    assert [result.name.split("-")[0] for result in run.results] == ["layer", "export", "routed_gemm", "grouped_gemm"]
    assert [result.row.to_saved() for result in run.results] == [row["extra_info"] for row in saved["benchmarks"]]
    assert [list(result.samples) for result in run.results] == [row["stats"]["data"] for row in saved["benchmarks"]]


def test_verdicts_unmatched_rows_and_exit_codes(tmp_path, moeperf):
    make_run(tmp_path, 1, {"up": 1e-3, "down": 1e-3, "near": 1e-3, "gone": 1, "broken": 1}, rel_error=0.01)
    failed = {"failed": [{"name": "broken", "message": "wrong result"}], "complete": False}
    make_run(tmp_path, 2, {"up": 2e-3, "down": 5e-4, "near": 1.1e-3, "new": 1}, rel_error=0.02, status=failed)
    make_run(tmp_path, 3, {"up": 5e-4}, rel_error=0.01)
    code, out, _ = moeperf("compare", "1", "0002", "--json", "new/folder/out.json")
    result = json.loads((tmp_path / "new/folder/out.json").read_text())
    assert code == 1
    verdicts = {case["case"]: case["verdict"] for case in result["cases"]}
    assert verdicts == {"up": "slower", "down": "faster", "near": "unclear", "broken": "wrong"}
    assert [each["case"] for each in result["unmatched"]] == ["new", "gone"]
    for words in ("1 ms", "2.000", "1.00% -> 2.00%", "slower, less accurate", "0002 is incomplete", "moeperf ab"):
        assert words in out
    assert moeperf("compare", "1", "3")[0] == 0


def test_another_workload_is_not_compared(tmp_path, moeperf):
    make_run(tmp_path, 1, {"case": 2}, threads=1)
    make_run(tmp_path, 2, {"case": 1}, threads=8, workload="other")
    code, out, _ = moeperf("compare", "1", "2")
    assert code == 2
    assert "faster" not in out
    assert "the workload differs: threads: 1 -> 8" in out


def test_other_hardware_is_refused_unless_allowed(tmp_path, moeperf):
    make_run(tmp_path, 1, {"case": 1}, cpu="Old")
    make_run(tmp_path, 2, {"case": 1}, cpu="New")
    code, _, err = moeperf("compare", "1", "2")
    assert (code, err.splitlines()[1:]) == (2, ["  cpu: Old -> New"])
    code, out, _ = moeperf("compare", "1", "2", "--allow-other-hardware")
    assert code == 0
    assert "cpu: Old -> New" in out


def test_a_git_ref_stands_for_all_its_runs(tmp_path, moeperf, commit):
    first, second = commit("first"), commit("second")
    for number in range(1, 11):
        make_run(tmp_path, number, {"case": 1.1 if number > 5 else 1}, commit=second if number > 5 else first)
    make_run(tmp_path, 11, {}).write_text("{")
    code, out, err = moeperf("compare", "HEAD~1", "HEAD")
    assert code == 1
    assert "5+5" in out
    assert "0011_made.json is damaged" in err
    assert moeperf("compare", "5", "6")[0] == 0
    commit("third")
    assert "has no run of HEAD" in moeperf("compare", "HEAD~1", "HEAD")[2]


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda text: text[:-40], "is damaged"),
        (lambda text: "[]", "is not a saved run"),
        (lambda text: text.replace('"moeperf"', '"other"'), "not one of pytest-moeperf's"),
        (lambda text: text.replace('"schema": 1', '"schema": 2'), "upgrade pytest-moeperf"),
        (lambda text: text.replace('"data": [', '"data": [NaN, '), "is damaged"),
        (lambda text: text.replace('"data": [', '"data": [9, 9, 9, 9, '), "not that of its samples"),
        (lambda text: text.replace('"rel_error"', '"error"'), "rel_error"),
    ],
)
def test_a_damaged_or_foreign_file_is_named(tmp_path, moeperf, damage, message):
    path = make_run(tmp_path, 1, {"case": 1})
    (tmp_path / "bad.json").write_text(damage(path.read_text()))
    code, _, err = moeperf("compare", "1", "bad.json")
    assert code == 2
    assert "bad.json" in err
    assert message in err


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_file_as_an_editor_saves_it_reads_the_same(tmp_path, encoding):
    text = json.dumps(json.loads(RELEASED.read_text()), indent="\t")
    (tmp_path / "run.json").write_text(text, encoding=encoding, newline="\r\n")
    resaved, original = (
        [result.row for result in read_run(path).results] for path in (tmp_path / "run.json", RELEASED)
    )
    assert resaved == original


def test_names_stay_text(tmp_path, moeperf):
    name = '=1+1|<b>"x",\n\x1b[2J'
    for number in (1, 2):
        make_run(tmp_path, number, {name: 1}, message="[link](x) @all")
    (row,) = csv.DictReader(io.StringIO(moeperf("compare", "1", "2", "--format=csv")[1]))
    assert (row["case"], row["ratio"]) == ('\'=1+1|<b>"x",  [2J', "1.0")
    markdown = moeperf("compare", "1", "2", "--format=markdown")[1]
    assert r"=1+1\|\<b\>" in markdown
    assert r"\[link\](x)" in markdown
    assert "@all" not in markdown
    assert "\x1b" not in moeperf("compare", "1", "2")[1]


def test_other_numa_nodes_are_another_workload(tmp_path, moeperf):
    make_run(tmp_path, 1, {"case": 1})
    make_run(tmp_path, 2, {"case": 1}, numa_nodes=[0, 1])
    code, out, _ = moeperf("compare", "1", "2")
    assert code == 2
    assert "numa_nodes: [0] -> [0, 1]" in out
