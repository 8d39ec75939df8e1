"""Saving as the run goes, and the gates inside pytest."""

import errno
import json
import os
from concurrent.futures import ThreadPoolExecutor

import pytest

from pytest_moeperf.history.comparison import compare_runs
from pytest_moeperf.history.journal import save_numbered
from pytest_moeperf.history.runs import read_run

BENCH = """
import pytest

@pytest.mark.moe_cases(model="experts=4,top_k=2,hidden=256,intermediate=128", tokens=[1, 2, 3], layers=1, draws=2)
def test_it(moe_kernel, moe_benchmark):
    moe_benchmark(moe_kernel)
"""
OPTIONS = ["--moe-kernel=torch.int4", "--moe-in-process", "--benchmark-max-time=0.01"]


def saved(pytester):
    return [read_run(path) for path in sorted(pytester.path.glob(".benchmarks/*/*.json"))]


def claim_times(path, seconds):
    """Make a baseline that no machine's noise can bring near."""
    run = json.loads(path.read_text())
    for row, time in zip(run["benchmarks"], seconds, strict=True):
        row["stats"].update(data=[time], median=time)
    path.write_text(json.dumps(run))


@pytest.mark.parametrize("ending", ["os.kill(os.getpid(), 9)", "raise KeyboardInterrupt"])
def test_finished_rows_outlive_the_run(run, pytester, ending):
    pytester.makepyfile(BENCH + f"    import os\n    if 't3' in repr(moe_kernel): {ending}")
    run(*OPTIONS, "--benchmark-autosave", "--benchmark-json=run.json")
    (autosaved,) = saved(pytester)
    for kept in (autosaved, read_run(pytester.path / "run.json")):
        assert [result.row.details["tokens"] for result in kept.results] == [1, 2]
        assert not kept.status.complete


def test_a_full_disk_keeps_the_earlier_rows_and_fails_the_run(run, pytester):
    pytester.makeconftest(
        f"""
        import os
        calls = []
        def fsync(descriptor):
            calls.append(descriptor)
            if len(calls) > 1:
                raise OSError({errno.ENOSPC}, os.strerror({errno.ENOSPC}))
        os.fsync = fsync
        """
    )
    pytester.makepyfile(BENCH)
    result = run(*OPTIONS, "--benchmark-autosave")
    assert result.ret == pytest.ExitCode.TESTS_FAILED
    result.stdout.fnmatch_lines([f"cannot write *: {os.strerror(errno.ENOSPC)}; it holds the earlier rows*"])
    (kept,) = saved(pytester)
    assert len(kept.results) == 1
    assert not kept.status.complete
    assert list(kept.path.parent.iterdir()) == [kept.path]


def test_runs_at_once_get_numbers_of_their_own(tmp_path):
    with ThreadPoolExecutor(8) as pool:
        paths = list(pool.map(lambda n: save_numbered(tmp_path / "platform", "run", b"%d" % n), range(24)))
    assert [int(path.read_text()) for path in paths] == list(range(24))


@pytest.mark.parametrize("gate", [["--moe-compare=1"], ["--benchmark-compare", "--benchmark-compare-fail=median:5%"]])
def test_a_gate_fails_the_slow_test_and_again_when_retried(run, pytester, gate):
    pytester.makepyfile(BENCH + "\ndef test_other(benchmark): benchmark(int)")
    run(*OPTIONS, "--benchmark-autosave", "--benchmark-json=run.json")
    assert len(json.loads((pytester.path / "run.json").read_text())["benchmarks"]) == 4
    claim_times(saved(pytester)[0].path, [100, 1e-9, 100, 100])
    for _ in range(2):
        result = run(*OPTIONS, *gate, "--benchmark-autosave", "--junitxml=junit.xml")
        result.assert_outcomes(passed=3, failed=1)
        assert "Traceback" not in result.stderr.str()
        assert "t2] is slower than the baseline" in (pytester.path / "junit.xml").read_text()
    assert [len(each.results) for each in saved(pytester)] == [3, 3, 3]

    for nothing in ("--moe-seed=1", "--benchmark-disable", "--benchmark-skip"):
        result = run(*OPTIONS, *gate, nothing, "-k", "test_it")
        assert result.ret == pytest.ExitCode.TESTS_FAILED
        result.stdout.fnmatch_lines(["the gate compared nothing*"])


def test_other_hardware_and_storage_elsewhere(run, pytester, tmp_path):
    pytester.makepyfile(BENCH)
    options = [*OPTIONS, f"--benchmark-storage={tmp_path}"]
    run(*options, "--benchmark-autosave")
    (path,) = tmp_path.glob("*/*.json")
    path.write_text(path.read_text().replace('"sockets": ', '"sockets": 9'))
    refused = run(*options, "--moe-compare=1")
    assert refused.ret == pytest.ExitCode.USAGE_ERROR
    refused.stderr.fnmatch_lines(["*--moe-allow-other-hardware*", "  sockets: 9* -> *"])
    assert run(*options, "--benchmark-compare").ret == pytest.ExitCode.OK


def test_timing_under_xdist_is_refused(run, pytester):
    pytester.makepyfile(BENCH)
    result = run(*OPTIONS, "-n", "1")
    result.assert_outcomes(skipped=3)
    result.stdout.fnmatch_lines(["*checked, but not timed: xdist's workers share cores*"])
    run(*OPTIONS, "-n", "1", "--benchmark-autosave").assert_outcomes(failed=3)


def test_tests_of_one_name_in_two_files_stay_apart(run, pytester):
    one_case = BENCH.replace("[1, 2, 3]", "1")
    pytester.makepyfile(test_a=one_case, test_b=one_case)
    for _ in range(2):
        run(*OPTIONS, "--benchmark-autosave")
    claim_times(saved(pytester)[0].path, [100, 1e-9])
    comparison = compare_runs(*([each] for each in saved(pytester)), 0.03, None)
    assert {case.case.partition("::")[0]: case.verdict for case in comparison.cases} == {
        "test_a.py": "faster",
        "test_b.py": "slower",
    }
    gates = ["--moe-compare=1", "--benchmark-compare=0001", "--benchmark-compare-fail=median:5%"]
    result = run(*OPTIONS, *gates)
    result.assert_outcomes(passed=1, failed=1)
    result.stdout.fnmatch_lines(["FAILED test_b.py*"])
