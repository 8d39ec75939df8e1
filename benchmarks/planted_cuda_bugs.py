"""Which bugs the standard sweep catches on the emulator, when they are planted in copies of the real kernels.

There are 12 bugs of indices, bounds, scales, waits and barriers, in Marlin and FlashInfer, planted one at a time. The
two around FlashInfer's output store are no blind test: the emulator's rule about stored tiles, and the case that reuses
buffers, were written for them.

A bug is caught if pytest exits with 1, and the same tests pass without it.
"""

import argparse
import os
import re
import shutil
import subprocess
import sys
import tempfile
from importlib.util import find_spec
from pathlib import Path
from typing import NamedTuple
from xml.etree import ElementTree

import pytest

SUITE = Path(__file__).parents[1] / "tests/correctness"


class Target(NamedTuple):
    kernel: str
    file: str
    options: tuple[str, ...] = ("--moe-emulate=cuda",)
    # The single GEMM comes first, since it compiles the least.
    first_tests: str = "test_routed_gemm.py"


MARLIN = Target("sglang.marlin_jit", "sglang/kernels/jit/csrc/gemm/marlin_moe/marlin_template.h")
NVFP4 = Target(
    "flashinfer.nvfp4", "flashinfer/gemm/kernels/grouped_gemm_masked_blackwell.py", first_tests="test_grouped_gemm.py"
)
# Each has its kernel, a pattern, and what replaces the pattern's first match.
BUGS = {
    "index: a slot's token is its remainder": (MARLIN, r"= idx / top_k;", "= idx % prob_m;"),
    "bound: padding slots read a routing weight": (MARLIN, r"idx = idx < prob_m_top_k \? idx : 0;", ""),
    "scale: the pointer skips by the new expert's number": (
        MARLIN,
        r"\(expert_id - old_expert_id\)(?= \* sca)",
        "expert_id",
    ),
    "wait: one stage too few has arrived": (MARLIN, r"cp_async_wait<stages - 2>", "cp_async_wait<stages - 1>"),
    "wait: a part is added before the output is zeroed": (
        MARLIN,
        r"wait_negative_and_add\(&locks\[locks_off\]\)",
        "{}",
    ),
    "barrier: none after a stage arrives": (MARLIN, r"(cp_async_wait<stages - 2>\(\);)\s+__syncthreads\(\);", r"\1"),
    "barrier: none before the output is read back": (
        MARLIN,
        r"(4 \* c_sh_stride\);\s+}\s+})\s+__syncthreads\(\);",
        r"\1",
    ),
    "bound: a count past the last group is read": (
        NVFP4,
        r"(batch_idx \+= Int32\(1\)\s+keep_running = batch_idx) <",
        r"\1 <=",
    ),
    "scale: every group gets the first alpha": (NVFP4, r"alpha\[work_tile.tile_idx\[2\]\]", "alpha[0]"),
    "wait: the product does not wait for its tiles": (NVFP4, r"ab_pipeline.consumer_wait\([^)]*\)", "pass"),
    "wait: an output buffer is reused while it is stored": (
        NVFP4,
        r"(acquire\(\)\s+else:\s+)c_pipeline.producer_acquire\(\)",
        r"\1pass",
    ),
    "barrier: none before the output is stored": (
        NVFP4,
        r"(visible to TMA store\s+cute.arch.fence_proxy\(.*\))\s+cute.arch.barrier\([^)]*\)",
        r"\1",
    ),
}


def copy_package(name, folder):
    def copy(source, target):
        (os.symlink if Path(source).stat().st_size > 1 << 20 else shutil.copy2)(source, target)

    shutil.copytree(Path(find_spec(name).origin).parent, folder / name, copy_function=copy)


def replaced(source, pattern, replacement):
    wrong, count = re.subn(pattern, replacement, source, count=1)
    assert count, f"the source no longer has {pattern}"
    return wrong


def run_tests(folder, target, source, tests):
    """Returns pytest's status and its reports of the tests that ran, with `source` as the target's file."""
    (folder / target.file).write_text(source)
    report = folder / "report.xml"
    report.unlink(missing_ok=True)
    options = ["-x", f"--moe-kernel={target.kernel}", f"--moe-require={target.kernel}", f"--junitxml={report}"]
    paths = os.pathsep.join(filter(None, [str(folder), os.environ.get("PYTHONPATH")]))
    variables = os.environ | {"PYTHONPATH": paths, "TRITON_CACHE_DIR": str(folder / "triton_cache")}
    command = [sys.executable, "-m", "pytest", *tests, *options, *target.options]
    done = subprocess.run(command, env=variables, capture_output=True, text=True)
    if not report.exists():
        sys.exit(done.stdout + done.stderr)
    return done.returncode, ElementTree.parse(report).findall(".//testcase[@name]")


def node_id(test):
    return f"{SUITE / test.get('classname').rpartition('.')[2]}.py::{test.get('name')}"


def outcome(folder, target, wrong_source, control_source):
    files = sorted(SUITE.glob("test_*.py"), key=lambda file: file.name != target.first_tests)
    status, tests = run_tests(folder, target, wrong_source, files)
    if status == pytest.ExitCode.OK:
        return f"MISSED by {sum(test.find('skipped') is None for test in tests)} tests"
    failures = [failure.get("message") for test in tests for failure in test.findall("failure")]
    if status != pytest.ExitCode.TESTS_FAILED or not failures:
        return f"NOT CAUGHT: pytest exited with {status}"
    message = "\n    ".join(failures[0].splitlines()[:2])
    # A bug that does not compile shows nothing about the emulator.
    if re.search("nvcc failed|adapter raised", message):
        return f"INVALID: {message}"
    control_status, _ = run_tests(folder, target, control_source, map(node_id, tests))
    if control_status != pytest.ExitCode.OK:
        return f"INVALID, since pytest exits with {control_status} without the bug: {message}"
    return f"caught by test {len(tests)}, {tests[-1].get('name')}\n    {message}"


def try_bug(folder, target, source, pattern, replacement):
    return outcome(folder, target, replaced(source, pattern, replacement), source)


def main(description, bugs, try_bug):
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("words", nargs="?", default="", help="plant only the bugs whose kernel or name has these words")
    words = parser.parse_args().words
    chosen = {name: bug for name, bug in bugs.items() if words in f"{bug[0].kernel}, {name}"}
    with tempfile.TemporaryDirectory() as temporary:
        folder = Path(temporary)
        for package in {target.file.partition("/")[0] for target, *_ in chosen.values()}:
            copy_package(package, folder)
        sources = {target.file: (folder / target.file).read_text() for target, *_ in chosen.values()}
        for name, (target, *edit) in chosen.items():
            print(f"{target.kernel}, {name}\n  {try_bug(folder, target, sources[target.file], *edit)}", flush=True)
            (folder / target.file).write_text(sources[target.file])


if __name__ == "__main__":
    main(__doc__, BUGS, try_bug)
