"""TMA, mbarriers and printf, as Triton and nvcc emit them. benchmarks/tensor_map_boxes.py tries far more boxes."""

from pathlib import Path

import numpy as np
import pytest
import torch

from pytest_moeperf import KernelFailure
from pytest_moeperf.emulation.ptx.tensor_map import encode_tiled
from pytest_moeperf.ptx import H100, Compiler


@pytest.fixture(scope="module")
def programs():
    return Compiler(H100, ["-std=c++17", "-fmad=false"]).ptx(Path(__file__).with_name("hopper.cu").read_text())


def test_an_mbarrier_waits_for_both_kinds_of_copy(launch, programs):
    given, out = torch.arange(256, dtype=torch.int32), torch.ones(256, dtype=torch.int32)
    launch(programs, "bulk", 2, 64, given=given, out=out)
    assert torch.equal(out, 1 + 2 * given)


def test_a_wait_that_reads_the_clock_is_a_deadlock_too(emulate, programs):
    given, out = torch.zeros(2, 256, dtype=torch.int32)
    with pytest.raises(KernelFailure, match=r"deadlock.*\n  warp 0 .* waits for the mbarrier"):
        emulate(programs, "bulk", 1, 32, given=given, out=out)


@pytest.mark.parametrize(("ayes", "expected"), [(0, 0), (41, 10041), (80, 11080)])
def test_a_barrier_counts_the_votes_of_all_warps(launch, programs, ayes, expected):
    out = torch.zeros(80, dtype=torch.int32)
    launch(programs, "votes", 1, 80, given=(torch.arange(80) < ayes).int(), out=out)
    assert out.tolist() == [expected] * 80


def test_a_double_literal_is_computed_in_double(launch, programs):
    given, out = torch.linspace(-3, 3, 32), torch.zeros(32, dtype=torch.float64)
    launch(programs, "halved", 1, 32, given=given, out=out)
    assert torch.equal(out, given.double() * 0.1 + 0.5)


def test_printf_prints(launch, programs, capfd):
    launch(programs, "say", 1, 2, given=torch.tensor([7, -8], dtype=torch.int32))
    assert capfd.readouterr().out.splitlines() == [f"lane {value:3}% 1.75 {-(2**40)} x" for value in (7, -8)]


def test_an_aligned_instruction_needs_the_whole_warp(emulate, programs):
    with pytest.raises(KernelFailure, match=r"the lanes 0xffff0000 are gone\n.*`ldmatrix"):
        emulate(programs, "half_a_warp", 1, 32, out=torch.zeros(1, dtype=torch.int32))


BOXES = {
    "load past both edges": ("h100", "load", torch.bfloat16, (5, 50), (8, 64), (-1, -8), "host", "nan"),
    "store of rank 3": ("h100", "store", torch.uint8, (3, 9, 45), (2, 8, 32), (1, 2, 16), "device"),
    "reduction": ("h100", "add", torch.float32, (9, 21), (8, 16), (2, 8)),
    "gather": ("b200", "gather", torch.float16, (20, 70), (1, 64), (0, 8), "device"),
    "scatter": ("b200", "scatter", torch.int32, (20, 30), (1, 32), (0, 4)),
}


def box_of(*fields):
    pytest.importorskip("triton")
    from boxes import Box

    return Box(*fields)


@pytest.mark.parametrize("name", BOXES)
def test_a_box_moves_as_in_numpy(use_gpu, name):
    gpu, *fields = BOXES[name]
    use_gpu(gpu)
    result, expected, kernel = box_of(*fields).run()
    assert "async.bulk.tensor" in kernel.asm["ptx"]
    np.testing.assert_array_equal(result, expected)


@pytest.mark.parametrize(
    ("column", "message"),
    [(2, "starts at column 2, which is not aligned to 16 bytes"), (-4, "has the negative coordinate -4")],
)
def test_a_store_that_a_gpu_refuses_fails(use_gpu, column, message):
    use_gpu("h100", only_emulated=True)
    with pytest.raises(KernelFailure, match=message):
        box_of("add", torch.float32, (9, 21), (8, 16), (2, column)).run()


def test_a_bitwise_reduction_of_int64_fails_as_on_an_h100(use_gpu):
    use_gpu("h100", only_emulated=True)
    with pytest.raises(KernelFailure, match="illegal instruction"):
        box_of("or", torch.int64, (4, 12), (2, 8), (2, 0)).run()


MAP = {"data_type": 9, "rank": 2, "address": 4096, "sizes": [100, 7], "strides": [208], "box": [64, 8]}
MAP |= {"element_strides": [1, 1], "interleave": 0, "swizzle": 3, "l2_promotion": 0, "oob_fill": 0}


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"rank": 6}, "a rank of 1 to 5"),
        ({"data_type": 16}, "its data type to be 0 to 15"),
        ({"address": 4104}, "aligned to 16 bytes"),
        ({"sizes": [100, 0]}, "sizes of 1 to"),
        ({"strides": [200]}, "multiples of 16 bytes"),
        ({"strides": [2**40]}, r"below 2\^40"),
        ({"box": [64, 257]}, "sides of 1 to 256"),
        ({"box": [4, 8]}, "a multiple of 16 bytes, not 8"),
        ({"swizzle": 2}, "at most its swizzle's 64 bytes, not 128"),
        ({"element_strides": [1, 9]}, "element strides of 1 to 8"),
        ({"interleave": 1}, "a rank of at least 3"),
        ({"data_type": 1, "oob_fill": 1}, "a float type"),
        ({"data_type": 14}, "a multiple of 128 packed values"),
    ],
)
def test_a_map_that_the_driver_refuses_is_not_made(change, message):
    assert len(encode_tiled(**MAP)) == 128
    with pytest.raises(KernelFailure, match=message):
        encode_tiled(**MAP | change)
