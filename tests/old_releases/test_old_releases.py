"""kt-kernel releases with known faults. `tox -e kt070,kt061` installs them and names their interpreter.

These run only when they are asked for, so they fail, and do not skip, if the interpreter or the CPU is lacking.
"""

import os
from pathlib import Path
from xml.etree import ElementTree

import pytest

from pytest_moeperf.core.hardware import cpu_flags, why_unusable

CORRECTNESS = Path(__file__).parents[1] / "correctness"
KERNEL = "kt.AMXInt4_KGroup"


@pytest.fixture
def check(pytester):
    """Run the accuracy suite, with the old release as kt-kernel."""
    python = os.environ.get("MOEPERF_OLD_KT_PYTHON") or pytest.fail("no old release is named; run tox -e kt070,kt061")
    assert "avx512bw" in cpu_flags(), f"{KERNEL} needs a CPU with AVX-512"
    pytester.makeini("[pytest]")
    common = [CORRECTNESS, "-q", "-c", "tox.ini", "-p", "no:cacheprovider", f"--moe-python=kt.*={python}"]
    return lambda *options: pytester.runpytest_subprocess(*common, *options)


def test_kt070_fails_on_code_minus_8(check):
    result = check(f"--moe-kernel={KERNEL}", "-k", "test_codes or test_patterns")
    # Quantizing to max / 7 never gives code -8, and those cases pass.
    result.assert_outcomes(passed=4, failed=2)
    result.stdout.fnmatch_lines(["moeperf: kt_kernel 0.7.0 on *", "FAILED *extreme_codes*"])


def test_kt061_dies_cleanly(check):
    assert why_unusable("amx"), "0.6.1 has been seen to die only on CPUs without AMX"
    result = check(f"--moe-kernel={KERNEL},torch.int4", "--moe-sweep=quick", "--junitxml=tests.xml")
    failed = ElementTree.parse("tests.xml").findall(".//testcase[failure]")
    assert result.ret == pytest.ExitCode.TESTS_FAILED
    assert result.parseoutcomes()["passed"] > 0
    assert {KERNEL in test.get("name") for test in failed} == {True}
    assert "died of SIGILL" in failed[0].findtext("failure")
