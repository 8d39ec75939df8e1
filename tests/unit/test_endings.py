"""Commands that are ended from outside, or that meet a limit of the machine."""

import json
import os
import pty
import resource
import signal
import subprocess
import sys
import time
from pathlib import Path

import pytest
from made_runs import make_run
from test_commits import BENCH, CHOICE, KERNEL

from pytest_moeperf.history.scratch import clear_abandoned, scratch_folder

AB = [sys.executable, "-m", "pytest_moeperf", "ab", "HEAD~1", "HEAD", "--json=ab.json", "--no-accuracy"]


@pytest.fixture
def scratch(run, pytester, commit, monkeypatch, tmp_path):
    """A project of two commits, whose kernel says when it is called. Returns the folder for temporary files."""
    monkeypatch.setenv("TMPDIR", str(tmp_path))
    pytester.makepyfile(test_bench=BENCH)
    for delay in (0, 0.001):
        signal_it = f"open({str(pytester.path / 'running')!r}, 'w').close() or 1"
        pytester.makepyfile(mine=KERNEL.format(delay=delay, gain=f"({signal_it})"))
        commit("Change")
    return tmp_path


def wait_for(path):
    deadline = time.monotonic() + 300
    while not path.exists():
        assert time.monotonic() < deadline
        time.sleep(0.05)


def worktrees():
    return len(subprocess.check_output(["git", "worktree", "list"]).splitlines())


def test_a_closed_terminal_leaves_the_json_and_nothing_else(pytester, scratch):
    ours, theirs = pty.openpty()
    command = subprocess.Popen([*AB, "--", CHOICE], stdin=theirs, stdout=theirs, stderr=theirs)
    os.close(theirs)
    wait_for(pytester.path / "running")
    os.close(ours)
    command.send_signal(signal.SIGHUP)
    assert command.wait(300) in (2, 130)
    assert json.loads(Path("ab.json").read_text())["broken"]
    assert list(scratch.glob("moeperf-*")) == []
    assert worktrees() == 1


def test_the_next_command_clears_what_a_killed_one_left(pytester, scratch):
    build = f"touch {pytester.path / 'building'}; sleep 600"
    command = subprocess.Popen([*AB, "--build", build, "--", CHOICE], start_new_session=True)
    wait_for(pytester.path / "building")
    os.killpg(command.pid, signal.SIGKILL)
    command.wait()
    assert worktrees() == 2
    assert subprocess.run([*AB, "--build=false"], check=False).returncode == 2
    assert list(scratch.glob("moeperf-*")) == []
    assert worktrees() == 1


def test_the_folder_of_a_running_command_is_left_alone(tmp_path, monkeypatch):
    monkeypatch.setattr("tempfile.tempdir", str(tmp_path))
    with scratch_folder() as folder:
        clear_abandoned()
        assert folder.is_dir()
    assert not folder.exists()


def test_ab_survives_warnings_as_errors(pytester, scratch):
    pytester.makeini("[pytest]\nfilterwarnings = error")
    done = subprocess.run(
        [*AB[:-1], "--time=1", "--threshold=1000%", "--", CHOICE], capture_output=True, text=True, check=False
    )
    assert done.returncode == 0, done.stderr
    assert "Warning" not in done.stderr


def test_a_limit_on_the_size_of_files_is_named(run, pytester):
    pytester.makepyfile("def test_it(moe_kernel): moe_kernel.check()")
    done = subprocess.run(
        [sys.executable, "-B", "-m", "pytest", "--moe-kernel=torch.int4"],
        preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_FSIZE, (100_000, 100_000)),
        capture_output=True,
        text=True,
        check=False,
    )
    assert "raise the limit that `ulimit -f` shows" in done.stdout
    assert "shared_memory.py" not in done.stdout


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
def test_no_field_of_a_saved_run_gives_a_traceback(tmp_path, moeperf, wrong):
    make_run(tmp_path, 1, {"case": 1})
    path = make_run(tmp_path, 2, {"case": 1})
    path.write_text((Path(__file__).with_name("released") / "audited.json").read_text())
    make_run(tmp_path, 3, {"case": 1}).write_text(path.read_text())
    whole = path.read_text()
    for *parents, last in filter(None, leaves(json.loads(whole))):
        if parents[:2] == ["machine_info", "cpu"]:
            continue
        inner = document = json.loads(whole)
        for key in parents:
            inner = inner[key]
        inner[last] = wrong
        path.write_text(json.dumps(document))
        for command in (["compare", "2", "3"], ["compare", "3", "2"], ["show", "2"]):
            assert moeperf(*command)[0] in (0, 1, 2)
