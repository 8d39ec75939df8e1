"""Each kind of outcome, through pytest and every command. Kernels are really checked, and their times are made up."""

from dataclasses import replace
from itertools import cycle
from unittest.mock import Mock

import pytest
from projects import BENCH, json_of, saved
from scripted_kernel import FolderWorker, behaviour

from pytest_moeperf.measure import pool
from pytest_moeperf.ops.layer import Layer

KERNEL, TINY = "scripted_kernel:Scripted", "experts=4,top_k=2,hidden=256,intermediate=128"
CHOICE = f"--moe-kernel={KERNEL}"
ENTRIES = ("pytest", "pytest --moe-compare", "compare", "ab", "history", "bisect", "pick", "tune", "replay")
# What the baseline does, what the candidate does, and the status of each of the entries. Those that compare nothing get
# the candidate alone. pytest's 4 is for a baseline that was never saved.
TABLE = [
    ("right", "right",         (0, 0, 0, 0, 0, 0, 0, 0, 0)),
    ("right", "slower",        (0, 1, 1, 1, 1, 1, 0, 0, 0)),
    ("right", "unclear",       (0, 2, 2, 2, 2, 2, 0, 0, 0)),
    ("right", "less accurate", (0, 1, 1, 1, 1, 1, 0, 0, 0)),
    ("right", "wrong",         (1, 1, 1, 1, 1, 1, 1, 1, 1)),
    ("wrong", "wrong",         (1, 1, 1, 2, 2, 2, 1, 1, 1)),
    ("wrong", "right",         (0, 0, 0, 0, 0, 0, 0, 0, 0)),
    ("right", "refuses one",   (0, 1, 1, 1, 1, 1, 0, 0, 0)),
    ("right", "refuses",       (2, 1, 2, 1, 1, 1, 2, 2, 2)),
    ("right", "missing",       (2, 1, 2, 1, 1, 1, 2, 2, 2)),
    ("missing", "missing",     (2, 4, 2, 2, 2, 2, 2, 2, 2)),
    ("right", "unloadable",    (2, 2, 1, 1, 1, 1, 2, 2, 2)),
    ("right", "stopped once",  (0, 0, 0, 0, 0, 0, 0, 0, 0)),
    ("right", "stopped",       (2, 2, 2, 2, 2, 2, 2, 2, 2)),
]  # fmt: skip


@pytest.fixture
def project(run_here, pytester, commit, short_sweep, times, monkeypatch):
    """Makes a commit for each behaviour. pytest saves a run of the first."""
    monkeypatch.setattr(pool, "Subprocess", lambda process, *_: FolderWorker(process))
    # Every build runs the installed adapter here. What they load is the subject of test_same_code.py.
    monkeypatch.setattr("pytest_moeperf.measure.same_code.code_of", lambda *_: None)
    monkeypatch.setattr("pytest_moeperf.core.machine.cache_capacity", lambda: 1)
    monkeypatch.setenv("XDG_CACHE_HOME", str(pytester.mkdir(".cache")))
    pytester.makepyfile(test_it=BENCH.replace("tokens=2", "tokens=[1, 3]"))
    (pytester.path / ".gitignore").write_text("*\n!*.py\n!behaviour\n")
    wild = cycle([0.2e-3, 1.15e-3, 6e-3])

    def time_of(job):
        does = behaviour(job.spec.process.folder)
        if does == "unclear":
            # One run has a wide interval anyway. Builds that are interleaved need times that jump about.
            return next(wild) if job.spec.process.folder else 1.15e-3
        return 2e-3 if does == "slower" else 1e-3

    def make(*behaviours, save=False):
        commits = []
        for does in behaviours:
            (pytester.path / "behaviour").write_text(does)
            commits.append(commit(does))
            if save and len(commits) == 1:
                run_here(CHOICE, "--benchmark-json=base.json")
        return commits

    times.of = time_of
    return make


@pytest.fixture
def status(run_here, moeperf):
    def of(entry, *options):
        builds = {"history": ["HEAD~1..HEAD", "-o=trend.svg"]}.get(entry, ["HEAD~1", "HEAD"])
        if entry in ("pytest", "pytest --moe-compare"):
            prefixed = [option.replace("--", "--moe-") for option in options]
            compare = ["--moe-compare=base.json"] if entry == "pytest --moe-compare" else []
            return run_here(CHOICE, *compare, *prefixed).ret
        if entry == "compare":
            run_here(CHOICE, "--benchmark-json=new.json")
        arguments = {
            "compare": ["base.json", "new.json"],
            "pick": [TINY, f"--kernel={KERNEL}", "--prompt=16"],
            "tune": [KERNEL, f"--model={TINY}", "--tokens=1", "--threads=1"],
            "replay": [KERNEL, f"--model={TINY}"],
        }.get(entry, [*builds, "--time=20", "--", CHOICE])
        return moeperf(entry, "--json=found.json", *options, *arguments)[0]

    return of


@pytest.mark.parametrize(("base", "new", "expected"), TABLE, ids=[f"{base}-{new}" for base, new, _ in TABLE])
def test_each_outcome_has_its_status_everywhere(project, status, pytester, monkeypatch, base, new, expected):
    # `replay` has no worker, and so must get the error as one would report it.
    monkeypatch.setattr(pool, "InProcess", FolderWorker)
    project(base, new, save=True)
    statuses = {}
    for entry in ENTRIES:
        (pytester.path / "once").unlink(missing_ok=True)
        statuses[entry] = status(entry)
    assert statuses == dict(zip(ENTRIES, expected, strict=True))


@pytest.mark.parametrize(
    ("new", "option"),
    [("unclear", "--allow-unclear"), ("less accurate", "--allow-less-accurate"), ("refuses one", "--allow-lost")],
)
def test_an_option_allows_it_in_every_regression_check(project, status, new, option):
    project("right", new, save=True)
    assert {entry: status(entry, option) for entry in ENTRIES[1:6]} == dict.fromkeys(ENTRIES[1:6], 0)


@pytest.mark.parametrize(
    ("bad", "verdict"),
    [
        ("refuses one", "lost"),
        ("less accurate", "less_accurate"),
        ("less accurate at 65", "less_accurate"),
        ("refuses 65", "lost"),
    ],
)
def test_bisect_finds_the_commit_of_each_kind(project, moeperf, pytester, bad, verdict):
    commits = project("right", "right", bad, bad)
    assert moeperf("bisect", commits[0], "HEAD", "--json=found.json", "--", CHOICE)[0] == 1
    assert [json_of(pytester, "found.json")[key] for key in ("culprit", "verdict")] == [commits[2], verdict]


@pytest.mark.parametrize("new", ["right", "unloadable"])
def test_a_baseline_that_does_not_load_shows_nothing_of_the_candidate(project, status, new):
    project("unloadable", new)
    assert [*map(status, ("ab", "history", "bisect"))] == [2, 2, 2]


def test_an_interrupted_comparison_keeps_its_repetitions(project, status, pytester, monkeypatch):
    project("right", "slower")
    monkeypatch.setattr("pytest_moeperf.stats.rules.Steps._wants_more", Mock(side_effect=KeyboardInterrupt))
    assert status("ab") == 130
    assert [(case["verdict"], case["new_runs"]) for case in json_of(pytester, "found.json")["cases"]] == [("slower", 3)]


def test_bisect_steps_over_a_commit_that_the_machine_stops(project, moeperf, pytester):
    commits = project("right", "stopped", "right", "wrong")
    moeperf("bisect", commits[0], "HEAD", "--json=found.json", "--", CHOICE)
    assert json_of(pytester, "found.json")["culprit"] == commits[3]


@pytest.mark.parametrize(("new", "code"), [("one width", 0), ("one width, wrong at 65", 1)])
def test_a_kernel_of_one_width_is_swept_at_that_width(project, moeperf, new, code):
    project("one width", new)
    assert moeperf("ab", "HEAD~1", "HEAD", "--", CHOICE, f"--moe-model={TINY.replace('256', '640')}")[0] == code


def test_a_sweep_that_checks_nothing_is_not_green(project, status, own_sweep):
    own_sweep("")
    project("right", "right")
    assert [status("ab"), status("bisect"), status("tune"), status("ab", "--allow-unchecked")] == [2, 2, 2, 0]


SWEEP = """
import os, pytest
from scripted_kernel import behaviour

@pytest.mark.parametrize("name", ["a", "b"])
@pytest.mark.moe_cases(tokens=[2, 65])
def test_it(moe_kernel, tmp_path, name, request):
    (tmp_path / name).touch()
    {last_line}
"""


@pytest.mark.parametrize(
    ("last_line", "code"),
    [
        ("moe_kernel.check()", 0),
        ("assert name == 'a' or behaviour(moe_kernel._job.spec.process.folder) != 'right'", 1),
        ("pytest.exit('enough', 0)", 2),
        ("request.addfinalizer(lambda: 1 / 0)", 2),
        ("os._exit(0)", 2),
        ("not python(", 2),
    ],
)
def test_the_sweep_is_real_pytest_and_passes_only_if_all_of_it_did(project, status, own_sweep, last_line, code):
    own_sweep(SWEEP.format(last_line=last_line))
    project("right at first", "right")
    assert [status("ab"), status("bisect"), status("tune")] == [code] * 3


@pytest.mark.parametrize(
    ("base", "new", "code", "verdicts"),
    [
        ("wrong at 2, wrong at 65", "wrong at 2", 0, {"t2": "broken_on_both", "t65": "fixed"}),
        ("wrong at 65", "wrong at 2", 1, {"t2": "wrong", "t65": "fixed"}),
        ("wrong at 65", "worse at 65", 1, {"t65": "less_accurate"}),
        ("wrong at 65", "refuses 65", 0, {"t65": "refused"}),
        ("wrong at 3", "wrong at 3", 0, {"t3": "broken_on_both"}),
    ],
)
def test_accuracy_is_compared_whatever_the_known_faults_say(project, moeperf, pytester, base, new, code, verdicts):
    pytester.makefile(".toml", faults='[[fault]]\nkernel = "mine.*"\nwhen = "tokens > 1"\ndescription = "off"')
    project(base, new)
    options = ["--json=found.json", "--", CHOICE, "--moe-faults=faults.toml"]
    status = moeperf("ab", "HEAD~1", "HEAD", *options)[0]
    untimed = [case for case in json_of(pytester, "found.json")["cases"] if case["ratio"] is None]
    assert (status, {case["case"].rpartition("-")[2][:-1]: case["verdict"] for case in untimed}) == (code, verdicts)


def test_history_and_bisect_name_the_commit_that_broke_a_case_beside_an_old_fault(project, moeperf, pytester):
    commits = project("wrong at 2", "wrong at 2, wrong at 65", "wrong at 65")
    code, out, _ = moeperf("history", "HEAD~2..HEAD", "-o=trend.svg", "--json=found.json", "--", CHOICE)
    swept = [(step["commit"], step["verdict"]) for step in json_of(pytester, "found.json")["steps"] if step["swept"]]
    assert (code, sorted(swept)) == (1, sorted([(commits[1], "wrong"), (commits[2], "fixed")]))
    assert "1 fixed, 1 newly broken, 3 still correct" in out
    assert moeperf("bisect", commits[0], "HEAD", "--json=found.json", "--", CHOICE)[0] == 1
    assert json_of(pytester, "found.json")["culprit"] == commits[1]


def test_a_feature_that_the_candidate_no_longer_declares_is_lost(project, moeperf, own_sweep, monkeypatch):
    own_sweep(SWEEP.format(last_line="moe_kernel.check()").replace("tokens=[2, 65]", "routing=['same', 'skipped']"))
    # The checkout's adapter is the candidate's, and only the baseline's has the feature.
    monkeypatch.setattr("scripted_kernel.Scripted.features", ())
    declared = {"older": (("features", ("skipped_ids",)),), "right": (("features", ()),)}
    monkeypatch.setattr("pytest_moeperf.worker.host.declarations_of", lambda _: declared[behaviour()])
    project("older", "right")
    code, out, _ = moeperf("ab", "HEAD~1", "HEAD", "--", CHOICE)
    assert (code, "2 lost, 2 still correct" in out) == (1, True)


OTHER_CASES = """
from dataclasses import replace
from contextlib import suppress
import pytest

@pytest.mark.moe_cases(tokens=1, sweep="quick")
def test_fine(moe_kernel):
    moe_kernel.check()

@pytest.mark.moe_cases(tokens=1, sweep="standard")
def test_others(moe_kernel, moe_case):
    with suppress(AssertionError):
        moe_kernel.on(replace(moe_case, tokens=65)).check()
    moe_kernel.on(replace(moe_case, tokens=2)).check()
"""


def test_the_standard_sweep_is_wider_and_judges_each_case_of_a_test(project, moeperf, own_sweep):
    own_sweep(OTHER_CASES)
    project("wrong at 2", "wrong at 2, wrong at 65")
    assert moeperf("ab", "HEAD~1", "HEAD", "--", CHOICE)[0] == 0
    code, out, _ = moeperf("ab", "HEAD~1", "HEAD", "--", CHOICE, "--moe-sweep=standard")
    assert (code, "1 newly broken, 1 broken on both" in out) == (1, True)


def test_the_environment_cannot_narrow_the_sweep(project, moeperf, monkeypatch):
    monkeypatch.setenv("PYTEST_ADDOPTS", "--deselect=test_layer.py")
    project("one width", "one width, wrong at 65")
    assert moeperf("ab", "HEAD~1", "HEAD", "--", CHOICE, f"--moe-model={TINY.replace('256', '640')}")[0] == 1


def test_pick_confirms_a_kernel_of_one_width_at_that_width(project, moeperf, monkeypatch):
    project("one width")
    arguments = ["pick", "experts=64,top_k=2,hidden=640,intermediate=128", f"--kernel={KERNEL}", "--prompt=16"]
    assert moeperf(*arguments)[0] == 0
    monkeypatch.setattr(
        "scripted_kernel.Scripted.unsupported", lambda _, case: "too many" if case.experts == 64 else ""
    )
    code, out, _ = moeperf(*arguments)
    assert code == 2
    assert "with all the model's experts, too many" in out


def test_a_named_kernel_must_run_even_if_another_does(project, run_here, moeperf):
    project("missing", "missing")
    both = f"{KERNEL},torch.int4"
    assert run_here(f"--moe-kernel={both}").ret == 2
    assert run_here(f"--moe-kernel={both}", "--moe-allow-unchecked").ret == 0
    assert moeperf("ab", "HEAD~1", "HEAD", "--", f"--moe-kernel={both}")[0] == 2
    assert moeperf("pick", TINY, f"--kernel={both}", "--prompt=16")[0] == 2


def test_a_known_fault_excuses_only_its_kind_and_keeps_the_kernel_out_of_a_ranking(project, run_here, pytester):
    pytester.makefile(
        ".toml", faults='[[fault]]\nkernel = "mine.*"\nwhen = "False"\nsometimes = "True"\ndescription = "off"'
    )
    options = [f"{CHOICE},torch.int4,torch.int8", "--moe-faults=faults.toml", "-kt1"]
    project("wrong")
    run_here(*options).assert_outcomes(xfailed=1, passed=2)
    project("breaks a rule")
    run_here(*options).stdout.fnmatch_lines(['*its `kind` does not include "broken_rule"*', "*1 failed, 2 passed*"])
    project("right")
    run_here(*options, "--benchmark-json=run.json").stdout.fnmatch_lines(["mine.scripted: it is not ranked*"])
    rows = [benchmark["extra_info"] for benchmark in json_of(pytester, "run.json")["benchmarks"]]
    assert {row["kernel"] for row in rows if "speedup" in row} == {"torch.int4", "torch.int8"}


def test_a_case_whose_expected_output_is_zero_is_no_pass_and_has_no_time(project, run_here, pytester, monkeypatch):
    drawn = Layer.batches
    monkeypatch.setattr(Layer, "batches", lambda *given: [replace(batch, x=0 * batch.x) for batch in drawn(*given)])
    pytester.makepyfile(
        test_check=BENCH.replace(", moe_benchmark", "").replace("moe_benchmark(moe_kernel)", "moe_kernel.check()")
    )
    project("wrong")
    result = run_here(CHOICE, "--benchmark-json=run.json")
    result.assert_outcomes(skipped=3)
    assert (result.ret, (pytester.path / "run.json").exists()) == (2, False)


@pytest.mark.parametrize(
    ("entry", "finished"), [("pick", "mine.scripted@knob=0  int8"), ("tune", "Timed once at 1 token")]
)
def test_an_interrupted_choice_gives_what_was_finished(project, moeperf, pytester, monkeypatch, entry, finished):
    def interrupt(*_):
        raise KeyboardInterrupt

    project("right")
    for rule in ("Fastest", "Again"):
        monkeypatch.setattr(f"pytest_moeperf.stats.rules.{rule}.wanted", interrupt)
    arguments = [TINY, f"--kernel={KERNEL}@knob=0"] if entry == "pick" else [KERNEL, f"--model={TINY}"]
    code, out, _ = moeperf(entry, *arguments, "--json=found.json")
    assert (code, json_of(pytester, "found.json")["interrupted"]) == (130, True)
    assert finished in out


def test_builds_take_turns_in_pairs_where_the_budget_holds_no_more(project, moeperf, pytester):
    project("right", "right", "right", "right")
    for budget, sizes in (("4GiB", [1, 1, 1, 1]), ("800MiB", [2, 2, 2, 2])):
        line = ["HEAD~3..HEAD", "-o=trend.svg", "--no-accuracy", "--", CHOICE, "-kt1", f"--moe-memory={budget}"]
        assert moeperf("history", *line)[0] == 0
        assert [len(run.results[0].row.paired) for run in saved(pytester)[-4:]] == sizes
