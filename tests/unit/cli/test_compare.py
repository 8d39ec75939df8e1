"""`moeperf compare` on runs with chosen times."""

import csv
import io
import json

import msgspec
import pytest
from made_runs import RELEASED, controls, make_run

from pytest_moeperf import Arithmetic
from pytest_moeperf.core.errors import BadInput
from pytest_moeperf.render.comparison import FORMATS
from pytest_moeperf.render.speed_table import speed_tables
from pytest_moeperf.runs.comparison import compare_runs
from pytest_moeperf.runs.saved import read_run


def assert_whole(run, saved):
    for result, benchmark in zip(run.results, saved["benchmarks"], strict=True):
        assert benchmark["extra_info"].items() <= result.row.to_saved().items()
        assert str(result.row.declared) == benchmark["extra_info"]["arithmetic"]


def test_the_first_releases_run_opens_whole():
    run, saved = read_run(RELEASED), json.loads(RELEASED.read_text())
    assert [result.name.split("-")[0] for result in run.results] == ["layer", "export", "routed_gemm", "grouped_gemm"]
    assert_whole(run, saved)
    assert [list(result.samples) for result in run.results] == [row["stats"]["data"] for row in saved["benchmarks"]]


def test_a_run_with_rankings_controls_and_a_selection_opens_whole():
    path = RELEASED.with_name("audited.json")
    run, saved = read_run(path), json.loads(path.read_text())
    assert_whole(run, saved)
    assert msgspec.to_builtins(run.status) == saved["moeperf"] | {"stopped": [], "counted": []}
    assert {result.row.kernel: result.row.left_out for result in run.results} == {
        "torch.int8_prequantized": ["x"],
        "torch.expert": None,
    }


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
    assert [gap["case"] for gap in result["unmatched"]] == ["new", "gone"]
    for words in ("1 ms", "2.000", "1.00% -> 2.00%", "slower, less accurate", "0002 is incomplete", "moeperf ab"):
        assert words in out
    assert "1 inconclusive" in out
    assert [moeperf("compare", "1", "3", *more)[0] for more in ([], ["--allow-unclear"])] == [2, 0]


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
    code, out, _ = moeperf("compare", "1", "2", "--allow-other-hardware", "--allow-unclear")
    assert code == 0
    assert "cpu: Old -> New" in out


def test_a_git_ref_stands_for_all_its_runs(tmp_path, moeperf, commit):
    first, second = commit("first"), commit("second")
    for number in range(1, 11):
        seconds, own = (1.1, second) if number > 5 else (1, first)
        make_run(tmp_path, number, {"case": seconds + number / 1000}, commit=own, **controls(spread=1.1))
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


@pytest.fixture
def verdict(tmp_path, moeperf):
    def compare(base, new, *options):
        (case,) = json.loads(moeperf("compare", str(base), str(new), "--format=json", *options)[1])["cases"]
        return case["verdict"], case["note"]

    return compare


@pytest.mark.parametrize(
    ("seconds", "facts", "expected", "note"),
    [
        (1.2, controls(), "slower", ""),
        (1.2, controls(spread=1.4), "unclear", ""),
        (1.8, controls(1.8, 1.8), "unclear", "the machine was 1.8x slower"),
        (1.8, controls(1.8, 1), "unclear", "the machine was 1.3x slower"),
        (0.5, controls(0.5, 0.5), "unclear", "the machine was 2.0x faster"),
        (3.6, controls(1.2, 1.2, spread=1.9), "slower", "the machine was 1.2x slower"),
        (1.85, {}, "unclear", "no calibration workload"),
        (1.85, {**controls(), "controls_version": "2"}, "unclear", "no calibration workload"),
        (3, {}, "slower", "no calibration workload"),
        (30, {**controls(), "starved": 0.5, "other_load": 1, "cores_wanted": 2}, "unclear", "from the candidate"),
        (2, {**controls(), "starved": 0.5, "other_load": 1, "cores_wanted": 1}, "unclear", "from the candidate"),
        (3, {**controls(), "starved": 0.5, "other_load": 1, "cores_wanted": 1}, "slower", "from the candidate"),
        (2, {**controls(), "starved": 0.5, "other_load": 0, "cores_wanted": 2}, "slower", ""),
    ],
)
def test_only_a_change_beyond_the_machines_own_is_called(tmp_path, verdict, seconds, facts, expected, note):
    make_run(tmp_path, 1, {"case": 1}, **controls())
    make_run(tmp_path, 2, {"case": seconds}, **facts)
    assert verdict(1, 2)[0] == expected
    assert note in verdict(1, 2)[1]


def test_a_change_in_the_variables_of_a_server_is_named(tmp_path, verdict):
    make_run(tmp_path, 1, {"case": 1}, environment={"KEPT": "1", "CHANGED": "1"})
    make_run(tmp_path, 2, {"case": 1}, environment={"KEPT": "1", "CHANGED": "2", "ADDED": "1"})
    assert "server environments differ in ADDED, CHANGED" in verdict(1, 2)[1]


@pytest.mark.parametrize(
    ("repeats", "seconds", "alone", "with_repeats"),
    [([1, 1.3, 0.9, 1.25, 0.95], 1.25, "slower", "unclear"), ([1, 1.01, 0.99, 1.005] * 3, 1.1, "unclear", "slower")],
)
def test_the_spread_is_learnt_from_repeated_runs_of_that_machine(
    tmp_path, verdict, repeats, seconds, alone, with_repeats
):
    make_run(tmp_path, 1, {"case": 1.0001}, commit="b" * 40, **controls())
    make_run(tmp_path, 2, {"case": seconds + 0.0001}, commit="c" * 40, **controls())
    for cpu, expected in (("another", alone), (None, with_repeats)):
        for number, time in enumerate(repeats, 3):
            make_run(tmp_path, number, {"case": time}, cpu=cpu, **controls())
        assert verdict(1, 2)[0] == expected


def test_runs_that_were_measured_together_are_compared_as_pairs(tmp_path, moeperf, verdict):
    offsets = [0.0225 + step / 2000 for step in range(-6, 7)]
    make_run(tmp_path, 1, {"case": 1}, paired={"x": [-offset for offset in offsets]}, paired_risk=0.005)
    make_run(tmp_path, 2, {"case": 1.045}, commit="b" * 40, paired={"x": offsets}, paired_risk=0.005)
    make_run(tmp_path, 3, {"case": 1.045}, commit="c" * 40, paired={"y": offsets}, paired_risk=0.005)
    assert verdict(1, 2)[0] == "slower"
    assert verdict(1, 3)[0] == "unclear"
    assert moeperf("report", "1", "2")[0] == 0
    assert "1 slower" in (tmp_path / "report.html").read_text()
    assert "+4.6%" in (tmp_path / "report.html").read_text()


def test_a_users_own_value_under_the_name_of_a_field_is_kept(tmp_path):
    (result,) = read_run(make_run(tmp_path, 1, {"case": 1}, device=0, scale="large")).results
    assert result.row.to_saved()["device"] == 0
    assert result.row.to_saved()["scale"] == "large"


def test_show_prints_a_released_run_again(tmp_path, moeperf):
    code, out, _ = moeperf("show", str(RELEASED), "--json=rows.json")
    assert code == 0
    assert "layer e8k2h1024i512: 8 experts, 1024 x 512, 32 tokens, 1 thread, warm cache" in out
    assert len(json.loads((tmp_path / "rows.json").read_text())["rows"]) == 4
    make_run(tmp_path, 1, {"case": 1}, model_experts=256)
    assert "did not have the model's load" in moeperf("show", "1")[1]


def test_a_drift_is_followed_through_runs_that_were_paired_only_with_their_neighbours(tmp_path, moeperf):
    for number in range(1, 5):
        paired = {str(number): [0.02 + step / 1000 for step in range(-3, 4)], str(number + 1): [0] * 7}
        make_run(tmp_path, number, {"case": 1.02**number}, commit=str(number) * 40, paired=paired, paired_risk=0.005)
    moeperf("report")
    assert "1.06 (1.05 to 1.07)" in (tmp_path / "report.html").read_text()


def test_a_speed_up_does_not_hide_a_drift_from_the_report(tmp_path, moeperf):
    for number, level in enumerate([0, -0.05, -0.03, -0.01, 0.01, 0.03, 0.05], 1):
        paired = {"together": [level + (-1) ** number * step / 2000 for step in range(-3, 4)]}
        make_run(tmp_path, number, {"case": 1 + level}, commit=str(number) * 40, paired=paired, paired_risk=0.005)
    moeperf("report")
    opening = (tmp_path / "report.html").read_text().partition('id="cases"')[0]
    assert ("1111111 → 2222222" in opening, "1111111 → 7777777" in opening) == (True, True)


def test_the_latest_run_says_whether_a_case_is_wrong(tmp_path, moeperf):
    failed = {"failed": [{"name": "case", "message": "wrong result"}]}
    make_run(tmp_path, 1, {"case": 1})
    make_run(tmp_path, 2, {"other": 1}, status=failed)
    make_run(tmp_path, 3, {"case": 1})
    make_run(tmp_path, 4, {"other": 1}, status=failed)
    code, out, _ = moeperf("compare", "1", "2,3", "--allow-unclear")
    assert code == 0
    assert "case failed in run 0002, and passed in a later one" in out
    assert moeperf("compare", "1", "3,4")[0] == 1


@pytest.mark.parametrize(
    ("base", "new", "coarser"),
    [
        ({}, {"activations": "fp8"}, True),
        ({"activations": "int8"}, {"activations": "fp8"}, True),
        ({"activations": "int8", "group": 32}, {"activations": "int8"}, True),
        ({"intermediates": "fp32"}, {}, True),
        ({}, {"weights": "bf16"}, True),
        ({}, {"partial_sums": 8}, True),
        ({"down_slices": 2}, {"down_slices": 2, "rounded_total": True}, True),
        ({"activations": "int8", "group": 32}, {"activations": "int8", "group": 32, "activation_scales": "fp16"}, True),
        ({"activations": "int8"}, {"activations": "int8", "offset_on_exact_input": True}, True),
        ({}, {"activations": "bf16", "intermediates": "bf16"}, False),
        ({"activations": "fp8", "group": 128}, {"intermediates": "fp32"}, False),
    ],
)
def test_a_coarser_declaration_is_flagged(tmp_path, moeperf, base, new, coarser):
    for number, declared in enumerate((Arithmetic(**base), Arithmetic(**new)), 1):
        # The base has only the words, as earlier releases saved them.
        saved = {"declared": vars(declared)} if number == 2 else {}
        path = make_run(tmp_path, number, {"case": 1}, arithmetic=str(declared), format="int4", **saved)
        assert read_run(path).results[0].row.declared == declared
    _, out, _ = moeperf("compare", "1", "2", "--json=out.json")
    (case,) = json.loads((tmp_path / "out.json").read_text())["cases"]
    assert (case["coarser"], case["new_declared"]) == (coarser, Arithmetic(**new).brief)
    assert ("became coarser" in out) == coarser
    assert f"{Arithmetic(**base)} -> {Arithmetic(**new)}" in out


def leaves(value, path=()):
    yield path
    if isinstance(value, dict | list):
        for key, inner in value.items() if isinstance(value, dict) else list(enumerate(value))[:1]:
            yield from leaves(inner, (*path, key))


@pytest.mark.parametrize(
    "wrong",
    [None, "0001-01-01T00:00:00+14:00", "9999-12-31T23:59:59-14:00", -1, 0, 10**400, [[]], {"a": {}}],
    ids=lambda wrong: repr(wrong)[:12],
)
def test_a_run_with_any_one_field_spoilt_is_refused_by_name_or_still_read(tmp_path, wrong):
    sound, path, refusals = read_run(RELEASED.with_name("audited.json")), tmp_path / "spoilt.json", []
    whole = sound.path.read_text()
    for *parents, last in filter(None, leaves(json.loads(whole))):
        if parents[:2] == ["machine_info", "cpu"]:
            continue
        inner = document = json.loads(whole)
        for key in parents:
            inner = inner[key]
        inner[last] = wrong
        path.write_text(json.dumps(document))
        try:
            spoilt = read_run(path)
        except BadInput as refusal:
            refusals.append(str(refusal))
        else:
            assert len([*speed_tables([result.row for result in spoilt.results], 120)]) >= len(spoilt.results)
            for pair in (([spoilt], [sound]), ([sound], [spoilt])):
                assert "At a threshold of 3%" in FORMATS["terminal"](compare_runs(*pair, 0.03, None))
    assert refusals
    assert [message for message in refusals if path.name not in message] == []
