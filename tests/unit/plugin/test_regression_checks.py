"""Gates and summaries that must not pass by doing nothing."""

import pytest
from projects import THREE_CASES, kernel

MINE = ["--moe-kernel=mine:Mine,torch.int4", "--benchmark-autosave"]
LOSSES = {
    "def unsupported(self, case): return 'too hard' if case.tokens == 3 else None": "too hard",
    "requires = 'no_such_library'": "no_such_library is not installed",
    "formats = ('nvfp4',); operation = 'grouped_gemm'": "it is no longer among the benchmarks",
}
pytestmark = pytest.mark.usefixtures("times")


@pytest.fixture
def baseline(run_here, pytester, times):
    pytester.makepyfile(test_it=THREE_CASES, mine=kernel())
    run_here(*MINE).assert_outcomes(passed=6)


@pytest.mark.parametrize(("change", "reason"), LOSSES.items(), ids=["unsupported", "library", "format"])
def test_a_lost_case_fails_the_gates(run_here, pytester, baseline, moeperf, change, reason):
    pytester.makepyfile(mine=kernel(more=change))
    gated = run_here(*MINE, "--moe-compare=1")
    assert gated.ret == pytest.ExitCode.TESTS_FAILED
    gated.stdout.fnmatch_lines([f"*mine.kernel*t3] was lost: only in the baseline; {reason}*", "*--moe-allow-lost*"])
    code, out, _ = moeperf("compare", "1", "2")
    assert code == 1
    assert f"t3]: lost, only in the baseline; {reason}" in out
    assert moeperf("compare", "1", "2", "--allow-lost")[0] == 0


def test_a_run_that_the_user_narrowed_or_allowed_passes(run_here, pytester, baseline, moeperf):
    for number, narrowing in enumerate(["-kt1", "--moe-tokens=2"], 2):
        assert run_here(*MINE, "--moe-compare=1", narrowing).ret == pytest.ExitCode.OK
        assert moeperf("compare", "1", str(number))[0] == 0
    pytester.makepyfile(mine=kernel(more=next(iter(LOSSES))))
    stock = [MINE[0], "--benchmark-compare=0001", "--benchmark-compare-fail=median:5%"]
    assert run_here(*stock).ret == pytest.ExitCode.TESTS_FAILED
    assert run_here(*stock, "--moe-allow-lost").ret == pytest.ExitCode.OK


def test_the_regression_check_shows_its_whole_table(run_here, baseline, times):
    times.of = lambda job: {1: 0.5e-3, 2: 1.05e-3, 3: 1.5e-3}[job.case.tokens]
    result = run_here("--moe-kernel=torch.int4", "--moe-compare=1", "--moe-allow-lost")
    result.assert_outcomes(passed=2, failed=1)
    lines = result.stdout.get_lines_after("*moeperf: against the baseline*")[2:5]
    assert [(round(float(line.split()[5]), 2), line.split()[-1]) for line in lines] == [
        (0.50, "faster"),
        (1.05, "inconclusive"),
        (1.50, "slower"),
    ]


def test_a_failed_regression_check_does_not_join_the_baseline_of_its_commit(run_here, pytester, commit, times):
    pytester.makepyfile(test_it=THREE_CASES.replace("[1, 2, 3]", "1"))
    (pytester.path / ".gitignore").write_text("*\n!*.py\n")
    commit("Start")
    options = ["--moe-kernel=torch.int4", "--benchmark-autosave"]
    run_here(*options)
    times.of = lambda _: 5e-3
    for _ in range(3):
        result = run_here(*options, "--moe-compare=HEAD")
        result.assert_outcomes(failed=1)
    result.stdout.fnmatch_lines(["*left out of the baseline for having failed a regression check: 0002, 0003"])


def test_the_stock_check_fails_if_our_benchmarks_were_all_deselected(run_here, pytester):
    pytester.makepyfile(THREE_CASES + "\ndef test_other(benchmark): benchmark.pedantic(int)")
    run_here("--moe-kernel=torch.int4", "--benchmark-autosave")
    stock = ["--benchmark-compare", "--benchmark-compare-fail=median:99"]
    result = run_here("--moe-kernel=torch.int4", *stock, "-k", "test_other")
    assert result.ret == 2
    result.stdout.fnmatch_lines(["nothing was compared*"])
