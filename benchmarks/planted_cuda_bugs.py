"""Which bugs the standard sweep catches on the emulator, when they are planted in copies of the real kernels.

There are 12 bugs of indices, bounds, scales, waits and barriers, in Marlin and FlashInfer, planted one at a time. The
two around FlashInfer's output store are no blind test: the emulator's rule about stored tiles, and the case that reuses
buffers, were written for them.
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

SUITE = Path(__file__).parents[1] / "tests/correctness"
MARLIN = ("sglang.marlin_jit", "sglang/kernels/jit/csrc/gemm/marlin_moe/marlin_template.h", "test_routed_gemm.py")
NVFP4 = ("flashinfer.nvfp4", "flashinfer/gemm/kernels/grouped_gemm_masked_blackwell.py", "test_grouped_gemm.py")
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


def outcome(folder, kernel, first):
    """The single GEMM comes first, since it compiles the least."""
    files = sorted(SUITE.glob("test_*.py"), key=lambda file: file.name != first)
    options = ["-x", "-q", "--moe-emulate=cuda", f"--moe-kernel={kernel}", f"--moe-require={kernel}"]
    variables = os.environ | {"PYTHONPATH": str(folder)}
    done = subprocess.run(
        [sys.executable, "-m", "pytest", *files, *options], env=variables, capture_output=True, text=True
    )
    if failure := re.search(rf"^{kernel} on (.*\n.*)", done.stdout, re.MULTILINE):
        # A bug that does not compile shows nothing about the emulator.
        return f"{'INVALID' if re.search('nvcc failed|adapter raised', failure[1]) else 'caught'}: {failure[1]}"
    return f"MISSED: {done.stdout.splitlines()[-1]}"


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("words", nargs="?", default="", help="plant only the bugs whose name has these words")
    chosen = {name: bug for name, bug in BUGS.items() if parser.parse_args().words in name}
    with tempfile.TemporaryDirectory() as temporary:
        for package in {bug[0][1].partition("/")[0] for bug in chosen.values()}:
            copy_package(package, Path(temporary))
        for name, ((kernel, file, first), pattern, replacement) in chosen.items():
            original = (path := Path(temporary, file)).read_text()
            wrong, count = re.subn(pattern, replacement, original, count=1)
            assert count, f"the source has changed at: {name}"
            path.write_text(wrong)
            print(f"{kernel}, {name}\n  {outcome(temporary, kernel, first)}", flush=True)
            path.write_text(original)
