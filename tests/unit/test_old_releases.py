"""kt-kernel releases with known faults. `tox -e kt070,kt061` installs them and names their interpreter."""

import json
import os

import pytest

from pytest_moeperf.hardware import why_unusable


def interpreter(release):
    return os.environ.get(f"MOEPERF_PYTHON_KT_{release}") or pytest.skip(f"run by tox -e kt{release}")


def test_070_fails_on_code_minus_8(run, correctness, real_kt):
    options = [correctness, "--moe-kernel=kt.AMXInt4_KGroup", f"--moe-python={interpreter('070')}", "-q"]
    result = run(*options, "-k", "test_codes or test_patterns")
    # Quantizing to max / 7 never gives code -8, and those cases pass.
    result.assert_outcomes(passed=4, failed=2)
    result.stdout.fnmatch_lines(["moeperf: kt_kernel 0.7.0 on *", "FAILED *extreme_codes*"])


def test_061_dies_cleanly(run, pytester, correctness, real_kt):
    if why_unusable("amx") is None:
        pytest.skip("0.6.1 has been seen to die only on CPUs without AMX")
    options = [
        "--moe-kernel=kt.AMXInt4_KGroup,torch.int4",
        "--moe-sweep=quick",
        f"--moe-python=kt.*={interpreter('061')}",
    ]
    result = run(correctness, *options, "-p", "first_failure")
    failures = json.loads((pytester.path / "failures.json").read_text())
    assert result.ret == pytest.ExitCode.TESTS_FAILED
    assert list(failures) == ["kt.AMXInt4_KGroup"]
    assert "died of SIGILL" in failures["kt.AMXInt4_KGroup"]["message"]
