"""Saving as the run goes, and the regression checks inside pytest."""

import errno
import json
import os
from concurrent.futures import ThreadPoolExecutor
from unittest.mock import Mock

import pytest
from projects import THREE_CASES, saved

from pytest_moeperf.runs.comparison import compare_runs
from pytest_moeperf.runs.journal import save_numbered
from pytest_moeperf.runs.saved import read_run

# A project's ordinary benchmark, on a clock of its own so that the stock check never finds it slower.
OTHER = """
@pytest.mark.benchmark(timer=__import__("itertools").count().__next__)
def test_other(benchmark): benchmark.pedantic(int)
"""
OPTIONS = ["--moe-kernel=torch.int4"]
pytestmark = pytest.mark.usefixtures("times")


def test_finished_rows_outlive_an_interruption(run_here, pytester):
    pytester.makepyfile(THREE_CASES + "    import pytest\n    if 't3' in repr(moe_kernel): pytest.exit('stop')")
    run_here(*OPTIONS, "--benchmark-autosave", "--benchmark-json=run.json")
    (autosaved,) = saved(pytester)
    for kept in (autosaved, read_run(pytester.path / "run.json")):
        assert [result.row.details["tokens"] for result in kept.results] == [1, 2]
        assert not kept.status.complete


def test_a_full_disk_keeps_the_earlier_rows_and_fails_the_run(run_here, pytester, monkeypatch):
    monkeypatch.setattr(os, "fsync", Mock(side_effect=[None, *[OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))] * 9]))
    pytester.makepyfile(THREE_CASES)
    result = run_here(*OPTIONS, "--benchmark-autosave")
    assert result.ret == 2
    result.stdout.fnmatch_lines([f"cannot write *: {os.strerror(errno.ENOSPC)}; it holds the earlier rows*"])
    (kept,) = saved(pytester)
    assert len(kept.results) == 1
    assert not kept.status.complete
    assert list(kept.path.parent.iterdir()) == [kept.path]


def test_runs_at_once_get_numbers_of_their_own(tmp_path):
    with ThreadPoolExecutor(8) as pool:
        paths = list(pool.map(lambda n: save_numbered(tmp_path / "platform", "run", b"%d" % n), range(24)))
    assert [int(path.read_text()) for path in paths] == list(range(24))


@pytest.mark.parametrize("check", [["--moe-compare=1"], ["--benchmark-compare", "--benchmark-compare-fail=median:5%"]])
def test_a_regression_check_fails_the_slow_test_and_again_when_retried(run_here, pytester, times, check):
    pytester.makepyfile(THREE_CASES + OTHER)
    run_here(*OPTIONS, "--benchmark-autosave", "--benchmark-json=run.json")
    assert len(json.loads((pytester.path / "run.json").read_text())["benchmarks"]) == 4
    times.of = lambda job: 2e-3 if job.case.tokens == 2 else 1e-3
    for _ in range(2):
        result = run_here(*OPTIONS, *check, "--benchmark-autosave", "--junitxml=junit.xml")
        result.assert_outcomes(passed=3, failed=1)
        assert "Traceback" not in result.stderr.str()
        assert "t2] is slower than the baseline" in (pytester.path / "junit.xml").read_text()
    assert [len(saved_run.results) for saved_run in saved(pytester)] == [3, 3, 3]

    # Another seed is the user's choice. Without timing, the baseline's cases are lost.
    for nothing, status in (("--moe-seed=1", 2), ("--benchmark-disable", 1), ("--benchmark-skip", 1)):
        result = run_here(*OPTIONS, *check, nothing, "-k", "test_it")
        assert result.ret == status
        result.stdout.fnmatch_lines(["nothing was compared*"])


def test_other_hardware_and_storage_elsewhere(run_here, pytester, tmp_path):
    pytester.makepyfile(THREE_CASES)
    options = [*OPTIONS, f"--benchmark-storage={tmp_path}"]
    run_here(*options, "--benchmark-autosave")
    (path,) = tmp_path.glob("*/*.json")
    path.write_text(path.read_text().replace('"sockets": ', '"sockets": 9'))
    refused = run_here(*options, "--moe-compare=1")
    assert refused.ret == pytest.ExitCode.USAGE_ERROR
    refused.stderr.fnmatch_lines(["*--moe-allow-other-hardware*", "  sockets: 9* -> *"])
    assert run_here(*options, "--benchmark-compare").ret == pytest.ExitCode.OK


def test_tests_of_one_name_in_two_files_stay_apart(run_here, pytester, times):
    one_case = THREE_CASES.replace("[1, 2, 3]", "1")
    pytester.makepyfile(test_a=one_case, test_b=one_case)
    in_order = iter([4e-3, 1e-3, *[2e-3] * 4])
    times.of = lambda _: next(in_order)
    for _ in range(2):
        run_here(*OPTIONS, "--benchmark-autosave")
    comparison = compare_runs(*([saved_run] for saved_run in saved(pytester)), 0.03, None)
    assert {case.case.partition("::")[0]: case.verdict for case in comparison.cases} == {
        "test_a.py": "faster",
        "test_b.py": "slower",
    }
    checks = ["--moe-compare=1", "--benchmark-compare=0001", "--benchmark-compare-fail=median:5%"]
    result = run_here(*OPTIONS, *checks)
    result.assert_outcomes(passed=1, failed=1)
    result.stdout.fnmatch_lines(["FAILED test_b.py*"])
