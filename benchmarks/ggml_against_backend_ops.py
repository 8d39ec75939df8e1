"""Our time for one of ggml's matmuls, interleaved with that of llama.cpp's `test-backend-ops perf`, given by its path.

That program repeats one token on Qwen3-30B-A3B's 128 experts, with half of the CPUs. Both must use the same build.
"""

import json
import os
import re
import statistics
import subprocess
import sys
import tempfile
from pathlib import Path

from common import run

TURNS = 5
OURS = [str(Path(__file__).parents[1].absolute() / "tests/perf"), "-k", "routed_gemm", "--benchmark-json=run.json"]
OURS += ["--moe-kernel=ggml.mul_mat_id", "--moe-format=q4_k", "--moe-model=qwen3-30b-a3b", "--moe-cache=warm"]
OURS += ["--moe-tokens=1", "--moe-layers=1", "--moe-draws=1", f"--moe-threads={max(os.cpu_count() // 2, 1)}"]


def their_seconds(program):
    shape = "type_a=q4_K,type_b=f32,n_mats=128,n_used=8,b=0,m=768,n=1,k=2048"
    printed = subprocess.check_output([program, "perf", "-b", "CPU", "-o", "MUL_MAT_ID", "-p", shape], text=True)
    return float(re.search(r"([\d.]+) us/run", printed)[1]) / 1e6


def our_seconds():
    with tempfile.TemporaryDirectory() as folder:
        run(folder, "pytest", *OURS)
        return json.loads(Path(folder, "run.json").read_text())["benchmarks"][0]["stats"]["median"]


if __name__ == "__main__":
    turns = [(our_seconds(), their_seconds(sys.argv[1])) for _ in range(TURNS)]
    pairs = ", ".join(f"{1e6 * ours:.0f} for {1e6 * theirs:.0f} us" for ours, theirs in turns)
    print(f"ours / theirs = {statistics.median(a / b for a, b in turns):.3f} ({pairs})")
