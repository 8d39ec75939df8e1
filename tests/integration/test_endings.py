"""Commands that are ended from outside, or that meet a limit of the machine."""

import json
import os
import pty
import resource
import signal
import subprocess
import sys
import time
from functools import partial
from pathlib import Path
from unittest.mock import Mock

import psutil
import pytest
from projects import BENCH, CHOICE, kernel

AB = [sys.executable, "-m", "pytest_moeperf", "ab", "HEAD~1", "HEAD", "--json=ab.json", "--no-accuracy"]


@pytest.fixture
def scratch(run, pytester, commit, monkeypatch, tmp_path):
    """A project of two commits, whose kernel says when it is called. Returns the folder for temporary files."""
    monkeypatch.setenv("TMPDIR", str(tmp_path))
    pytester.makepyfile(test_bench=BENCH)
    for delay in (0, 0.001):
        signal_it = f"open({str(pytester.path / 'running')!r}, 'w').close() or 1"
        pytester.makepyfile(mine=kernel(delay=delay, gain=f"({signal_it})"))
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
    # Under nohup the command would inherit that this signal is ignored.
    heed = partial(signal.signal, signal.SIGHUP, signal.SIG_DFL)
    command = subprocess.Popen([*AB, "--", CHOICE], stdin=theirs, stdout=theirs, stderr=theirs, preexec_fn=heed)
    os.close(theirs)
    wait_for(pytester.path / "running")
    os.close(ours)
    command.send_signal(signal.SIGHUP)
    assert command.wait(300) == 130
    assert json.loads(Path("ab.json").read_text())["broken"]
    assert list(scratch.glob("moeperf-*")) == []
    assert worktrees() == 1


def test_a_kill_leaves_no_worktree_and_the_next_command_builds_again(pytester, scratch):
    build = f"git rev-parse HEAD && mkdir {pytester.path / 'building'} || exit 7; sleep 600"
    command = subprocess.Popen([*AB, "--build", build, "--", CHOICE], start_new_session=True)
    wait_for(pytester.path / "building")
    os.killpg(command.pid, signal.SIGKILL)
    command.wait()
    assert worktrees() == 1
    again = subprocess.run([*AB, "--build", build, "--", CHOICE], capture_output=True, text=True, check=False)
    assert "failed with status 7" in again.stderr


def test_sigterm_ends_the_compilers_of_a_build(pytester, scratch):
    build = f"setsid -w sh -c 'trap \"\" TERM; touch {pytester.path / 'building'}; sleep 600; true'; true"
    command = psutil.Popen([*AB, "--build", build, "--", CHOICE])
    wait_for(pytester.path / "building")
    compilers = command.children(recursive=True)
    command.terminate()
    assert command.wait(300) == 130
    assert [process for process in psutil.wait_procs(compilers, 5)[1] if process.status() != psutil.STATUS_ZOMBIE] == []


SLOW_FIXTURE = """
import pathlib, time, pytest

@pytest.fixture(autouse=True)
def slow():
    yield
    pathlib.Path("tearing down").touch()
    time.sleep(600)
"""


def test_ctrl_c_tears_a_tests_fixtures_down_and_another_ends_that(pytester, scratch):
    pytester.makeconftest(SLOW_FIXTURE)
    pytester.makepyfile(test_bench=BENCH + "    open('waiting', 'w').close(); __import__('time').sleep(600)")
    command = psutil.Popen([*AB, "--", CHOICE], preexec_fn=partial(signal.signal, signal.SIGINT, signal.SIG_DFL))
    wait_for(pytester.path / "waiting")
    children = command.children(recursive=True)
    command.send_signal(signal.SIGINT)
    wait_for(pytester.path / "tearing down")
    command.send_signal(signal.SIGINT)
    assert command.wait(300) == 130
    assert [child for child in psutil.wait_procs(children, 30)[1] if child.status() != psutil.STATUS_ZOMBIE] == []


@pytest.mark.parametrize("after_calls", [0, 12], ids=["in_its_check", "while_it_is_timed"])
def test_a_worker_that_is_killed_once_is_tried_again(run, pytester, after_calls):
    kill = f"""calls = 0

    def gain(self):
        import os
        self.calls += 1
        if self.calls > {after_calls} and not os.path.exists("once"):
            open("once", "w").close()
            os.kill(os.getpid(), 9)
        return 1"""
    pytester.makepyfile(test_bench=BENCH, mine=kernel(gain="self.gain()", more=kill))
    result = run(CHOICE, "--benchmark-min-rounds=30", "--benchmark-max-time=0.01")
    result.assert_outcomes(passed=1)
    result.stdout.fnmatch_lines(["*died of SIGKILL*so it was tried again"])


def test_without_a_home_folder_only_the_cache_is_missed(moeperf, commit, monkeypatch):
    monkeypatch.delenv("XDG_CACHE_HOME", raising=False)
    monkeypatch.setattr(Path, "home", Mock(side_effect=RuntimeError("Could not determine home directory.")))
    commit("First"), commit("Second")
    assert [moeperf(*arguments)[0] for arguments in (["--version"], ["history", "--help"])] == [0, 0]
    assert "failed with status 3" in moeperf("ab", "HEAD~1", "HEAD", "--build=exit 3")[2]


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
