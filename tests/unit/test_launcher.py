"""--moe-launcher puts a program in front of the worker."""

import sys

import pytest

BENCH = """
import pytest
@pytest.mark.moe_cases(model="experts=4,top_k=2,hidden=128,intermediate=128", layers=1)
def test_it(moe_kernel, moe_benchmark): moe_benchmark(moe_kernel)
"""
QUICK = ["--moe-kernel=torch.int4,torch.int8", "--benchmark-max-time=0.01"]


@pytest.fixture
def wrapper(pytester):
    pytester.makepyfile(test_it=BENCH)
    script = pytester.makefile(".sh", wrapper='#!/bin/sh\nword=$1; shift; "$@"; echo "finished with $word"')
    script.chmod(0o755)


def test_matching_kernels_run_under_it_and_their_rows_match_no_others(run, pytester, wrapper, saved_rows):
    result = run(*QUICK, "--moe-launcher=*.int4=./wrapper.sh 'a=b $c'", "--benchmark-json=with.json")
    result.assert_outcomes(passed=2)
    result.stdout.fnmatch_lines(["torch.int4: it ran under */wrapper.sh 'a=b $c'"])
    result.stdout.fnmatch_lines(["*moeperf: output of */wrapper.sh*", "finished with a=b $c"])
    rows = {row["extra_info"]["kernel"]: row["extra_info"] for row in saved_rows("with.json")}
    assert rows["torch.int4"]["launcher"] == f"{pytester.path}/wrapper.sh 'a=b $c'"
    assert "launcher" not in rows["torch.int8"]
    run(*QUICK, "--benchmark-json=without.json")
    compared = pytester.run(sys.executable, "-m", "pytest_moeperf", "compare", "without.json", "with.json")
    assert "launcher: None -> " in compared.stdout.str()


def test_one_that_ends_in_failure_fails_the_run(run, wrapper):
    result = run(*QUICK, """--moe-launcher=sh -c '"$@"; exit 3' sh""")
    result.assert_outcomes(passed=2)
    assert result.ret == 1
    result.stdout.fnmatch_lines(["sh -c * exited with status 3"])


def test_one_that_does_not_start_the_worker_is_named(run, wrapper):
    result = run("--moe-kernel=torch.int4", "--moe-launcher=false --flag=1")
    result.assert_outcomes(errors=1)
    result.stdout.fnmatch_lines(["*could not start under false --flag=1 *python*"])


@pytest.mark.parametrize(
    ("given", "message"),
    [
        ("no-such-program -x", "'no-such-program' is not an executable*"),
        ("", "'' is not an executable*"),
        ("env 'open", "cannot split *"),
        ("nobody=env", "'nobody' matches none of *"),
    ],
)
def test_bad_usage(run, given, message):
    run(f"--moe-launcher={given}").stderr.fnmatch_lines([f"*--moe-launcher: {message}"])
