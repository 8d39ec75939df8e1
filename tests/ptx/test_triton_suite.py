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
from pytest_moeperf import Kernel, Needs, as_kernel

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

def in_torch(x, w13, w2, topk_weights, topk_ids):
    gate, up = torch.einsum("th,tkih->tki", x.float(), w13[topk_ids].float()).chunk(2, -1)
    hidden = torch.nn.functional.silu(gate) * up * topk_weights[..., None]
    return torch.einsum("tki,tkhi->th", hidden, w2[topk_ids].float()).to(x.dtype).contiguous()

def layer(x, w13, w2, topk_weights, topk_ids, idle_block=0):
    values = in_torch(x, w13, w2, topk_weights, topk_ids)
    out = torch.zeros_like(values)
    copy_to[lambda config: (triton.cdiv(out.numel(), config["BLOCK"]),)](out, values, out.numel(), idle_block)
    return out

def second_is_idle(x, w13, w2, topk_weights, topk_ids):
    return layer(x, w13, w2, topk_weights, topk_ids, 256)

Mine = as_kernel(second_is_idle, hardware=Needs("cuda"))

class Repacks(Kernel):
    name, formats, hardware = "second_is_idle.in_load", ("bf16",), Needs("cuda")

    def load(self, weights):
        down = weights.down.data.cuda()
        self.w13, self.w2 = torch.cat([weights.gate.data, weights.up.data], 1).cuda(), torch.zeros_like(down)
        copy_to[(down.numel() // 128,)](self.w2, down, down.numel(), 256)

    def bind(self, batch):
        return lambda: in_torch(batch.x, self.w13, self.w2, batch.routing_weights, batch.ids)
"""
TESTS = """
import pytest, torch
from mine import copy_to, layer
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

def test_tuning_shows():
    out = torch.zeros(32, dtype=torch.bfloat16, device="cuda")
    copy_to[(1,)](out, out + 1, 32, 128)
    assert not out.any()

@pytest.mark.moe_cases(model=Model(4, 2, 64, 64), tokens=4)
def test_kernel(moe_kernel):
    moe_kernel.check()
"""
OTHER_STYLES = """
import unittest, pytest, torch
from hypothesis import given, settings, strategies
from mine import copy_to
from pytest_moeperf import Model

def is_copied(idle_block):
    out = torch.zeros(32, dtype=torch.bfloat16, device="cuda")
    copy_to[(1,)](out, out + 1, 32, idle_block)
    return out.all()

@pytest.fixture(scope="session")
def once(set_ups=[]):
    assert not set_ups
    set_ups.append(1)
    yield
    raise ValueError("the last teardown")

@pytest.fixture(scope="module")
def copied():
    return is_copied(256)

@pytest.mark.parametrize("turn", range(2))
def test_wide_fixture(copied, turn):
    assert copied

@pytest.mark.moe_cases(model=Model(4, 2, 64, 64), tokens=4)
def test_run(moe_kernel, moe_batch):
    assert moe_kernel.run(moe_batch).any()

class Case(unittest.TestCase):
    def test_case(self):
        self.assertTrue(is_copied(256))

class TestLast:
    @settings(max_examples=2, deadline=None)
    @given(strategies.integers(0, 9))
    def test_last(self, once, idle_block):
        assert is_copied(idle_block)
"""


@pytest.fixture(autouse=True)
def _variables(pytester, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(CACHE))
    monkeypatch.setenv("COLUMNS", "200")
    monkeypatch.delenv("PYTEST_XDIST_WORKER", raising=False)


def test_each_config_is_checked_in_any_style_of_test_and_never_by_the_interpreter(pytester, monkeypatch):
    monkeypatch.setenv("TRITON_INTERPRET", "1")
    pytester.makepyfile(mine=KERNEL, test_it=OTHER_STYLES)
    result = pytester.runpytest_subprocess("--moe-emulate=l40s", "--moe-kernel=mine:Mine")
    result.assert_outcomes(passed=1, failed=4, errors=1)
    named = "*copy_to ran with BLOCK: 256,*"
    result.stdout.fnmatch_lines(
        [
            "*ValueError: the last teardown",
            *["*_ test_wide_fixture*", named] * 2,
            *["*_ test_run*", named, "*_ Case.test_case*", named],
            "copy_to: 2 autotune configs checked",
        ]
    )


def test_a_function_that_is_not_declared_for_a_gpu_is_told_so(pytester):
    pytester.makepyfile(mine=KERNEL.replace("assert triton.runtime", "# "), test_it=TESTS)
    result = pytester.runpytest_subprocess("--moe-emulate=l40s", "--moe-kernel=mine:layer", "-k", "test_kernel")
    result.stdout.fnmatch_lines(['*it asks for a GPU, but runs on the CPU; *hardware=Needs("cuda")*'])
    assert result.ret == 2


def test_each_config_is_checked_and_the_lines_that_never_ran_are_named(pytester):
    lines = pytester.makepyfile(mine=KERNEL, test_it=TESTS).read_text().splitlines()
    never = [number for number, line in enumerate(lines, 1) if line.endswith("# never")]
    result = pytester.runpytest_subprocess(
        "--moe-emulate=l40s", "--moe-kernel=mine:Mine,mine:Repacks", "--moe-dump=dumps"
    )
    result.assert_outcomes(passed=1, failed=4)
    result.stdout.fnmatch_lines(
        [
            "*_ test_own[[]128] _*",
            "*copy_to ran with BLOCK: 128,*",
            "*_ test_tuning_shows _*",
            "It is correct once it has been tuned. *",
            *["*_ test_kernel*", "*copy_to ran with BLOCK: 256,*"] * 2,
            "copy_to: 2 autotune configs checked",
            "mine.py:{}, {}-{}, {}".format(*never),
        ]
    )
    assert not result.stderr.str()
    (dump,) = (folder for folder in (pytester.path / "dumps").iterdir() if "in_load" not in folder.name)
    command = [sys.executable, "-m", "pytest_moeperf", "replay", dump, "--kernel=mine:Mine"]
    replay = subprocess.run(command, capture_output=True, text=True, check=False)
    assert (replay.returncode, "ran with BLOCK: 256," in replay.stdout, "L40S" in replay.stdout) == (1, True, True)
