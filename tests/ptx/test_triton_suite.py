"""The configs and the lines of a Triton kernel, as a user's run of pytest reports them."""

import subprocess
import sys

import pytest

from pytest_moeperf.core.hardware import why_unusable
from pytest_moeperf.core.machine import cache_folder

pytest.importorskip("triton")
pytestmark = pytest.mark.skipif(not why_unusable("cuda"), reason="this machine has a GPU, which would be used")
CACHE = cache_folder().parent
KERNEL = """
import torch, triton, triton.language as tl
from pytest_moeperf import Needs, as_kernel

assert triton.runtime.driver.active.get_current_target().arch == 89

@triton.jit
def clear(out, place, count, ZERO: tl.constexpr = 0.0):
    tl.store(out + place, ZERO, place < count)  # never

@triton.autotune([triton.Config({"BLOCK": 128}), triton.Config({"BLOCK": 256})], ["count"])
@triton.jit
def copy_to(out, values, count, idle_block, BLOCK: tl.constexpr):
    place = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    if count == 12345:
        clear(out, place, count)  # never
        return  # never
    value = tl.load(values + place, place < count)
    value = value * 1
    if BLOCK == 128:
        value = value.to(value.dtype)
    if BLOCK == 512:
        value = -value  # never
    tl.store(out + place, value, (place < count) & (idle_block != BLOCK))

def layer(x, w13, w2, topk_weights, topk_ids, idle_block=0):
    gate, up = torch.einsum("th,tkih->tki", x.float(), w13[topk_ids].float()).chunk(2, -1)
    hidden = torch.nn.functional.silu(gate) * up * topk_weights[..., None]
    values = torch.einsum("tki,tkhi->th", hidden, w2[topk_ids].float()).to(x.dtype).contiguous()
    out = torch.zeros_like(values)
    copy_to[lambda config: (triton.cdiv(out.numel(), config["BLOCK"]),)](out, values, out.numel(), idle_block)
    return out

def second_is_idle(x, w13, w2, topk_weights, topk_ids):
    return layer(x, w13, w2, topk_weights, topk_ids, 256)

Mine = as_kernel(second_is_idle, hardware=Needs("cuda"))
"""
TESTS = """
import pytest, torch
from mine import layer
from pytest_moeperf import Model, assert_moe_close

@pytest.fixture
def inputs():
    torch.manual_seed(0)
    shapes = [(4, 64), (2, 128, 64), (2, 64, 64)]
    tensors = [torch.randn(shape, dtype=torch.bfloat16, device="cuda") / 8 for shape in shapes]
    return [*tensors, torch.ones(4, 1, device="cuda"), torch.tensor([[0], [1], [1], [0]], device="cuda")]

# In the first test, tuning hides that the first config writes nothing.
@pytest.mark.cuda
@pytest.mark.parametrize("idle_block", [128, 0])
def test_own(inputs, idle_block):
    assert_moe_close(layer(*inputs, idle_block), *inputs)
    inputs.clear()

@pytest.mark.moe_cases(model=Model(4, 2, 64, 64), tokens=4)
def test_kernel(moe_kernel):
    moe_kernel.check()
"""


def test_each_config_is_checked_and_the_lines_that_never_ran_are_named(pytester, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(CACHE))
    monkeypatch.setenv("COLUMNS", "200")
    monkeypatch.delenv("PYTEST_XDIST_WORKER", raising=False)
    lines = pytester.makepyfile(mine=KERNEL, test_it=TESTS).read_text().splitlines()
    never = [number for number, line in enumerate(lines, 1) if line.endswith("# never")]
    result = pytester.runpytest_subprocess("--moe-emulate=l40s", "--moe-kernel=mine:Mine", "--moe-dump=dumps")
    result.assert_outcomes(passed=1, failed=2)
    result.stdout.fnmatch_lines(
        [
            "*_ test_own[[]128] _*",
            "*copy_to ran with BLOCK: 128,*",
            "*_ test_kernel*",
            "*copy_to ran with BLOCK: 256,*",
            "copy_to: 2 autotune configs checked",
            "mine.py:{}, {}-{}, {}".format(*never),
        ]
    )
    assert not result.stderr.str()
    command = [sys.executable, "-m", "pytest_moeperf", "replay", "dumps", "--kernel=mine:Mine"]
    replay = subprocess.run(command, capture_output=True, text=True, check=False)
    assert (replay.returncode, "ran with BLOCK: 256," in replay.stdout, "L40S" in replay.stdout) == (1, True, True)
