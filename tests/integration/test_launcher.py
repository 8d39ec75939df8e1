"""--moe-launcher puts a program in front of the worker."""

from projects import BENCH

WRAPPER = '#!/bin/sh\nword=$1; shift; "$@"; echo "finished with $word"; exit 3'


def test_matching_kernels_run_under_it_and_its_failures_are_named(run, pytester, saved_rows):
    pytester.makepyfile(test_it=BENCH)
    pytester.makefile(".sh", wrapper=WRAPPER).chmod(0o755)
    launchers = ["--moe-launcher=*.int4=./wrapper.sh 'a=b $c'", "--moe-launcher=sound.*=false --flag=1"]
    kernels = "--moe-kernel=torch.int4,torch.int8,faulty_kernels:SoundBf16"
    result = run(kernels, *launchers, "--benchmark-max-time=0.01", "--benchmark-json=run.json")
    result.assert_outcomes(passed=2, errors=1)
    result.stdout.fnmatch_lines(["*could not start under false --flag=1 *python*"])
    result.stdout.fnmatch_lines(["torch.int4: it ran under */wrapper.sh 'a=b $c'"])
    result.stdout.fnmatch_lines(["*moeperf: output of */wrapper.sh*", "finished with a=b $c"])
    result.stdout.fnmatch_lines(["*moeperf: FAILED*", "*/wrapper.sh * exited with status 3"])
    rows = {row["extra_info"]["kernel"]: row["extra_info"] for row in saved_rows()}
    assert rows["torch.int4"]["launcher"] == f"{pytester.path}/wrapper.sh 'a=b $c'"
    assert "launcher" not in rows["torch.int8"]


def test_a_launcher_that_fails_under_xdist_fails_the_run(run, pytester):
    pytester.makepyfile(test_it="def test_it(moe_kernel):\n    moe_kernel.check()")
    pytester.makefile(".sh", wrapper=WRAPPER).chmod(0o755)
    result = run("--moe-kernel=torch.int8", "--moe-launcher=./wrapper.sh leaks", "-n1")
    result.assert_outcomes(passed=1)
    result.stdout.fnmatch_lines(["finished with leaks", "*/wrapper.sh leaks exited with status 3"])
    assert result.ret == 1
