"""An operation from outside the package runs, is timed, and shows in a report that does not know it."""


def test_another_operation_takes_one_file(moeperf, run, pytester, saved_rows):
    pytester.chdir()
    kernels = "--moe-kernel=toy_operation:Right,toy_operation:AlwaysFirst"
    result = run("--pyargs", "toy_operation", kernels, "--benchmark-max-time=0.01", "--benchmark-json=run.json")
    result.assert_outcomes(passed=3, failed=1)
    result.stdout.fnmatch_lines(["toy.always_first on shared_expert-bf16-e4k1h384i256-t8: wrong result*"])
    result.stdout.fnmatch_lines(["kernel * which *", "toy.right * expert 3 *"])
    assert len({row["extra_info"]["workload"] for row in saved_rows()}) == 2
    assert moeperf("report", "run.json", "-o", "charts.svg")[0] == 0
