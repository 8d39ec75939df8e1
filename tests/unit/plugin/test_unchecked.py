"""A case that applies and could not run is never a pass, and only values decide what a failure is."""

import errno
import shlex
from unittest.mock import Mock

import pytest
import torch
from projects import CHOICE, kernel

from pytest_moeperf import Case, Model
from pytest_moeperf.core.errors import exhaustion
from pytest_moeperf.core.units import GIB
from pytest_moeperf.measure import admission, pool

KERNEL = "--moe-kernel=torch.int8"
TWO_SIZES = """
import pytest
from pytest_moeperf import Model

@pytest.mark.moe_cases(model=[Model(2, 2, 128, 128), Model(2, 2, 16384, 16384)], tokens=1)
def test_it(moe_kernel):
    moe_kernel.check()
"""
FURTHER_CASE = """
from dataclasses import replace
from pytest_moeperf import Model

def test_it(moe_kernel, moe_case):
    moe_kernel.check()
    if large := moe_kernel.on(replace(moe_case, model=Model(2, 2, 16384, 16384))):
        large.check()
"""
SEGFAULTS_ONCE = """
import ctypes, pathlib
from faulty_kernels import SoundBf16

class Mine(SoundBf16):
    def finish(self, batch, output):
        if not pathlib.Path("once").exists():
            pathlib.Path("once").touch()
            print("cannot allocate huge pages: std::bad_alloc, out of memory", flush=True)
            ctypes.string_at(0)
        batch.out.copy_(output)
"""
ONE_CHECK = "def test_it(moe_kernel):\n    moe_kernel.check()"


def test_a_case_for_which_other_programs_hold_the_memory_is_counted(run_here, pytester, monkeypatch):
    pytester.makepyfile(test_it=TWO_SIZES)
    monkeypatch.setattr(pool.WorkerPool, "room", lambda _: GIB)
    result = run_here(KERNEL, "--moe-memory=64GiB")
    result.assert_outcomes(passed=1, skipped=1)
    result.stdout.fnmatch_lines(["1 case could not run. The first reason: needs *, and this machine has 1.00 GiB free"])
    assert result.ret == 2
    assert run_here(KERNEL, "--moe-memory=64GiB", "--moe-allow-unchecked").ret == 0


@pytest.mark.parametrize("source", [TWO_SIZES, FURTHER_CASE], ids=["marker", "on"])
def test_a_size_in_the_users_own_test_must_fit(run_here, pytester, source):
    pytester.makepyfile(test_it=source)
    result = run_here(KERNEL, "--moe-memory=1GiB")
    result.stdout.fnmatch_lines(["1 case could not run. * raise --moe-memory"])
    assert result.ret == 2


def test_a_shape_that_the_user_named_must_fit(run_here, correctness):
    shapes = [f"--moe-model=experts=2,top_k=2,hidden={width},intermediate={width}" for width in (128, 16384)]
    result = run_here(correctness / "test_layer.py", "-k", "test_many_calls", KERNEL, *shapes, "--moe-memory=1GiB")
    result.assert_outcomes(passed=1, skipped=1)
    assert result.ret == 2


@pytest.mark.parametrize(("budget", "installed"), [("1GiB", 64 * GIB), ("64GiB", GIB)], ids=["budget", "machine"])
def test_a_size_of_the_suites_own_is_only_listed(run_here, correctness, monkeypatch, budget, installed):
    monkeypatch.setattr(pool.WorkerPool, "room", lambda _: GIB)
    monkeypatch.setattr(admission, "total_memory", lambda: installed)
    cases = "e130k2h4096i2048-t16 or (test_counts and e4k2h128i128-t513)"
    options = ["--moe-sweep=full", f"--moe-memory={budget}", "--moe-require=torch.int8", "-k", cases]
    result = run_here(correctness / "test_sizes.py", KERNEL, *options)
    result.assert_outcomes(passed=1, skipped=1)
    result.stdout.fnmatch_lines(["1 x torch.int8: needs * GiB*"])
    assert result.ret == 0


def test_the_id_and_the_summary_name_the_experts_that_the_kernel_got(run_here, pytester):
    pytester.makepyfile(test_it=ONE_CHECK)
    model = "--moe-model=experts=4096,top_k=2,hidden=512,intermediate=512"
    result = run_here(KERNEL, model, "--moe-memory=800MiB", "--moe-draws=1", "-v")
    result.assert_outcomes(passed=1)
    result.stdout.re_match_lines(
        [r".*-e4096k2h512i512-t1-\d+of4096experts\] ", r"torch.int8 got only \d+ of the 4096 "]
    )


def test_a_failure_names_the_reduced_layer():
    case = Case(format="bf16", model=Model(128, 8, 64, 32)).planned(resident_experts=4, stand_in=True, scale=2)
    assert str(case) == "layer-bf16-e128k8h64i32-t1-4of128experts-top4"


def test_an_internal_error_is_not_a_wrong_kernel(run_here, pytester, monkeypatch):
    pytester.makepyfile(test_it=ONE_CHECK)
    monkeypatch.setattr("pytest_moeperf.measure.checks.pack", Mock(side_effect=KeyError("ours")))
    result = run_here(KERNEL)
    result.stdout.fnmatch_lines(["*KeyError: 'ours'", "1 test failed before a kernel could be judged."])
    assert result.ret == 2


@pytest.mark.parametrize("statement", ["assert moe_kernel.check() < 0", "raise KeyError"])
def test_the_users_own_failure_stays_a_failure(run_here, pytester, statement):
    pytester.makepyfile(test_it=f"def test_it(moe_kernel):\n    {statement}")
    assert run_here(KERNEL).ret == 1


def test_a_crash_is_not_excused_by_what_the_kernel_printed(run, pytester):
    pytester.makepyfile(mine=SEGFAULTS_ONCE, test_it=ONE_CHECK)
    result = run("--moe-kernel=mine:Mine", "--tb=no")
    result.assert_outcomes(failed=1)
    assert result.ret == 1


@pytest.mark.parametrize(
    ("error", "is_exhaustion"),
    [
        (MemoryError(), True),
        (torch.OutOfMemoryError("on the GPU"), True),
        (OSError(errno.ENOSPC, "full"), True),
        (OSError(errno.ENOENT, "out of memory"), False),
        (RuntimeError("cannot allocate a tile of 48 rows"), False),
    ],
)
def test_the_type_of_an_error_says_whether_the_machine_ran_out(error, is_exhaustion):
    assert bool(exhaustion(error)) == is_exhaustion


@pytest.mark.parametrize("registration", ["ini", "conftest"])
def test_a_marker_that_the_project_registers_gates_only_our_tests(run_here, pytester, monkeypatch, registration):
    monkeypatch.setattr("pytest_moeperf.core.hardware.gpu", lambda: "no GPU")
    line = "cuda(arch): tests of our code generator"
    if registration == "ini":
        pytester.makeini(f"[pytest]\nmarkers =\n    {line}")
    else:
        pytester.makeconftest(f"def pytest_configure(config):\n    config.addinivalue_line('markers', {line!r})")
    pytester.makepyfile(
        test_it="""
        import pytest

        @pytest.mark.cuda(90)
        def test_theirs(): assert False

        @pytest.mark.sm100
        def test_with_our_marker(): assert False

        @pytest.mark.cuda
        def test_ours(moe_kernel): assert False
        """
    )
    run_here(KERNEL).assert_outcomes(failed=1, skipped=2)


def test_runxfail_gives_the_whole_failure(run_here, pytester):
    pytester.makepyfile(mine=kernel(gain=2), test_it=ONE_CHECK)
    pytester.makefile(".toml", faults='[[fault]]\nkernel = "mine.*"\ndescription = "it is off"')
    result = run_here(CHOICE, "--moe-faults=faults.toml", "--runxfail", "--moe-dump=dumps")
    result.stdout.fnmatch_lines(["*wrong result*", "Cause: *", "Replay: *", "Rerun: * --runxfail"])
    assert result.ret == 1


def test_a_generated_case_keeps_the_kind_of_its_failure(run, pytester, correctness):
    pytester.makepyfile(mine=kernel(gain="self.gain()", more="def gain(self): raise MemoryError"))
    result = run(correctness / "test_generated.py", CHOICE, "--moe-sweep=quick", "--tb=no")
    result.stdout.fnmatch_lines(["The machine stopped mine.kernel*"])
    assert result.ret == 2


def test_a_twin_that_does_not_fit_the_users_size_is_counted(run_here, pytester, monkeypatch):
    pytester.makepyfile(
        test_it="def test_it(moe_kernel, moe_twin):\n    moe_twin.check()\n\n" + ONE_CHECK.replace("_it", "_alone")
    )
    too_large = admission.Refusal(admission.Ground.TOO_LARGE, "its twin needs more")
    monkeypatch.setattr("pytest_moeperf.plugin.running_test.twin_of", lambda *_: too_large)
    result = run_here("--moe-kernel=torch.int8_prequantized")
    result.assert_outcomes(passed=1, skipped=1)
    assert result.ret == 2


def test_a_reduced_case_is_rerun_with_the_budget_that_gave_its_id(run_here, pytester, monkeypatch):
    pytester.makepyfile(test_it=ONE_CHECK, mine=kernel(gain=2))
    options = ["--moe-kernel=mine:Mine", "--moe-model=experts=4096,top_k=2,hidden=512,intermediate=512"]
    with monkeypatch.context() as small_machine:
        small_machine.setattr("pytest_moeperf.core.machine.total_memory", lambda: 5 * GIB // 4)
        failed = run_here(*options, "--tb=short")
    (command,) = (line.removeprefix("Rerun: pytest ") for line in failed.outlines if line.startswith("Rerun"))
    assert "of4096experts" in command
    run_here(*shlex.split(command), "--tb=no").assert_outcomes(failed=1)
