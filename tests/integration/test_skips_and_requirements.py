"""Libraries that are missing, kernels that are required, and faults that come and go."""

import sys
from functools import partial

import pytest
from checking import run_inline

WRONG_AT_TWO = """
from faulty_kernels import SoundBf16

class Mine(SoundBf16):
    name = "mine.kernel"

    def finish(self, batch, output):
        batch.out.copy_(output * (2 if len(output) in (2, 3) else 1))
"""
INTERPRETED = """
from faulty_kernels import SoundBf16
from pytest_moeperf import Needs

class Slow(SoundBf16):
    name = "mine.interpreted"

    @classmethod
    def interpreted(cls):
        return True

class Absent(SoundBf16):
    name, requires, hardware = "mine.absent", "not_installed", Needs("amx", fallback=True)

class Optional(Absent):
    name, optional = "mine.optional", True
"""
CHECK = """
import pytest

@pytest.mark.moe_cases(tokens=[1, 2, 3])
def test_it(moe_kernel):
    moe_kernel.check()
"""


@pytest.fixture
def run_here(pytester):
    """These tests are about what pytest makes of an outcome, so they need no worker."""
    return partial(run_inline, pytester, "--moe-in-process")


@pytest.fixture
def without_ggml(monkeypatch, tmp_path):
    monkeypatch.setenv("MOEPERF_GGML", str(tmp_path))
    return ["--moe-kernel=ggml.*", "--moe-require=ggml.repack"]


def assert_ggml_is_missed(result):
    assert result.ret == 1
    result.stdout.fnmatch_lines(["2 x ggml.mul_mat_id, ggml.repack: no ggml is in *; get it with: build llama.cpp*"])
    result.stdout.fnmatch_lines(["ggml.repack is required, but * skipped*"])


def test_a_missing_library_is_one_skip_for_each_kernel_and_one_line(run_here, correctness, without_ggml):
    assert_ggml_is_missed(run_here(correctness / "test_layer.py", *without_ggml))


def test_gateways_share_the_accuracy_suite_and_report_as_one(run, correctness, without_ggml):
    gateways = [f"--tx=popen//python={sys.executable}"] * 2
    chosen = ["--moe-kernel=torch.int4,faulty_kernels:SoundBf16", "--moe-sweep=quick", *without_ggml]
    result = run(correctness / "test_layer.py", "--dist=worksteal", *gateways, *chosen, "-v")
    assert_ggml_is_missed(result)
    assert not {"failed", "errors"} & set(result.parseoutcomes())
    assert all(f"[{gateway}]" in result.stdout.str() for gateway in ("gw0", "gw1"))
    result.stdout.re_match_lines([r"layer +torch.int4 +int4 +\S+ +[1-9]\d+ +0 "])


def test_a_fault_that_shows_only_sometimes_excuses_failures_and_lets_passes_be(run_here, pytester):
    pytester.makepyfile(mine=WRONG_AT_TWO, test_it=CHECK)
    entry = '[[fault]]\nkernel = "mine.*"\nwhen = "False"\nsometimes = "tokens < 3"\ndescription = "now and then"'
    pytester.makefile(".toml", faults=entry)
    run_here("--moe-kernel=mine:Mine", "--moe-faults=faults.toml").assert_outcomes(passed=1, xfailed=1, failed=1)
    run_here("--moe-kernel=mine:Mine", "--moe-faults=faults.toml", "--runxfail").assert_outcomes(passed=1, failed=2)


def test_a_kernel_whose_generated_cases_all_meet_a_fault_can_still_be_required(run_here, pytester, correctness):
    entry = '[[fault]]\nkernel = "torch.int4"\nwhen = "False"\nsometimes = "True"\ndescription = "now and then"'
    pytester.makefile(".toml", faults=entry)
    options = ["--moe-kernel=torch.int4", "--moe-require=torch.int4", "--moe-faults=faults.toml", "--moe-sweep=quick"]
    result = run_here(correctness / "test_generated.py", correctness / "test_relations.py", *options)
    result.assert_outcomes(passed=3, skipped=1)
    assert result.ret == 0


def test_an_adapter_that_says_it_is_interpreted_is_refused(run_here, pytester, perf):
    pytester.makepyfile(mine=INTERPRETED)
    result = run_here(perf, "--moe-kernel=mine:Slow")
    result.stderr.fnmatch_lines(["*remove interpreted(), and check * --moe-emulate=cuda*"])
    assert result.ret == pytest.ExitCode.USAGE_ERROR


def test_nothing_is_timed_under_tritons_interpreter(run_here, perf, monkeypatch):
    monkeypatch.setenv("TRITON_INTERPRET", "1")
    options = ["--moe-sweep=quick", "--moe-tokens=1", "--moe-layers=1", "--moe-draws=1"]
    timed = run_here(perf, "--moe-kernel=faulty_kernels:SoundBf16", *options)
    timed.assert_outcomes(skipped=1)
    timed.stdout.fnmatch_lines(["*checked, but not timed: TRITON_INTERPRET is set*"])


def test_only_an_optional_library_may_be_missing_from_its_hardware(run_here, pytester):
    listing = (
        "def pytest_runtest_logreport(report):\n    print('HARDWARE', getattr(report, 'moeperf', {}).get('hardware'))"
    )
    pytester.makepyfile(mine=INTERPRETED, test_it=CHECK, conftest=listing)
    run_here("--moe-kernel=mine:Absent", "-s").stdout.fnmatch_lines(["*HARDWARE [[]'amx'[]]*"])
    run_here("--moe-kernel=mine:Optional", "-s").stdout.no_fnmatch_line("*HARDWARE [[]'amx'[]]*")


def test_a_required_kernel_fails_the_run_if_one_of_its_operations_never_ran(run_here, pytester):
    pytester.makepyfile(
        """
        import pytest
        @pytest.mark.moe_cases(model="experts=2,top_k=1,hidden=128,intermediate=64", format="int4")
        @pytest.mark.moe_cases(op="routed_gemm", model="experts=2,top_k=1,hidden=128,intermediate=64", format="int4")
        def test_it(moe_kernel): moe_kernel.check()
        """
    )
    result = run_here("--moe-kernel=torch.marlin_layout", "--moe-require=torch.marlin_layout")
    result.assert_outcomes(passed=1, skipped=1)
    assert result.ret == 1
    result.stdout.fnmatch_lines(["*is required, but no test ran for routed_gemm of torch.marlin_layout: Marlin needs*"])
