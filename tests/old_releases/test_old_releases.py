"""Faults that libraries released and then fixed. The suite must fail before each fix, and pass after it.

`tox -e releases` runs these. They run only when they are asked for, so they fail, and do not skip, without AVX-512.
"""

import shlex
import subprocess
import sys
import sysconfig
import venv
from pathlib import Path
from typing import NamedTuple
from xml.etree import ElementTree

import pytest

from pytest_moeperf.core.hardware import cpu_flags, why_unusable

TESTS = Path(__file__).parents[1]
GGML = "llama-cpp-python"


class Fault(NamedTuple):
    library: str
    fails_on: str
    passes_on: str
    arguments: str
    says: str


FAULTS = {
    "kt-needs-amx": Fault(
        "kt-kernel", "0.6.1.post1", "0.6.2.post3", "--moe-kernel=kt.AMXInt8 -k test_codes", "died of SIGILL"
    ),
    "kt-code-minus-8": Fault(
        "kt-kernel", "0.7.0.post1", "0.7.0.post4", "--moe-kernel=kt.AMXInt4_KGroup -k extreme_codes", "wrong result"
    ),
    "onnxruntime-large-groups": Fault(
        "onnxruntime", "1.24.2", "1.24.3", "--moe-kernel=onnxruntime.qmoe -k 'int4_g64 or int4_g128'", "wrong result"
    ),
    "onnxruntime-one-group": Fault(
        "onnxruntime", "1.30.0", "1.31.0", "--moe-kernel=onnxruntime.qmoe -k 'int8_k and i7296'", "fc2_experts_scales"
    ),
    "transformers-unwritten-rows": Fault(
        "transformers",
        "5.5.4",
        "5.6.0",
        "--moe-kernel=transformers.grouped_mm -k 'test_after_nan and skipped'",
        "NaN or infinite",
    ),
    "transformers-eager-skips": Fault(
        "transformers", "5.17.0", "5.18.0", "--moe-kernel=transformers.eager -k skipped", "smaller than num_classes"
    ),
    "ggml-small-scratch": Fault(
        GGML, "0.3.9", "0.3.10", "--moe-kernel=ggml.repack -k 'q4_0 and e270'", "died of SIGABRT"
    ),
}


def installed(library, release):
    """A folder with this release. For a Python package it is an environment that borrows the rest from ours."""
    folder, requirement = Path(sys.prefix, "releases", f"{library}-{release}"), f"{library}=={release}"
    if library == GGML:
        folder.mkdir(parents=True, exist_ok=True)
        script, arguments = "build_ggml.py", [f"--release={requirement}", f"--target={folder}"]
    else:
        venv.create(folder, symlinks=True)
        next(folder.glob("lib/*/site-packages")).joinpath("borrowed.pth").write_text(sysconfig.get_path("purelib"))
        # kt-kernel pins a torch that it does not link.
        alone = ["--no-deps"] if library == "kt-kernel" else []
        script, arguments = "install.py", [f"--python={folder}/bin/python", "-q", *alone, requirement]
    subprocess.run([sys.executable, "-I", TESTS / "libraries" / script, *arguments], check=True)
    return folder


@pytest.fixture
def folders(fault):
    """Both releases. They are installed before pytester moves the home folder, which has the caches."""
    assert "avx512bw" in cpu_flags(), "several of these faults are in code for AVX-512"
    if "SIGILL" in fault.says and not why_unusable("amx"):
        pytest.skip("it dies only on a CPU without AMX")
    return [installed(fault.library, release) for release in (fault.fails_on, fault.passes_on)]


@pytest.mark.parametrize("fault", FAULTS.values(), ids=FAULTS)
def test_the_suite_fails_before_the_fix_and_passes_after_it(fault, folders, pytester, monkeypatch):
    pytester.makeini("[pytest]")
    # Without tracebacks there is no search for a failure's cause, which takes most of the time.
    options = ["-q", "-c", "tox.ini", "--tb=no", "--runxfail", "--junitxml=tests.xml"]

    def run(folder):
        if fault.library == GGML:
            monkeypatch.setenv("MOEPERF_GGML", str(folder))
        python = [] if fault.library == GGML else [f"--moe-python={folder}/bin/python"]
        return pytester.runpytest_subprocess(TESTS / "correctness", *options, *python, *shlex.split(fault.arguments))

    before = run(folders[0])
    failed = ElementTree.parse("tests.xml").findall(".//testcase[failure]")
    assert before.ret == pytest.ExitCode.TESTS_FAILED
    assert failed
    for test in failed:
        assert fault.says in test.find("failure").get("message") + test.findtext("failure")

    run(folders[1]).assert_outcomes(passed=before.parseoutcomes().get("passed", 0) + len(failed))
