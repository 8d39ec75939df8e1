"""Which bugs the standard sweep catches on an emulated H100, when they are planted in vLLM's and SGLang's Triton GEMMs.

There are 12 bugs, which a model wrote without reading the emulator. Then come SGLang's `swap_ab` branch multiplied by
zero, and the bug of its pull request 30485. Each is planted in a copy of the Python source, in the PTX before ptxas
assembles it, or in a tensor map. The libraries choose their own block sizes, and the sweep runs in one format
that reaches the code.

A bug is caught if pytest exits with 1, and the same tests pass without it. For all but the last, a `wgmma` build that
has it must have been launched.
"""

import os
import re
import shutil

import triton_hooks
from planted_cuda_bugs import Target, main, outcome, replaced


def vllm(format):
    file = "vllm/model_executor/layers/fused_moe/fused_moe.py"
    return Target("vllm.triton", file, ("--moe-emulate=h100", f"--moe-format={format}"))


def sglang(format):
    file = "sglang/kernels/ops/moe/fused_moe_triton_kernels.py"
    return Target("sglang.triton", file, ("--moe-emulate=h100", f"--moe-format={format}"))


def descriptor(swizzle, stride):
    """The upper bits of a matrix descriptor, as Triton writes them."""
    return str({128: 1, 64: 2, 32: 3}[swizzle] << 62 | stride // 16 << 32)


SWAPPED_SCALES = r"\(a_scale \* b_scale\[None, :\]\)"
# Each has its target and its place. Then come a pattern and what replaces its first match, or a field and its value.
BUGS = {
    "wait: the accumulator is scaled with no wgmma.wait_group": (
        vllm("fp8_block"),
        "ptx",
        r"wgmma\.wait_group\.sync\.aligned 0;",
        "",
    ),
    "wait: a stage is refilled while a wgmma may still read it": (
        vllm("bf16"),
        "ptx",
        r"wgmma\.wait_group\.sync\.aligned 1;",
        "wgmma.wait_group.sync.aligned 2;",
    ),
    "wait: none on the mbarrier of the weights' TMA load": (
        vllm("fp8_block"),
        "ptx",
        r"mbarrier\.try_wait[^;]*;\s+@!complete bra\.uni waitLoop;",
        "",
    ),
    "wait: cp.async.wait_group leaves one group too many pending": (
        sglang("bf16"),
        "ptx",
        r"(cp\.async\.wait_group\s+)2;",
        r"\g<1>3;",
    ),
    "fence: no wgmma.fence": (sglang("fp8_tensor"), "ptx", r"wgmma\.fence\.sync\.aligned;", ""),
    "fence: no fence.proxy.async between cp.async and wgmma": (
        vllm("fp8_tensor"),
        "ptx",
        r"fence\.proxy\.async.*;",
        "",
    ),
    "barrier: none between wgmma.wait_group and the refill of its stage": (
        vllm("bf16"),
        "ptx",
        r"(?s)(wgmma\.wait_group\.sync\.aligned 1;.*?)bar\.sync\s+0;",
        r"\1",
    ),
    "swizzle: one matrix descriptor says 64 bytes for 128": (
        vllm("fp8_tensor"),
        "ptx",
        descriptor(swizzle=128, stride=1024),
        descriptor(swizzle=64, stride=1024),
    ),
    "swizzle: the weights' tensor map has none": (vllm("fp8_block"), "tensor map", "swizzle", 0),
    "stride: one matrix descriptor has half the stride between groups of 8 rows": (
        vllm("bf16"),
        "ptx",
        descriptor(swizzle=128, stride=1024),
        descriptor(swizzle=128, stride=512),
    ),
    "bound: SWAP_AB reads one weight past the end of K": (
        vllm("fp8_tensor"),
        "source",
        r"(b_mask = offs_k\[None, :\]) <( K - k \* BLOCK_SIZE_K\s+b = tl\.load\(b_ptrs, mask=b_mask)",
        r"\1 <=\2",
    ),
    "scale: swap_ab gives every block of K the first weight scale": (
        sglang("fp8_block"),
        "source",
        SWAPPED_SCALES,
        "(tl.load(b_scale_ptrs) * b_scale[None, :])",
    ),
    "zero: the swap_ab branch is multiplied by zero": (sglang("fp8_block"), "source", SWAPPED_SCALES, r"\g<0> * 0"),
    "switch: another rank's rows are zeroed in an output that has one row for each token": (
        sglang("bf16")._replace(first_tests="test_serving.py"),
        "condition",
        r"FUSE_ADD_TO_OUTPUT or FUSE_SUM_ALL_REDUCE(?=\)\s+\):\s+write_zeros)",
        "FUSE_ADD_TO_OUTPUT",
    ),
}


def with_hooks(source, *arguments):
    return f"{source}\nimport triton_hooks\ntriton_hooks.install(*{arguments!r})\n"


def try_bug(folder, target, source, place, *edit):
    if place == "condition":
        # It is decided as the kernel is compiled, so no line of the PTX shows it.
        return outcome(folder, target, replaced(source, *edit), source)
    shutil.copy(triton_hooks.__file__, folder)
    log = folder / "launches.txt"
    log.write_text("")
    if place == "source":
        wrong = replaced(source, *edit)
        line = source.count("\n", 0, re.search(edit[0], source).start()) + 1
        # A branch that the build leaves out has no line in its PTX.
        wrong = with_hooks(wrong, str(log), rf"\.loc\s+1 {line} ")
    else:
        wrong = with_hooks(source, str(log), re.escape(triton_hooks.MARK), place, *edit)
    result = outcome(folder, target, wrong, with_hooks(source, os.devnull, ""))
    launches = log.read_text().split()
    if not launches:
        return f"INVALID, since no build with the bug was launched: {result}"
    return f"{result}\n    launches with the bug: {len(launches)}; builds: {len(set(launches))}"


if __name__ == "__main__":
    main(__doc__, BUGS, try_bug)
