"""Whatever a kernel does to its process, one test fails and the run goes on."""

import os
import signal
import subprocess
import sys
import time
import venv
from contextlib import closing
from pathlib import Path

import psutil
import pytest
from misbehaving_kernels import NamesItsImports, Preloads, Tells

from pytest_moeperf import Case
from pytest_moeperf.kernels.spec import KernelSpec
from pytest_moeperf.runner.pool import WorkerPool
from pytest_moeperf.runner.trial import Trial

CHECK = "def test_it(moe_kernel): moe_kernel.check()"


def kernels(*names):
    return [f"--moe-kernel=misbehaving_kernels:{name}" for name in names]


def wait_for(condition):
    deadline = time.monotonic() + 120
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.05)


def test_each_kind_of_death_fails_one_test_and_names_its_cause(run, pytester):
    pytester.makepyfile(CHECK)
    dying = kernels("Segfaults", "Illegal", "Aborts", "Exits", "Hangs", "Raises", "ForgetsToBind", "ReturnsFloats")
    result = run(*dying, *kernels("Chatters", "Returns"), "--moe-timeout=5")
    result.assert_outcomes(failed=8, passed=2)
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


def test_a_worker_is_quiet_and_reused_until_it_leaks(run, pytester):
    pytester.makepyfile(CHECK)
    result = run(
        *kernels("Chatters", "Leaks"),
        "--moe-tokens=8",
        "--moe-model=experts=2,top_k=1,hidden=64,intermediate=64",
        "--moe-model=experts=3,top_k=1,hidden=64,intermediate=64",
        "-s",
    )
    result.assert_outcomes(passed=4)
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


def test_a_missing_library_skips_and_a_broken_one_errors(run, pytester):
    pytester.makepyfile(test_it=CHECK, broken_library="import its_missing_dependency")
    result = run(*kernels("Missing", "Broken"))
    result.assert_outcomes(skipped=1, errors=1)
    result.stdout.fnmatch_lines(
        [
            "broken.kernel is installed but cannot be used: *its_missing_dependency*",
            "1 x absent.kernel: no_such_library.kernels is not installed; get it with: pip install no-such-library",
        ]
    )


def test_in_process_runs_in_pytest_itself(run, pytester):
    pytester.makepyfile(
        """
        import os, pathlib
        def test_it(moe_kernel):
            moe_kernel.check()
            assert set(pathlib.Path("pids").read_text().split()) == {str(os.getpid())}
        """
    )
    result = run(*kernels("Chatters"), "--moe-in-process")
    result.assert_outcomes(passed=1)
    assert "noise from C" not in result.stdout.str()


def test_another_interpreter_needs_only_torch_and_numpy(run, pytester):
    import torch

    for name in ("bare", "with_torch"):
        venv.create(name, symlinks=True)
    (packages,) = Path("with_torch").glob("lib/python*/site-packages")
    for found in Path(torch.__file__).parents[1].iterdir():
        if found.name.startswith(("torch", "numpy", "typing_extensions", "nvidia", "cuda", "sympy", "mpmath")):
            (packages / found.name).symlink_to(found)
    pytester.makepyfile(test_it=CHECK)
    pythons = ["--moe-python=with_torch/bin/python", f"--moe-python=torch.int8={os.curdir}/bare/bin/python"]
    result = run("test_it.py", "--moe-kernel=torch.int8", *kernels("Returns"), *pythons)
    result.assert_outcomes(passed=1, errors=1)
    result.stdout.fnmatch_lines(["*could not start under *bare/bin/python*", "*No module named 'torch'"])


def test_a_worker_has_its_own_preloads_alone_and_reads_cpu_flags_without_a_library():
    adapters = (Preloads, NamesItsImports)
    with closing(WorkerPool()) as pool:
        trials = [Trial(KernelSpec(each), Case(format="int4"), pool, seat) for seat, each in enumerate(adapters)]
        assert [trial.library.version for trial in trials] == ["wave", ""]


def test_a_spec_sets_the_parameters_launcher_and_environment_of_its_worker():
    spec = KernelSpec(Tells).with_parameters(word="tuned")
    spec = spec.with_process(launcher=("env", "FIRST=launched"), environment=(("SECOND", "set"),))
    with closing(WorkerPool()) as pool:
        assert Trial(spec, Case(format="int4"), pool).library.version == "tuned launched set"
