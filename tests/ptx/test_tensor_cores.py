"""What Triton does not emit, written after NVIDIA's manual, against numpy and NVIDIA's headers."""

import ctypes
from pathlib import Path

import numpy as np
import pytest
import torch

from pytest_moeperf import KernelFailure
from pytest_moeperf.core.errors import NotEmulated
from pytest_moeperf.core.hardware import gpu
from pytest_moeperf.emulation.ptx.cards import B200, H100
from pytest_moeperf.emulation.ptx.cuda_cpp.nvcc import Compiler
from pytest_moeperf.emulation.ptx.kernel import orders

TYPES = {"f16": torch.float16, "bf16": torch.bfloat16, "tf32": torch.float32, "s8": torch.int8, "u8": torch.uint8}
TYPES |= {"e4m3": torch.float8_e4m3fn, "e5m2": torch.float8_e5m2, "f32": torch.float32, "s32": torch.int32}
# Each thread has four words of A, B and the accumulator. Its words of B also go to shared memory, where `tile`
# describes the first 256 bytes as 8 columns with no swizzle.
KERNEL = """.version 8.4
.target sm_90a
.address_size 64
.visible .entry product(.param .u64 left, .param .u64 right, .param .u64 sums) {{
    .shared .align 128 .b8 memory[2048];
    .reg .b32 a<4>, b<4>, d<4>, e<4>, thread, start, own; .reg .b64 place, tile; .reg .pred p;
    mov.u32 thread, %tid.x; mov.u32 start, memory; mad.lo.u32 own, thread, 16, start;
    ld.param.u64 place, [left]; mad.wide.u32 place, thread, 16, place; ld.global.v4.b32 {{a0, a1, a2, a3}}, [place];
    ld.param.u64 place, [right]; mad.wide.u32 place, thread, 16, place; ld.global.v4.b32 {{b0, b1, b2, b3}}, [place];
    ld.param.u64 place, [sums]; mad.wide.u32 place, thread, 16, place; ld.global.v4.b32 {{d0, d1, d2, d3}}, [place];
    st.shared.v4.b32 [own], {{b0, b1, b2, b3}}; fence.proxy.async.shared::cta; bar.sync 0;
    shr.u32 start, start, 4; cvt.u64.u32 tile, start; or.b64 tile, tile, 0x1000080000;
    {}
    st.global.v4.b32 [place], {{d0, d1, d2, d3}};
    ret;
}}"""
D, A = "{d0, d1, d2, d3}", "{a0, a1, a2, a3}"
FENCE, COMMIT, WAIT = (
    f"wgmma.{name};" for name in ("fence.sync.aligned", "commit_group.sync.aligned", "wait_group.sync.aligned 0")
)
WGMMA = f"wgmma.mma_async.sync.aligned.m64n8k16.f32.bf16.bf16 {D}, {A}, tile, 1, 1, 1, 0;"
OVERWRITE = "setp.eq.u32 p, thread, 0; @p st.shared.b32 [own], 1;"


def only_on(launch, card):
    if launch.__name__ == "on_the_gpu" and gpu().capability != card.capability:
        pytest.skip(f"only an {card.name} has these instructions")


def words(values, name):
    return torch.tensor(values).to(TYPES[name]).contiguous().view(torch.int32)


def product(launch, statements, a, b, c, types=("bf16", "bf16", "f32")):
    """Runs the statements for 16 rows of A in each warp, with the manual's fragments. B has a row for each column."""
    ptx, warps = KERNEL.format(statements), len(a) // 16
    left = words(a, types[0]).view(warps, 2, 8, 2, 4).permute(0, 2, 4, 3, 1).contiguous()
    right = torch.zeros(32 * warps, 4, dtype=torch.int32)
    if "wgmma" in statements:
        right[:16] = words(b, types[1]).view(8, 2, 4).transpose(0, 1).reshape(16, 4)
    else:
        right[:, :2] = words(b, types[1]).view(8, 2, 4).transpose(1, 2).reshape(32, 2)
    sums = words(c, types[2]).view(warps, 2, 8, 4, 2).permute(0, 2, 3, 1, 4).contiguous()
    assert Compiler(H100).registers(ptx, "product"), "NVIDIA's assembler must take it too"
    launch(ptx, "product", 1, 32 * warps, left=left, right=right, sums=sums)
    return sums.permute(0, 3, 1, 2, 4).reshape(-1, 8).view(TYPES[types[2]]).numpy()


def matrices(rows, depth, least=-8, most=8):
    rng = np.random.default_rng(0)
    return [rng.integers(least, most + 1, shape) for shape in ((rows, depth), (8, depth), (rows, 8))]


@pytest.mark.parametrize(
    ("depth", "types"),
    [
        (32, ("e4m3", "e5m2", "f32")),
        (16, ("s8", "s8", "s32")),
        (8, ("f16", "f16", "f32")),
        (4, ("tf32", "tf32", "f32")),
    ],
    ids=str,
)
def test_mma_with_mixed_types_and_with_half_the_depth(launch, depth, types):
    a, b, c = matrices(16, 32 // TYPES[types[0]].itemsize)
    inputs = f"{A}, {{b0, b1}}" if depth == a.shape[1] else "{a0, a1}, {b0}"
    mma = f"mma.sync.aligned.m16n8k{depth}.row.col.{types[2]}.{'.'.join(types)} {D}, {inputs}, {D};"
    assert (product(launch, mma, a, b, c, types) == a[:, :depth] @ b[:, :depth].T + c).all()


def test_tf32_ignores_the_last_13_bits(launch):
    a, b, c = matrices(16, 8, least=1, most=1)
    mma = f"mma.sync.aligned.m16n8k8.row.col.f32.tf32.tf32.f32 {D}, {A}, {{b0, b1}}, {D};"
    result = product(launch, mma, a * (1 + 2**-9 - 2**-23), b, c, ("tf32", "tf32", "f32"))
    assert (result == 8 * (1 + 2**-10) + 1).all()


@pytest.mark.parametrize("saturation", ["", ".satfinite"])
def test_integer_sums_wrap_or_saturate(launch, saturation):
    only_on(launch, H100)
    (a, _, _), (_, b, c) = matrices(64, 32, 0, 255), matrices(64, 32, -128, 127)
    c = np.sign(c) * (2**31 - 1)
    wgmma = f"wgmma.mma_async.sync.aligned.m64n8k32{saturation}.s32.u8.s8 {D}, {A}, tile, 1;"
    exact = a @ b.T + c
    expected = exact.clip(-(2**31), 2**31 - 1) if saturation else exact.astype(np.int32)
    assert (product(launch, FENCE + wgmma + COMMIT + WAIT, a, b, c, ("u8", "s8", "s32")) == expected).all()


@pytest.mark.parametrize(("adds", "a_sign", "b_sign"), [(0, 1, -1), (1, -1, 1), (1, -1, -1)])
def test_wgmma_negates_and_drops_the_accumulator(launch, adds, a_sign, b_sign):
    only_on(launch, H100)
    a, b, c = matrices(64, 16)
    wgmma = WGMMA.replace("1, 1, 1", f"{adds}, {a_sign}, {b_sign}")
    assert (product(launch, FENCE + wgmma + COMMIT + WAIT, a, b, c) == a_sign * b_sign * a @ b.T + adds * c).all()


def moves(to, source):
    return "".join(f"mov.b32 {to}{n}, {source}{n};" for n in range(4))


def test_an_accumulator_may_be_moved_while_it_is_in_flight(launch):
    only_on(launch, H100)
    a, b, c = matrices(64, 16)
    second = WGMMA.replace(D, D.replace("d", "e"))
    statements = FENCE + WGMMA + moves("e", "d") + second + COMMIT + moves("d", "e") + WAIT
    assert (product(launch, statements, a, b, c) == 2 * a @ b.T + c).all()


def test_one_threads_wait_frees_the_shared_memory_of_its_warpgroup(emulate):
    a, b, c = matrices(64, 16)
    for seed in range(4):
        orders.seed(seed)
        assert (product(emulate, FENCE + WGMMA + COMMIT + WAIT + OVERWRITE, a, b, c) == a @ b.T + c).all()


MISTAKES = {
    "no wait": ([FENCE, WGMMA, COMMIT], r"an accumulator of `wgmma.* is read before .*\n.* at `st.global"),
    "no commit": ([FENCE, WGMMA, WAIT], "an accumulator .* is read before"),
    "short wait": ([FENCE, WGMMA, COMMIT, WAIT.replace("0", "1")], "an accumulator .* is read before"),
    "copy read": ([FENCE, WGMMA, COMMIT, "mov.b32 e0, d0; add.u32 e1, e0, 1;", WAIT], "an accumulator .* is read"),
    "sum written": ([FENCE, WGMMA, COMMIT, "mov.b32 d2, 0;", WAIT], "an accumulator .* is written before"),
    "A written": ([FENCE, WGMMA, COMMIT, "mov.b32 a3, 0;", WAIT], "a register with matrix A .* is written before"),
    "B written": (
        [FENCE, WGMMA, COMMIT, "bar.sync 0; st.shared.b32 [memory], 1;", WAIT],
        "matrix B in shared memory was written",
    ),
    "no first fence": ([WGMMA, COMMIT, WAIT], "has no `wgmma.fence` before it"),
    "no second fence": ([FENCE, WGMMA, COMMIT, WAIT, "add.f32 d0, d0, d1;", WGMMA, COMMIT, WAIT], "no `wgmma.fence`"),
    "a lone commit": (["setp.lt.u32 p, thread, 32; @p", COMMIT, WAIT, "bar.sync 0;"], "of its warpgroup"),
}


@pytest.mark.parametrize("mistake", MISTAKES)
def test_a_mistake_around_wgmma_fails_by_name(emulate, mistake):
    statements, message = MISTAKES[mistake]
    with pytest.raises(KernelFailure, match=message):
        product(emulate, " ".join(statements), *matrices(64, 16))


def test_a_swizzle_with_a_base_offset_is_refused(emulate):
    with pytest.raises(NotEmulated, match="the base offset"):
        product(emulate, f"or.b64 tile, tile, {1 << 62 | 1 << 49};" + FENCE + WGMMA + COMMIT + WAIT, *matrices(64, 16))


def test_narrow_floats_convert_as_in_nvidias_headers(launch):
    only_on(launch, B200)
    source = Path(__file__).with_name("narrow_floats.cu").read_text()
    every_half = np.arange(1 << 16, dtype=np.uint32)
    # These are all bf16 values, which make ties, the floats just above them, and all pairs of equal fp16 values.
    first = np.concatenate([every_half << 16, every_half << 16 | 1, every_half * 0x10001])
    given = torch.from_numpy(np.stack([first, first[::-1]], 1))
    device, host = torch.zeros(2, len(given), 10, dtype=torch.int32)
    ptx, (_, code) = Compiler(B200).ptx(source), Compiler(B200).host_code(source)
    launch(ptx, "on_device", len(given) // 128, 128, given=given, out=device)
    code.library.on_host(ctypes.c_void_p(given.data_ptr()), ctypes.c_void_p(host.data_ptr()), len(given))
    assert all(f".{name}x2" in ptx for name in ("e5m2", "e2m1", "ue8m0"))
    assert host.any(0).all()
    assert (device != host).any(0).nonzero().flatten().tolist() == []
