"""An output is checked before any work, and an old one never passes for a new one."""

import json
import subprocess
from pathlib import Path

import pytest
from made_runs import RELEASED
from projects import BENCH

OLD = '{"old": true}'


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


@pytest.mark.parametrize("option", [["--json=r.json"], ["--", "--benchmark-json", "r.json"]])
def test_a_mistake_in_the_arguments_leaves_no_old_json(moeperf, option):
    Path("r.json").write_text(OLD)
    assert moeperf("ab", "HEAD", "--time=soon", *option)[0] == 2
    assert not Path("r.json").exists()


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
        (["--moe-typo"], False),
        (["--moe-memory=1MiB"], False),
        (["-knone"], False),
        (["--moe-compare=r.json"], True),
    ],
)
def test_pytest_leaves_no_old_json_but_a_baseline(run_here, pytester, options, is_kept):
    pytester.makepyfile(BENCH)
    Path("r.json").write_text(OLD)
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
