"""Whatever a kernel does to its process, one test fails and the run goes on."""

import os
import shlex
import shutil
import signal
import subprocess
import sys
import time
import venv
from pathlib import Path

import psutil
import pytest
import torch

CHECK = "def test_it(moe_kernel): moe_kernel.check()"
REUSE = """
import pytest
from pytest_moeperf import Model

@pytest.mark.moe_cases(tokens=8, model=[Model(2, 1, 64, 64), Model(3, 1, 64, 64)])
def test_reuse(moe_kernel):
    moe_kernel.check()
"""


def kernels(*names):
    return [f"--moe-kernel=misbehaving_kernels:{name}" for name in names]


def wait_for(condition):
    deadline = time.monotonic() + 120
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.05)


def interpreters():
    """One with nothing in it, and one with only torch, numpy and what they need."""
    for name in ("bare", "with_torch"):
        venv.create(name, symlinks=True)
    (packages,) = Path("with_torch").glob("lib/python*/site-packages")
    for installed in Path(torch.__file__).parents[1].iterdir():
        if installed.name.startswith(("torch", "numpy", "typing_extensions", "nvidia", "cuda", "sympy", "mpmath")):
            (packages / installed.name).symlink_to(installed)
    return ["--moe-python=with_torch/bin/python", f"--moe-python=torch.int8={os.curdir}/bare/bin/python"]


def allow_gdb_once(gdb, pytester, monkeypatch):
    """It takes seconds to read torch's symbols, and one crash shows as much as three."""
    script = pytester.mkdir("tools") / "gdb"
    script.write_text(f'#!/bin/sh\nmkdir "$0.used" && exec {shlex.quote(gdb)} "$@"\n')
    script.chmod(0o755)
    monkeypatch.setenv("PATH", str(script.parent), prepend=os.pathsep)


def test_whatever_goes_wrong_in_a_worker_fails_one_test_and_names_its_cause(run, pytester, monkeypatch):
    if gdb := shutil.which("gdb"):
        allow_gdb_once(gdb, pytester, monkeypatch)
    pytester.makepyfile(test_it=CHECK + REUSE, broken_library="import its_missing_dependency")
    dying = kernels("Segfaults", "Illegal", "Aborts", "Exits", "Hangs", "Raises", "ForgetsToBind", "ReturnsFloats")
    others = [*kernels("Returns", "Missing", "Broken", "Chatters", "Leaks"), "--moe-kernel=torch.int8"]
    chosen = "(chatters or leaks) and test_reuse or not (chatters or leaks or test_reuse)"
    result = run("test_it.py", *dying, *others, *interpreters(), "--moe-timeout=5", "-s", "-k", chosen)

    result.assert_outcomes(failed=8, passed=5, skipped=1, errors=2)
    result.stdout.fnmatch_lines(
        [
            "bad.segfaults on layer-int4-*: the worker died of SIGSEGV during `run`",
            "*Captured worker output*",
            "last words from C",
            "bad.illegal on *died of SIGILL*",
            "bad.aborts on *died of SIGABRT*",
            "bad.exits on *exited with status 3*",
            "bad.hangs on *hung: no answer to `run` in 5 s*",
            '*misbehaving_kernels.py", line * in act',
            "bad.raises on *raised ValueError: no such tile",
            "bad.forgets_to_bind on *bind() must return the call*",
            "bad.returns_floats on *it must return torch.bfloat16 *",
        ]
    )
    if gdb:
        result.stdout.fnmatch_lines(["*died of SIGSEGV*", "C frames, from gdb:", "#0 *"])

    # A missing library skips. A broken one is an error, and so is an interpreter without torch.
    result.stdout.fnmatch_lines(
        [
            "broken.kernel is installed but cannot be used: *its_missing_dependency*",
            "1 x absent.kernel: no_such_library.kernels is not installed; get it with: pip install no-such-library",
        ]
    )
    result.stdout.fnmatch_lines(["*could not start under *bare/bin/python*", "*No module named 'torch'"])

    # A worker is quiet, and is used again until it leaks.
    assert "noise from C" not in result.stdout.str() + result.stderr.str()
    first, leaking, after_leak, _ = (pytester.path / "pids").read_text().split()
    assert first == leaking != after_leak


@pytest.mark.parametrize("how", [signal.SIGINT, signal.SIGKILL], ids=lambda how: how.name)
def test_no_process_outlives_pytest(run, pytester, how):
    pytester.makepyfile(CHECK)
    command = [sys.executable, "-m", "pytest", *kernels("Hangs")]
    # A shell's background jobs inherit an ignored SIGINT.
    with subprocess.Popen(command, preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL)) as process:
        wait_for(Path("hanging").exists)
        children = [psutil.Process(int(pid)) for pid in Path("hanging").read_text().split()]
        process.send_signal(how)

    def gone(child):
        try:
            return child.status() == psutil.STATUS_ZOMBIE
        except psutil.NoSuchProcess:
            return True

    wait_for(lambda: all(map(gone, children)))
