"""Whether `ab` on the emulated H100 shows real changes from pull requests as the count that their authors blamed.

Each change is made in a copy of the installed library, in our own words, and `ab` compares two such folders on
Qwen3-30B-A3B. A change shows if the blamed count moved in the direction that its authors gave.
"""

import argparse
import json
import re
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import NamedTuple

from planted_cuda_bugs import copy_package

VLLM = "vllm/model_executor/layers/fused_moe/fused_moe.py"
SGLANG = "sglang/srt/layers/moe/moe_runner/triton_utils/moe_align_block_size.py"


class Change(NamedTuple):
    kernel: str
    file: str
    edits: dict[str, str]
    """Each match of a pattern is replaced in the candidate."""
    options: tuple[str, ...]
    blamed: str
    grows: bool
    later: tuple[str, dict[str, str]] | None = None
    """A file, and the edits that take a later change out of both copies, since it would hide this one."""


CHANGES = {
    "vLLM 34279 makes all strides int64": Change(
        "vllm.triton",
        VLLM,
        {r"(?m)^(    stride_\w+),": r"\1: tl.int64,"},
        ("--moe-format=bf16", "--moe-tokens=16"),
        "registers",
        grows=True,
    ),
    "vLLM 47593 keeps 16-row tiles while experts have few rows": Change(
        "vllm.triton",
        VLLM,
        {r'"BLOCK_SIZE_M": 16 if M <= 64 ': '"BLOCK_SIZE_M": 16 if M <= 64 or M * topk < 16 * E '},
        ("--moe-format=fp8_block", "--moe-tokens=128"),
        "tensor_flops",
        grows=False,
    ),
    "SGLang 32395, taken out again, aligns a tiny batch in one launch": Change(
        "sglang.triton",
        SGLANG,
        {r"if pairwise_available and topk_ids": "if False and topk_ids"},
        ("--moe-format=bf16", "--moe-tokens=1"),
        "launches",
        grows=True,
        later=("sglang/kernels/ops/moe/moe_align.py", {r"if num_buckets < 1 or required > max_threads:": "if True:"}),
    ),
}


def edit(package, file, edits):
    source = (package / file).read_text()
    for pattern, replacement in edits.items():
        source, count = re.subn(pattern, replacement, source)
        assert count, f"the source no longer has {pattern}"
    (package / file).write_text(source)


def shows(change, folder):
    for side in ("base", "new"):
        copy_package(change.kernel.partition(".")[0], folder / side)
        if change.later:
            edit(folder / side, *change.later)
    edit(folder / "new", change.file, change.edits)
    chosen = ["--moe-emulate=h100", f"--moe-kernel={change.kernel}", "-k", "layer", *change.options]
    command = [sys.executable, "-m", "pytest_moeperf", "ab", "base", "new", "--no-accuracy", "--json", "ab.json"]
    if subprocess.run([*command, "--", *chosen], cwd=folder).returncode:
        return False
    (case,) = json.loads((folder / "ab.json").read_text())["cases"]
    before, after = (case[side][change.blamed] for side in ("base_counts", "new_counts"))
    return after > before if change.grows else after < before


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("-k", default="", help="only the changes whose names contain this")
    keyword, shown = parser.parse_args().k, {}
    for name, change in CHANGES.items():
        if keyword in name:
            print(f"\n{name}", flush=True)
            with tempfile.TemporaryDirectory() as folder:
                shown[name] = shows(change, Path(folder))
    for name, has_shown in shown.items():
        print(f"{name}: {'shows' if has_shown else 'DOES NOT SHOW'} in {CHANGES[name].blamed}")
    sys.exit(not all(shown.values()))
