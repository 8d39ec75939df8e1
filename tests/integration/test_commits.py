"""`ab`, `history` and `bisect` in a real repository, whose commits each have a made-up time in a file."""

import json
import os
import subprocess
import sys

import pytest
from projects import BENCH, json_of, saved

from pytest_moeperf import KernelFailure
from pytest_moeperf.adapters.torch.layer import Int4
from pytest_moeperf.core.hardware import cpu_name

CASE = "test_it[layer-torch.int4-int4-e4k2h256i128-t2]"


@pytest.fixture
def series(run_here, pytester, commit, times, monkeypatch):
    """Makes commits with these times in milliseconds. A text is a failure, and None does not build."""
    # Every build runs the installed kernel here, which the commands would otherwise refuse.
    monkeypatch.setattr("pytest_moeperf.measure.same_code.code_of", lambda *_: None)
    monkeypatch.setenv("XDG_CACHE_HOME", str(pytester.mkdir(".cache")))
    pytester.makepyfile(test_it=BENCH)
    (pytester.path / ".gitignore").write_text("*\n!*.py\n!time\n")

    def time_of(job):
        text = (job.spec.process.folder / "time").read_text()
        return float(text) / 1000 if text[0].isdigit() else KernelFailure(text)

    def make(*milliseconds):
        files = ((pytester.path / "time").write_text(str(time)) for time in milliseconds)
        return [commit(f"Commit {number}") for number, _ in enumerate(files)]

    times.of = time_of
    return make


@pytest.fixture
def command(moeperf, pytester, monkeypatch):
    # An environment with pip takes seconds to make, and these builds install nothing.
    monkeypatch.setattr("venv.EnvBuilder._setup_pip", lambda *_: None)

    def call(name, *arguments):
        code, out, _ = moeperf(name, "--json=found.json", "--no-accuracy", *arguments, "--", "--moe-kernel=torch.int4")
        return code, out, json_of(pytester, "found.json")

    return call


@pytest.mark.parametrize(
    ("base", "new", "code", "verdict"),
    [(1, 1, 0, "same"), (1, 1.05, 1, "slower"), (2, 1, 0, "faster"), (1, "bad", 1, "wrong"), ("bad", 1, 0, "fixed")],
)
def test_ab_gives_its_verdict_and_compare_agrees(series, command, moeperf, pytester, base, new, code, verdict):
    series(base, new)
    status, _, document = command("ab", "HEAD~1", "HEAD")
    assert (status, [(case["case"], case["verdict"]) for case in document["cases"]]) == (code, [(CASE, verdict)])
    if "bad" in (base, new):
        assert document["cases"][0]["note"] == f"the {'candidate' if new == 'bad' else 'baseline'} is wrong: bad"
        assert [run.results for run in saved(pytester)] == [[]]
    else:
        assert moeperf("compare", "1", "2", "--json=again.json")[0] == code
        assert json_of(pytester, "again.json")["cases"] == document["cases"]


def test_ab_finds_a_benchmark_behind_a_fixture_and_passes_over_other_tests(series, command, pytester):
    pytester.makeconftest("import pytest\n@pytest.fixture\ndef timer(moe_benchmark): return moe_benchmark")
    pytester.makepyfile(test_it=BENCH.replace("moe_benchmark", "timer"), test_other="import not_installed_moe_gpu")
    pytester.makeini("[pytest]\naddopts = -x")
    series(1, 2)
    code, _, document = command("ab", "HEAD~1", "HEAD")
    assert (code, document["broken"], [case["verdict"] for case in document["cases"]]) == (1, False, ["slower"])


def test_a_benchmark_may_have_any_fixture_and_parameter(series, command, pytester, monkeypatch):
    monkeypatch.setenv("SET_BY_CONFTEST", "")
    monkeypatch.setenv("REMOVED_BY_CONFTEST", "")
    pytester.makeconftest("import os; os.environ['SET_BY_CONFTEST'] = 'yes'; os.environ.pop('REMOVED_BY_CONFTEST', 0)")
    marked = "@pytest.mark.parametrize('how', [lambda: 1], ids=['own'])\ndef test_it(tmp_path, how, "
    pytester.makepyfile(test_it=BENCH.replace("def test_it(", marked))
    series(1, 2)
    code, _, document = command("ab", "HEAD~1", "HEAD")
    assert (code, [case["case"] for case in document["cases"]]) == (1, [CASE.replace("]", "-own]")])
    # The command's own workers inherit this.
    assert (os.environ["SET_BY_CONFTEST"], os.environ.get("REMOVED_BY_CONFTEST")) == ("yes", None)


TEARDOWN = "\n@pytest.fixture(autouse=True)\ndef guard():\n    yield\n    assert False, 'in teardown'"
SUBTEST = BENCH.replace("moe_benchmark):", "moe_benchmark, subtests):\n    with subtests.test(): assert False")


@pytest.mark.parametrize("source", [BENCH + TEARDOWN, SUBTEST], ids=["teardown", "subtest"])
def test_a_failure_beside_the_tests_own_body_is_never_green(series, command, pytester, source):
    pytester.makepyfile(test_other=source.replace("test_it", "test_other"))
    series(1, 1)
    code, out, _ = command("ab", "HEAD~1", "HEAD")
    assert (code, "is a broken test" in out) == (2, True)


def test_a_benchmark_may_have_a_new_id_in_each_run_and_use_pytests_cache(series, command, pytester):
    marked = "@pytest.mark.parametrize('pid', [__import__('os').getpid()])\ndef test_it(pid, cache, "
    pytester.makepyfile(test_it=BENCH.replace("def test_it(", marked))
    series(1, 1)
    assert command("ab", "HEAD~1", "HEAD")[0] == 0
    assert not (pytester.path / ".pytest_cache").exists()


def test_an_adapter_may_live_in_a_conftest(series, moeperf, pytester, monkeypatch):
    monkeypatch.delitem(sys.modules, "conftest")
    pytester.makeconftest("from pytest_moeperf.adapters.torch.layer import Int4\nclass Mine(Int4): name = 'mine.x'")
    series(1, 1)
    assert moeperf("ab", "HEAD~1", "HEAD", "--no-accuracy", "--", "--moe-kernel=conftest:Mine")[0] == 0


@pytest.mark.parametrize(("required", "code"), [("torch.int4", 0), ("torch.int8", 1), ("sm100", 1)])
def test_a_command_fails_if_something_required_did_not_run(series, moeperf, monkeypatch, required, code):
    monkeypatch.setattr("pytest_moeperf.adapters.torch.layer.Int8.why_missing", lambda _: "it is not installed")
    series(1, 1)
    options = ["--moe-kernel=torch.int[48]", f"--moe-require={required}"]
    status, out, _ = moeperf("ab", "HEAD~1", "HEAD", "--no-accuracy", "--", *options)
    assert (status, f"{required} is required" in out) == (code, bool(code))


def test_a_command_is_no_part_of_an_xdist_run(series, command, pytester, monkeypatch):
    pytester.makeini("[pytest]\naddopts = --dist=loadscope")
    monkeypatch.setenv("PYTEST_XDIST_WORKER", "gw0")
    series(1, 1)
    assert command("ab", "HEAD~1", "HEAD")[0] == 0


def test_a_projects_tests_are_imported_outside_the_command(series, command, pytester):
    pytester.makepyfile(test_it=f"{BENCH}\nimport sys; sys.was_imported = True")
    series(1, 1)
    assert (command("ab", "HEAD~1", "HEAD")[0], hasattr(sys, "was_imported")) == (0, False)


def test_another_projects_tests_and_settings_are_left_alone(series, moeperf, pytester):
    (pytester.path / "test_it.py").unlink()
    pytester.makepyfile(conftest="raise SystemExit", **{"tests/conftest": "import absent", "tests/test_a": "1 / 0"})
    pytester.makeini("[pytest]\naddopts = --cov=theirs\npython_files = check_*.py\nmoe_sweep = quick")
    model = pytester.mkdir("Granite-1B")
    shape = {"num_experts": 4, "num_experts_per_tok": 2, "hidden_size": 256, "intermediate_size": 128}
    (model / "config.json").write_text(json.dumps(shape))
    base, new = series(1, 0.5)
    case = ["--moe-kernel=torch.int4", "--moe-tokens=2", "--moe-model=Granite-1B", "--moe-layers=1", "--moe-threads=1"]
    code, out, _ = moeperf("ab", "HEAD~1", "HEAD", "--no-accuracy", "--format=markdown", "--", *case)
    assert code == 0
    assert f"- CPU: {cpu_name()}, 1 thread" in out.replace("\\", "")
    (line,) = [[cell.strip() for cell in row.split("|")[1:-1]] for row in out.splitlines() if "| torch.int4" in row]
    assert line[:4] + line[-1:] == ["granite-1b", "torch.int4", "int4", "layer, 2 tokens", "faster"]
    assert [float(cell.replace(",", "").rstrip("x")) for cell in line[4:7]] == pytest.approx([2000, 4000, 2], rel=0.01)
    assert f"baseline: HEAD\\~1 (commit {base[:8]})\n- candidate: HEAD (commit {new[:8]})" in out
    assert "the weights stayed in the cache" in out
    assert str(pytester.path) not in out


@pytest.mark.parametrize("mistake", ["--moe-format=int5", "--no-such-option", "-k nothing", "--moe-model=none.gguf"])
def test_a_mistake_is_refused_before_the_first_build(series, moeperf, pytester, mistake):
    series(1, 1)
    assert moeperf("ab", "HEAD~1", "HEAD", f"--build=touch {pytester.path / 'built'}", "--", mistake)[0] == 2
    assert not (pytester.path / "built").exists()


def test_a_cache_in_the_project_is_not_searched_for_tests(series, command, run_here, pytester):
    pytester.makeini("[pytest]\nnorecursedirs = docs")
    series(1, 1)
    code, _, document = command("ab", "HEAD", ".", "--cache=builds")
    assert (code, [case["case"] for case in document["cases"]]) == (0, [CASE])
    collected = run_here("--moe-kernel=torch.int4", "--collect-only", "-q")
    assert (collected.ret, [line for line in collected.outlines if "::" in line]) == (0, [f"test_it.py::{CASE}"])


def test_benchmarks_under_a_broken_conftest_are_missed(series, command, pytester):
    (pytester.mkdir("more") / "conftest.py").write_text("import not_installed")
    (pytester.path / "more/test_more.py").write_text(BENCH)
    series(1, 1)
    code, out, _ = command("ab", "HEAD~1", "HEAD")
    assert code == 2
    assert "more could not be collected" in out


def test_a_case_that_the_kernel_refuses_or_is_expected_to_fail_is_not_blamed(series, command, pytester, monkeypatch):
    monkeypatch.setattr(Int4, "unsupported", lambda _, case: "too hard" if case.tokens == 3 else None)
    refused = (
        BENCH.replace("test_it", "test_refused").replace("tokens=2", "tokens=3").replace("moe_benchmark(", "1 / 0; (")
    )
    marked = BENCH.replace("def test_it", "@pytest.mark.xfail(strict=True)\ndef test_marked")
    pytester.makepyfile(test_it=BENCH + refused + marked)
    series(1, 1)
    code, _, document = command("ab", "HEAD~1", "HEAD")
    assert (code, [gap["reason"] for gap in document["unmatched"]]) == (
        0,
        ["too hard", "it is marked as expected to fail"],
    )


IN_ITS_BODY = """
    from pytest_moeperf import KernelFailure
    if (moe_kernel._job.spec.process.folder / "time").read_text() != "1":
        raise KernelFailure("only here")
"""


@pytest.mark.parametrize(("base", "code", "verdict"), [(1, 1, "wrong"), (2, 2, "broken_on_both")])
def test_a_check_in_the_tests_body_is_made_on_both_builds(series, command, pytester, base, code, verdict):
    pytester.makepyfile(test_it=BENCH + IN_ITS_BODY)
    series(base, 2)
    status, _, document = command("ab", "HEAD~1", "HEAD")
    assert (status, [case["verdict"] for case in document["cases"]]) == (code, [verdict])


def test_bisect_blames_no_commit_for_a_failure_that_only_the_test_can_show(series, command, pytester):
    pytester.makepyfile(test_it=BENCH + IN_ITS_BODY)
    commits = series(1, 1, 2)
    code, _, document = command("bisect", commits[0], "HEAD")
    assert (code, document["verdict"], document["culprit"], document["suspects"]) == (1, "wrong", None, commits[1:])


@pytest.mark.parametrize("name", ["ab", "history", "bisect"])
@pytest.mark.parametrize("typo", ["(kernel)", "(moe_kernel"], ids=["in_its_body", "in_its_syntax"])
def test_a_broken_test_beside_a_good_one_is_never_green(series, command, pytester, name, typo):
    pytester.makepyfile(test_typo=BENCH.replace("test_it", "test_typo").replace("(moe_kernel)", typo))
    series(1, 1)
    options = ["-o=trend.svg"] if name == "history" else []
    code, out, _ = command(name, "HEAD~1", "HEAD", *options)
    assert code == 2
    assert "test_typo" in out


def test_history_marks_the_steps_and_bisect_reuses_its_builds(series, command, pytester):
    commits = series(1, None, 1, 1.05, "bad", 1.05)
    build = f"--build=echo >> {pytester.path / 'builds.log'}; ! grep -q None time"
    code, out, document = command("history", f"{commits[0]}..HEAD", build, "-o", "trend.svg")
    assert code == 1
    assert [(commits.index(step["commit"]), step["previous"], step["verdict"]) for step in document["steps"]] == [
        (2, commits[0], "same"),
        (3, commits[2], "slower"),
        (4, commits[3], "wrong"),
        (5, commits[4], "fixed"),
        (5, commits[3], "same"),
    ]
    assert f"the build of {commits[1][:8]} failed" in out
    assert f" {document['steps'][1]['ratio'] - 1:+.1%}" in (pytester.path / "trend.svg").read_text()

    code, _, document = command("bisect", commits[0], "HEAD", build)
    assert (code, document["culprit"], round(document["step"]["ratio"], 2)) == (1, commits[3], 1.05)
    assert len((pytester.path / "builds.log").read_text()) == 6 + (commits[1] in document["tested"])
    assert len(subprocess.check_output(["git", "worktree", "list"]).splitlines()) == 1


@pytest.mark.parametrize(
    ("milliseconds", "code", "verdict", "ratio"),
    [
        pytest.param((1, 1.02, 1.04, 1.06), 1, "slower", 1.06, id="a drift"),
        pytest.param((1, 0.95, 0.97, 0.99, 1.01, 1.03, 1.05), 1, "slower", 1.05, id="a drift after a speed-up"),
        pytest.param((1, 1.02, 1), 0, "same", 1, id="none"),
    ],
)
def test_history_compares_its_ends(series, command, milliseconds, code, verdict, ratio):
    first, *_ = series(*milliseconds)
    status, out, document = command("history", f"{first}..HEAD", "-o", "trend.svg")
    assert "slower" not in [step["verdict"] for step in document["steps"]]
    assert (status, [(ends["verdict"], round(ends["ratio"], 2)) for ends in document["drifts"]]) == (
        code,
        [(verdict, ratio)],
    )
    assert f"The last against the first: 1 {verdict}." in out


@pytest.mark.parametrize(
    ("milliseconds", "code", "verdict", "culprit", "suspects", "spread"),
    [
        ((1, 1, 1, 1, 1.2, 1.2), 1, "slower", 4, [], False),
        ((1, 2, 4, 8), 1, "slower", None, [1, 2, 3], True),
        ((1, 1, "bad", "bad"), 1, "wrong", 2, [], False),
        ((1, None, "bad", "bad"), 1, "wrong", None, [1, 2], False),
        ((1, 1, 1), 0, "same", None, [], False),
    ],
)
def test_what_bisect_finds(series, command, milliseconds, code, verdict, culprit, suspects, spread):
    commits = series(*milliseconds)
    status, _, document = command("bisect", commits[0], "HEAD", "--build=! grep -q None time")
    assert (status, document["verdict"], document["spread"]) == (code, verdict, spread)
    assert (document["culprit"], document["suspects"]) == (culprit and commits[culprit], [commits[n] for n in suspects])


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["history", "HEAD"], "a history takes 2 to 64 builds"),
        (["history", "HEAD..HEAD~1"], "put the older commit first"),
        (["history", "HEAD", "../nowhere/python"], "is not a folder, a Python interpreter or a git ref"),
        (["history", "HEAD~1..HEAD", "--moe-tokens=1"], "arguments for pytest go after --"),
        (["history", "HEAD..nowhere"], "is not a range of two git refs"),
        (["history", "HEAD~1..HEAD", "-o", "a.pdf"], "choose from .html"),
        (["bisect", "HEAD", "HEAD~1"], "must be an ancestor"),
        (["bisect", "HEAD", "nowhere"], "'nowhere' is not a git ref"),
        (["ab", "HEAD", "nowhere"], "is not a folder, a Python interpreter or a git ref"),
        (["ab", "HEAD", "HEAD", "--build", "exit 3"], "the build of HEAD failed with status 3"),
        (["ab", sys.executable, sys.executable, "--build", "make"], "--build is for git refs"),
        (["ab", "HEAD", "HEAD", "--", "-n", "2"], "-n cannot be used with ab"),
        (["ab", "HEAD", "HEAD", "--", "-o", "moe_in_process=true"], "moe_in_process cannot be used with ab"),
        (["ab", "HEAD", "HEAD", "--", "-o", "moe_python=python"], "moe_python cannot be used with ab"),
        (["ab", "HEAD", "HEAD", "--", "nowhere.py"], "not found: nowhere.py"),
        (["ab", "HEAD", "HEAD", "--threshold", "3"], "such as 3%"),
    ],
    ids=lambda value: value[0] if isinstance(value, list) else value[:20],
)
def test_bad_usage(series, command, moeperf, arguments, message):
    series(1, 1)
    code, _, said = moeperf(*arguments)
    assert code == 2
    assert message in said
    assert len(subprocess.check_output(["git", "worktree", "list"]).splitlines()) == 1
