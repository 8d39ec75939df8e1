"""--moe-emulate for a GPU, as a user meets it. tests/ptx checks the emulator, and tests/correctness real kernels.

A process keeps its emulated GPU for good, so each run with the option has a process of its own.
"""

import pytest
from checking import run_inline

from pytest_moeperf.core.hardware import why_unusable
from pytest_moeperf.core.machine import cache_folder

pytestmark = pytest.mark.skipif(not why_unusable("cuda"), reason="this machine has a GPU, which would be used")
CACHE = cache_folder().parent
TESTS = """
import pytest
from pytest_moeperf import Model
pytestmark = pytest.mark.moe_cases(model=Model(4, 2, 64, 64), tokens=8)

def test_check(moe_kernel):
    moe_kernel.check()

def test_time(moe_kernel, moe_benchmark):
    moe_benchmark(moe_kernel)
"""
OWN_TESTS = """
import contextlib, pytest, torch
from pytest_moeperf import Model

@pytest.mark.cuda
@pytest.mark.moe_cases(model=Model(4, 2, 64, 64), tokens=8, format="bf16")
def test_fixtures(moe_reference):
    moe_reference.check(moe_reference.exact.bfloat16().cuda())

@pytest.mark.sm100
def test_on_sm100():
    assert torch.cuda.get_device_capability() == (10, 0)

def test_unmarked():
    assert torch.ones(1, device="cuda").is_cuda and torch.cuda.get_device_capability() == (9, 0)

@pytest.mark.xfail
def test_swallowed_gap():
    with contextlib.suppress(Exception):
        torch.cuda.CUDAGraph()
    assert False

def use_the_gpu(rank):
    torch.ones(1, device="cuda")

def test_child():
    torch.multiprocessing.spawn(use_the_gpu)

def test_plain_benchmark(benchmark):
    benchmark(torch.ones, 1, device="cuda")
"""


@pytest.fixture
def run_on(run, pytester, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(CACHE))
    pytester.makepyfile(test_it=TESTS)
    return lambda names, *options: run(*(f"--moe-kernel=card_kernels:{name}" for name in names.split()), *options)


def test_each_outcome_is_labelled_and_nothing_is_timed(run_on):
    required = "--moe-require=card.right,card.novel"
    result = run_on("Right Overruns SwallowsAFault OnlyTorch Novel Absent", "--moe-emulate=amx,cuda", required)
    result.assert_outcomes(passed=4, failed=4, skipped=4)
    for line in (
        "moeperf: *; no GPU, NVIDIA H100 * (emulated)",
        "moeperf: card on NVIDIA H100 * (emulated), from *card_kernels.py",
        "layer * card.right * sm_90 (emulated) *",
        "layer * card.only_torch * torch on the CPU *",
        "copy.cu:12",
        "2 tests of card.only_torch passed with no launch*",
        "card.overruns on *: * is outside the GPU's tensors, at offset 1024 of `*`, which has 1024 *",
        "card.swallows_a_fault on *: * is outside the GPU's tensors*",
        "2 x card.novel: cannot emulate CUDA: the emulator does not know the instruction at `novel.u32`*",
        "2 x card.absent: no_such_library is not installed",
        "kernel * card.only_torch * card.right",
        "launches * 0 * 1",
        "card.novel is required, but 2 of its tests were skipped*",
    ):
        result.stdout.fnmatch_lines([line])
    result.stdout.no_fnmatch_line("cuda_bf16.hpp*")


def test_a_gap_is_neither_a_failure_nor_a_pass(run_on, pytester):
    pytester.makeconftest("import torch\nassert torch.cuda.is_available()")
    pytester.makepyfile(test_own=OWN_TESTS, test_import="import torch\ntorch.cuda.CUDAGraph()")
    kernels = "Right NovelInPrefill SwallowsAGap WrapsAGap LacksATool OptionalAndLacksATool"
    result = run_on(kernels, "--moe-emulate=cuda", "--moe-require=card.right", "-k", "not test_time")
    result.assert_outcomes(passed=4, skipped=9)
    for line in (
        "2 x card.novel_in_prefill, card.swallows_a_gap: cannot emulate CUDA: * `novel.u32`*",
        "1 x card.wraps_a_gap: cannot emulate CUDA: it takes a tool",
        "2 x card.lacks_a_tool, card.optional_and_lacks_a_tool: cannot emulate CUDA: it takes nvcc",
        "2 x test: cannot emulate CUDA: the emulator does not know torch's CUDAGraph",
        "1 x test: ran, but not timed: *",
        "1 x test: cannot emulate CUDA: a process that it started *",
        "8 cases could not run*",
    ):
        result.stdout.fnmatch_lines([line])
    assert result.ret == 2


def test_the_last_gpu_that_is_named_decides_and_is_never_the_required_one(run_on, pytester):
    pytester.makepyfile(test_own=OWN_TESTS)
    options = ("--moe-emulate=b200", "--moe-emulate=h100", "--moe-require=cuda", "--moe-in-process")
    result = run_on("Right FallsBack", *options, "-k", "check or sm100 or fixtures")
    result.stdout.fnmatch_lines(["layer * card.falls_back * sm_90 (emulated) *"])
    result.stdout.fnmatch_lines(["3 x card.right: needs sm100: the emulated NVIDIA H100 * is SM90; *"])
    result.stdout.fnmatch_lines(["cuda is required, but * emulation does not count*"])
    assert result.ret == 1


def test_a_gpu_that_cannot_be_set_up_ends_the_run(run, pytester, monkeypatch, tmp_path):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    monkeypatch.setenv("PATH", "")
    pytester.makeconftest("import torch\nassert torch.cuda.is_available()")
    result = run("--moe-emulate=h100")
    result.stderr.fnmatch_lines(["*cannot emulate CUDA: it needs g++*"])
    assert result.ret == 2


def test_without_the_option_only_a_kernel_that_falls_back_is_emulated(pytester, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(CACHE))
    pytester.makepyfile(test_it=TESTS)
    result = run_inline(pytester, "--moe-kernel=card_kernels:Right,card_kernels:FallsBack")
    result.assert_outcomes(passed=1, skipped=2)
    result.stdout.fnmatch_lines(["layer * card.falls_back * sm_90 (emulated) *"])
    result.stdout.fnmatch_lines(["2 x card.right: needs sm100: *; pytest --moe-emulate=cuda checks it on a CPU"])
    # None of these kernels has tile code.
    assert "--moe-emulate=amx" not in result.stdout.str()
