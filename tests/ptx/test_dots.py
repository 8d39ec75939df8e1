"""Triton's matmuls on each GPU, as compiled and with mistakes. benchmarks/tensor_core_dots.py tries far more."""

import re

import pytest

from pytest_moeperf import KernelFailure
from pytest_moeperf.emulation.ptx.kernel import PtxKernel

pytest.importorskip("triton")

import torch
from dots import Dot, ScaledDot, matmul, through_shared_memory, through_tensor_memory

TRANSPOSED = Dot("bf16", 64, 32, 64, "MN")
FROM_REGISTERS = Dot("fp16", 64, 16, 32, use="computed", adds_in_fp16=True)
PIPELINED_A = Dot("tf32", 64, 16, 32, use="computed")
RESCALED = Dot("e4m3", 128, 16, 32, use="rescaled", warps=8)
DOTS = [
    ("l40s", Dot("int8", 16, 16, 32), "m16n8k32"),
    ("h100", TRANSPOSED, "m64n32k16.f32.bf16"),
    ("h100", FROM_REGISTERS, "m64n16k16.f16"),
    ("h100", RESCALED, "m64n16k32.f32.e4m3"),
    ("h100", PIPELINED_A, "m64n16k8.f32.tf32"),
    ("b200", FROM_REGISTERS, "16x32bx2.x4.pack"),
    ("b200", Dot("bf16", 128, 16, 64, tma=True, specialize=True), "setmaxnreg"),
    ("b200", Dot("int8", 128, 16, 64, "MN"), "kind::i8"),
    ("b200", Dot("int8", 16, 32, 32, "MN", tma=True), "m16n16.x2.trans.shared.b8"),
    ("b200", ScaledDot("e4m3", "e2m1", 128, 128, 128, shuffled=True), "tcgen05.cp"),
    ("b200", ScaledDot("e2m1", "e2m1", 128, 32, 128), "kind::mxf4."),
]


@pytest.mark.parametrize(("gpu", "dot", "instruction"), DOTS, ids=[f"{gpu}-{name}" for gpu, _, name in DOTS])
def test_a_product_equals_numpys(use_gpu, gpu, dot, instruction):
    use_gpu(gpu)
    result, expected, kernel = dot.run()
    assert instruction in kernel.asm["ptx"]
    assert (result == expected).all()


def test_tensor_memory_is_read_in_every_shape_as_it_was_copied(use_gpu):
    use_gpu("b200")
    shapes = ("32x32b", "16x64b", "16x128b", "16x256b")
    given = torch.arange(128 * 16, dtype=torch.float32, device="cuda")
    out = torch.zeros(len(shapes), len(given), device="cuda")
    ptx = through_tensor_memory[(1,)](given, out, shapes).asm["ptx"]
    assert all(f"tcgen05.ld.sync.aligned.{shape}" in ptx for shape in shapes)
    assert (out == given).all()


def test_a_matrix_of_bytes_is_stored_transposed(use_gpu):
    use_gpu("b200")
    given = (torch.arange(128 * 16) % 251).to("cuda", torch.int8)
    out = torch.zeros_like(given)
    assert "stmatrix.sync.aligned.m16n8" in through_shared_memory[(1,)](given, out).asm["ptx"]
    assert (out == given).all()


MISTAKES = {
    "no last wait": ("h100", TRANSPOSED, r"wgmma.wait_group\S* 0;", "", r"accumulator .*dots.py:\d+\) is read before"),
    "a short wait": ("h100", TRANSPOSED, r"(wgmma.wait_group\S*) 1;", r"\1 2;", "in shared memory was written"),
    "no wait for A": ("h100", PIPELINED_A, r"wgmma.wait_group\S* 1;", "", "with matrix A .* is written before"),
    "no fence": ("h100", RESCALED, r"wgmma.fence\S*;", "", "wgmma.fence"),
    "no proxy fence": ("h100", TRANSPOSED, r"fence.proxy.async\S*;", "", "async` is missing.* by `cp.async"),
    "none for tcgen05": ("b200", FROM_REGISTERS, r"fence.proxy.async\S*;", "", "`fence.proxy.async` is missing"),
    "no wait for a store": ("b200", FROM_REGISTERS, r"tcgen05.wait::st\S*;", "", "no `tcgen05.wait::st`"),
    "no wait for the product": (
        "b200",
        FROM_REGISTERS,
        r"@!complete bra\S* waitLoop;",
        "",
        "still being (read|written) by `tcgen05.mma",
    ),
    # Using a load's results would wait for it too, so the load is repeated into registers that nothing uses.
    "no wait for a load": (
        "b200",
        FROM_REGISTERS,
        r"(tcgen05.ld\S*) \{[^}]*\}([^;]*;)|tcgen05.wait::ld\S*;",
        lambda load: f"{load[0]} {{ .reg .b32 x<4>; {load[1]} {{x0, x1, x2, x3}} {load[2]} }}" if load[1] else "",
        "no `tcgen05.wait::ld`",
    ),
}


@pytest.mark.parametrize("mistake", MISTAKES)
def test_a_missing_wait_fails_by_name(use_gpu, monkeypatch, request, mistake):
    gpu, dot, pattern, replacement, message = MISTAKES[mistake]
    use_gpu(gpu, only_emulated=True)
    load = PtxKernel.__init__
    monkeypatch.setattr(
        PtxKernel, "__init__", lambda it, ptx, *rest: load(it, re.sub(pattern, replacement, ptx), *rest)
    )
    # Triton must load the kernel anew, now and after the test.
    matmul.device_caches.clear()
    request.addfinalizer(matmul.device_caches.clear)
    with pytest.raises(KernelFailure, match=message):
        dot.run()
