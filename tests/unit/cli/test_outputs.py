"""An output is checked before any work, and an old one never passes for a new one."""

import json
import os
import shutil
import subprocess
from pathlib import Path

import pytest
from made_runs import RELEASED
from projects import BENCH

OLD = '{"broken": false, "notes": ["It is from an earlier command."]}'


@pytest.mark.parametrize(
    "arguments",
    [
        ["ab", "HEAD~5", "HEAD"],
        ["compare", "7", "8"],
        ["show", "7"],
        ["pick", "qwen3-30b-a3b", "--kernel=nosuch"],
        ["tune", "torch.int4"],
        ["replay", "nowhere"],
        ["record", "nowhere", "--text=nothing"],
    ],
    ids=lambda arguments: arguments[0],
)
def test_a_command_that_fails_says_so_in_its_json(moeperf, arguments):
    Path("r.json").write_text(OLD)
    assert moeperf(*arguments, "--json", "r.json")[0] == 2
    assert json.loads(Path("r.json").read_text())["broken"]


@pytest.mark.parametrize(("mistake", "is_kept"), [("--time=soon", True), ("--typo", True), ("--time=1", False)])
def test_old_results_go_once_the_arguments_have_parsed(moeperf, mistake, is_kept):
    Path("r.json").write_text(OLD)
    shutil.copy(RELEASED, "run.json")
    assert moeperf("bisect", "no", "such", "--json=r.json", mistake, "--", "--benchmark-json", "run.json")[0] == 2
    assert (Path("r.json").read_text() == OLD, Path("run.json").exists()) == (is_kept, is_kept)


def test_an_old_result_goes_although_another_output_is_refused(moeperf):
    Path("r.json").write_text(OLD)
    Path("history.html").write_text("<title>My history</title>")
    assert moeperf("history", "a..b", "--json=r.json")[0] == 2
    assert not Path("r.json").exists()


def test_two_outputs_may_not_share_a_file(moeperf):
    code, _, said = moeperf("history", "a..b", "--json=both.html", "-o", "./both.html")
    assert (code, "is also the file of --output" in said) == (2, True)


@pytest.mark.parametrize(
    "arguments", [["compare", "1,./r.json", "2"], ["show", "r.json"], ["show", "--help"], ["show"], ["report"]]
)
def test_an_input_is_never_cleared(moeperf, arguments):
    Path("r.json").write_text(OLD)
    moeperf(*arguments, "--json=r.json")
    assert Path("r.json").read_text() == OLD


@pytest.mark.parametrize("arguments", [["history", "a..b"], ["pick", "qwen3-30b-a3b"], ["report"]])
def test_an_output_that_cannot_be_written_is_refused_first(moeperf, arguments):
    code, _, said = moeperf(*arguments, "-o", "/proc/nowhere/page.html")
    assert code == 2
    assert "cannot be written in /proc" in said


@pytest.mark.parametrize(
    ("options", "is_kept"),
    [
        (["--moe-kernel=nosuch"], False),
        (["--moe-typo"], True),
        (["--moe-memory=1MiB"], False),
        (["-knone"], False),
        (["--collect-only"], True),
    ],
)
def test_pytest_leaves_no_old_json_once_it_has_begun_a_run(run_here, pytester, options, is_kept):
    pytester.makepyfile(BENCH)
    shutil.copy(RELEASED, "r.json")
    run_here("--benchmark-json=r.json", *options)
    assert Path("r.json").exists() == is_kept


@pytest.mark.parametrize(
    "arguments", [["ab", "HEAD~1", "HEAD"], ["history", "HEAD~1..HEAD"], ["bisect", "HEAD~1", "HEAD"]]
)
def test_a_shallow_clone_is_named(moeperf, commit, monkeypatch, arguments):
    commit("First"), commit("Second")
    subprocess.run(["git", "clone", "-q", "--depth=1", Path.cwd().as_uri(), "shallow"], check=True)
    monkeypatch.chdir("shallow")
    assert "This clone is shallow" in moeperf(*arguments)[2]


def test_an_open_descriptor_is_added_to_and_not_replaced(moeperf):
    with Path("log").open("a") as log:
        print("earlier", file=log, flush=True)
        assert moeperf("show", str(RELEASED), f"--json=/dev/fd/{log.fileno()}")[0] == 0
    assert Path("log").read_text().startswith('earlier\n{\n  "rows"')


def test_a_pipe_and_the_null_device_are_written_to(moeperf):
    os.mkfifo("pipe")
    with os.fdopen(os.open("pipe", os.O_RDONLY | os.O_NONBLOCK)) as reader:
        assert [moeperf("show", str(RELEASED), f"--json={path}")[0] for path in ("pipe", os.devnull)] == [0, 0]
        assert json.load(reader)["rows"]
    assert Path("pipe").is_fifo()


def test_a_refused_output_is_not_created(moeperf):
    assert moeperf("history", "HEAD~1", "HEAD", "--json=out.html", "-o=out.html")[0] == 2
    assert not Path("out.html").exists()


def test_a_link_that_leads_in_a_circle_is_named(moeperf):
    Path("loop").symlink_to("loop")
    code, _, errors = moeperf("compare", "1", "2", "--json=loop")
    assert (code, "leads in a circle" in errors, "Traceback" in errors) == (2, True, False)
