"""Gates and summaries that must not pass by doing nothing."""

import json
import subprocess
import sys

import pytest
from made_runs import make_run
from test_saving import BENCH, claim_times, saved

from pytest_moeperf import Arithmetic
from pytest_moeperf.arithmetic import read_arithmetic

KERNEL = """
import os
from faulty_kernels import SoundBf16

class Mine(SoundBf16):
    name = "mine.kernel"
    {change}
"""
MINE = ["--moe-kernel=mine:Mine,torch.int4", "--benchmark-max-time=0.01", "--benchmark-autosave"]
LOSSES = {
    "def unsupported(self, case): return 'too hard' if case.tokens == 3 else None": "too hard",
    "requires = 'no_such_library'": "no_such_library is not installed",
    "formats = ('nvfp4',); operation = 'grouped_gemm'": "it is no longer among the benchmarks",
}


@pytest.fixture
def baseline(run, pytester):
    """One saved run, which nothing can be slower than."""
    pytester.makepyfile(test_it=BENCH, mine=KERNEL.format(change=""))
    run(*MINE).assert_outcomes(passed=6)
    claim_times(saved(pytester)[0].path, [100] * 6)


def compare(pytester, *arguments):
    return pytester.run(sys.executable, "-m", "pytest_moeperf", "compare", *arguments)


@pytest.mark.parametrize(("change", "reason"), LOSSES.items(), ids=["unsupported", "library", "format"])
def test_a_lost_case_fails_the_gates(run, pytester, baseline, change, reason):
    pytester.makepyfile(mine=KERNEL.format(change=change))
    gated = run(*MINE, "--moe-compare=1")
    assert gated.ret == pytest.ExitCode.TESTS_FAILED
    gated.stdout.fnmatch_lines([f"*mine.kernel*t3] was lost: {reason}*", "*--moe-allow-lost*"])
    compared = compare(pytester, "1", "2")
    assert compared.ret == 1
    compared.stdout.fnmatch_lines([f"*mine.kernel*t3]: lost, only in the base; {reason}*"])
    assert compare(pytester, "1", "2", "--allow-lost").ret == 0


def test_a_run_that_the_user_narrowed_or_allowed_passes(run, pytester, baseline):
    for number, narrowing in enumerate(["-kt1", "--moe-tokens=2"], 2):
        assert run(*MINE, "--moe-compare=1", narrowing).ret == pytest.ExitCode.OK
        assert compare(pytester, "1", str(number)).ret == 0
    pytester.makepyfile(mine=KERNEL.format(change=next(iter(LOSSES))))
    stock = [*MINE[:2], "--benchmark-compare=0001", "--benchmark-compare-fail=median:5%"]
    assert run(*stock).ret == pytest.ExitCode.TESTS_FAILED
    assert run(*stock, "--moe-allow-lost").ret == pytest.ExitCode.OK


def test_a_killed_run_has_lost_its_later_cases(run, pytester, baseline):
    pytester.makepyfile(test_it=BENCH + "    import os\n    if 't3' in repr(moe_kernel): os.kill(os.getpid(), 9)")
    run(*MINE)
    compared = compare(pytester, "1", "2")
    assert compared.ret == 1
    compared.stdout.fnmatch_lines(["*t3]: lost, only in the base; the run ended before it"])


def test_a_failed_gate_does_not_join_the_baseline_of_its_commit(run, pytester, commit):
    pytester.makepyfile(test_it=BENCH.replace("[1, 2, 3]", "1"))
    (pytester.path / ".gitignore").write_text("*\n!*.py\n")
    commit("Start")
    options = ["--moe-kernel=torch.int4", "--benchmark-max-time=0.01", "--benchmark-autosave"]
    run(*options)
    claim_times(saved(pytester)[0].path, [1e-9])
    for _ in range(3):
        result = run(*options, "--moe-compare=HEAD")
        result.assert_outcomes(failed=1)
    result.stdout.fnmatch_lines(["*left out of the baseline for having failed a gate: 0002, 0003"])


def test_the_stock_gate_fails_if_our_benchmarks_were_all_deselected(run, pytester):
    pytester.makepyfile(BENCH + "\ndef test_other(benchmark): benchmark(int)")
    options = ["--moe-kernel=torch.int4", "--benchmark-max-time=0.01"]
    run(*options, "--benchmark-autosave")
    result = run(*options, "--benchmark-compare", "--benchmark-compare-fail=median:99", "-k", "test_other")
    assert result.ret == pytest.ExitCode.TESTS_FAILED
    result.stdout.fnmatch_lines(["the gate compared nothing*"])


def test_a_kernel_that_was_never_called_is_not_checked(run, pytester):
    pytester.makepyfile("def test_it(moe_kernel): assert moe_kernel.name")
    result = run("--moe-kernel=torch.int4", "--moe-require=torch.int4")
    assert result.ret == pytest.ExitCode.TESTS_FAILED
    result.stdout.fnmatch_lines(
        ["*moeperf: not checked*", "torch.int4 is required, but its tests took moe_kernel and*"]
    )
    assert "moeperf: accuracy" not in result.stdout.str()


def test_a_timeout_fails_the_kernel_that_hung_and_is_saved(run, pytester):
    pytester.makepyfile(BENCH.replace("[1, 2, 3]", "1") + "\ndef test_later(moe_kernel): moe_kernel.check()")
    kernels = "--moe-kernel=torch.int4,misbehaving_kernels:Hangs,faulty_kernels:SoundBf16"
    result = run(
        kernels, "--timeout=15", "--benchmark-max-time=0.01", "--benchmark-autosave", "-k", "not (later and hangs)"
    )
    result.assert_outcomes(passed=4, failed=1)
    (kept,) = saved(pytester)
    assert [each.row.kernel for each in kept.results] == ["torch.int4", "sound.bf16"]
    (failure,) = kept.status.failed
    assert "bad.hangs" in failure.name
    assert "Timeout" in failure.message


def test_the_summary_counts_the_errors_of_failed_tests(run, pytester):
    pytester.makepyfile(
        mine=KERNEL.format(change="def finish(self, batch, y): batch.out.copy_(y * (2 if len(y) == 9 else 1))"),
        test_it="import pytest\n@pytest.mark.moe_cases(tokens=[1, 2, 9])\ndef test_it(moe_kernel): moe_kernel.check()",
    )
    (line,) = (line for line in run("--moe-kernel=mine:Mine").outlines if line.startswith("layer  mine.kernel"))
    *_, passed, failed, _, _, declared, worst = line.split()
    assert (passed, failed, declared) == ("2", "1", "plain")
    assert int(worst.rstrip("%")) > 1000


def test_a_refusal_to_time_is_no_failure_of_accuracy(run, pytester):
    pytester.makepyfile(BENCH)
    result = run("--moe-kernel=torch.int4", "-n", "1", "--benchmark-autosave")
    result.assert_outcomes(failed=3)
    result.stdout.re_match_lines([r"layer +torch.int4 +int4 +\w+ +3 +0 +0 "])


def test_the_latest_run_says_whether_a_case_is_wrong(tmp_path, moeperf):
    failed = {"failed": [{"name": "case", "message": "wrong result"}]}
    make_run(tmp_path, 1, {"case": 1})
    make_run(tmp_path, 2, {"other": 1}, status=failed)
    make_run(tmp_path, 3, {"case": 1})
    make_run(tmp_path, 4, {"other": 1}, status=failed)
    code, out, _ = moeperf("compare", "1", "2,3")
    assert code == 0
    assert "case failed in run 0002, and passed in a later one" in out
    assert moeperf("compare", "1", "3,4")[0] == 1


@pytest.mark.parametrize(
    ("base", "new", "coarser"),
    [
        ({}, {"activations": "fp8"}, True),
        ({"activations": "int8"}, {"activations": "fp8"}, True),
        ({"activations": "int8", "group": 32}, {"activations": "int8"}, True),
        ({"intermediates": "fp32"}, {}, True),
        ({}, {"weights": "bf16"}, True),
        ({}, {"partial_sums": 8}, True),
        ({"down_slices": 2}, {"down_slices": 2, "rounded_total": True}, True),
        ({"activations": "int8", "group": 32}, {"activations": "int8", "group": 32, "activation_scales": "fp16"}, True),
        ({"activations": "int8"}, {"activations": "int8", "offset_on_exact_input": True}, True),
        ({}, {"activations": "bf16", "intermediates": "bf16"}, False),
        ({"activations": "fp8", "group": 128}, {"intermediates": "fp32"}, False),
    ],
)
def test_a_coarser_declaration_is_flagged(tmp_path, moeperf, base, new, coarser):
    for number, declared in enumerate((Arithmetic(**base), Arithmetic(**new)), 1):
        assert read_arithmetic(str(declared)) == declared
        make_run(tmp_path, number, {"case": 1}, arithmetic=str(declared), format="int4")
    _, out, _ = moeperf("compare", "1", "2", "--json=out.json")
    assert json.loads((tmp_path / "out.json").read_text())["cases"][0]["coarser"] == coarser
    assert ("became coarser" in out) == coarser
    assert f"{Arithmetic(**base).brief} -> {Arithmetic(**new).brief}" in out


def test_ab_sees_each_sides_own_declaration_and_what_the_new_one_lost(run, pytester, commit):
    pytester.makepyfile(
        test_it=BENCH.replace("[1, 2, 3]", "[1, 3]"), mine=KERNEL.format(change="formats = ('int4', 'int8')")
    )
    (pytester.path / ".gitignore").write_text("*\n!*.py\n")
    commit("Start")
    coarse = "arithmetic = __import__('pytest_moeperf').Arithmetic(activations='fp8')"
    pytester.makepyfile(mine=KERNEL.format(change=f"{coarse}\n    {next(iter(LOSSES))}"))
    command = [
        "ab",
        "HEAD",
        ".",
        "--time=1",
        "--threshold=1000%",
        "--no-accuracy",
        "--format=json",
        "--",
        "--moe-kernel=mine:Mine",
    ]
    done = subprocess.run([sys.executable, "-m", "pytest_moeperf", *command], capture_output=True, check=False)
    found = json.loads(done.stdout)
    assert done.returncode == 1
    assert [case["coarser"] for case in found["cases"]] == [True]
    assert [(each["reason"], each["lost"]) for each in found["unmatched"]] == [
        ("on the working tree: too hard", True),
        ("the new side no longer takes the format", True),
    ]
