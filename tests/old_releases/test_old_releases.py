"""Faults that libraries released and then fixed. The suite must fail before each fix, and pass after it.

`tox -e releases` runs these. They run only when they are asked for, so those that need AVX-512 fail without it.
"""

import shlex
import subprocess
import sys
import sysconfig
import venv
from importlib.metadata import version
from pathlib import Path
from typing import NamedTuple
from xml.etree import ElementTree

import pytest

from pytest_moeperf.core.hardware import cpu_flags, why_unusable

TESTS = Path(__file__).parents[1]
GGML = "llama-cpp-python"
NVCC = "cuda-toolkit[cccl,crt,cudart,nvcc,nvvm]==13.0.2"
ALIGN = "--moe-kernel=sglang.align --moe-emulate=h100 -k qwen3-30b-a3b-t33"
GATE = "--moe-kernel=sglang.fused_gate --moe-emulate=h100 --moe-format=fp32"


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
    "transformers-groups-masked-with-zero": Fault(
        "transformers",
        "5.5.4",
        "5.6.0",
        "--moe-kernel=transformers.router -k 'deepseek-v3 and negative_logits'",
        "and the best groups are",
    ),
    "sglang-group-ties": Fault("sglang", "0.5.23", "1.0.1", f"{GATE} -k 'bias-groups and ties_logits'", "takes expert"),
    "sglang-repeated-ids": Fault("sglang", "0.5.20", "0.5.21", f"{GATE} -k 'e60k5 and nonfinite'", "an expert twice"),
    "sglang-softplus": Fault(
        "sglang", "0.5.19", "0.5.20", f"{GATE} -k 'sqrtsoftplus and underflow'", "which should be"
    ),
    # The release in between has the next fault, in the same case.
    "sglang-padding-overrun": Fault("sglang", "0.5.21", "0.5.23", ALIGN, "outside the GPU's tensors"),
    "sglang-missing-barrier": Fault("sglang", "0.5.22", "0.5.23", ALIGN, "whose expert is"),
    "ggml-small-scratch": Fault(
        GGML, "0.3.9", "0.3.10", "--moe-kernel=ggml.repack -k 'q4_0 and e270'", "died of SIGABRT"
    ),
}


def install_what_sglang_imports(folder, packages):
    """They stay out of our own environment, where old releases of transformers would trip over them."""
    needs = [f"torch=={version('torch').partition('+')[0]}", "triton==3.9.0", NVCC, "ninja", "meteorjson", "dill"]
    arguments = [f"--python={folder}/bin/python", "-q", "-r", TESTS / "libraries/triton.txt", *needs]
    subprocess.run([sys.executable, "-I", TESTS / "libraries/install.py", *arguments], check=True)
    # Older releases import this to decode images, and its wheel needs a torch that is built for CUDA.
    packages.joinpath("torchvision").mkdir(exist_ok=True)
    packages.joinpath("torchvision/io.py").write_text("decode_jpeg = None")


def installed(library, release):
    """A folder with this release. For a Python package it is an environment that borrows the rest from ours."""
    folder, requirement = Path(sys.prefix, "releases", f"{library}-{release}"), f"{library}=={release}"
    if library == GGML:
        folder.mkdir(parents=True, exist_ok=True)
        script, arguments = "build_ggml.py", [f"--release={requirement}", f"--target={folder}"]
    else:
        venv.create(folder, symlinks=True)
        packages = next(folder.glob("lib/*/site-packages"))
        packages.joinpath("borrowed.pth").write_text(sysconfig.get_path("purelib"))
        if library == "sglang":
            install_what_sglang_imports(folder, packages)
        # These pin a torch that their kernels do not link.
        alone = ["--no-deps"] if library in ("kt-kernel", "sglang") else []
        script, arguments = "install.py", [f"--python={folder}/bin/python", "-q", *alone, requirement]
    subprocess.run([sys.executable, "-I", TESTS / "libraries" / script, *arguments], check=True)
    return folder


@pytest.fixture
def folders(fault):
    """Both releases. They are installed before pytester moves the home folder, which has the caches."""
    if fault.library in ("kt-kernel", "onnxruntime", GGML):
        assert "avx512bw" in cpu_flags(), "several of this library's faults are in code for AVX-512"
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
