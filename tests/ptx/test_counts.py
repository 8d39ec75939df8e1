"""Kernels that are small enough to count by hand."""

import numpy as np
import pytest
import torch

from pytest_moeperf.core.counts import Counts
from pytest_moeperf.emulation.ptx.counting import CallCounter
from pytest_moeperf.emulation.ptx.coverage import own_sources
from pytest_moeperf.emulation.ptx.gpu import GPU
from pytest_moeperf.emulation.ptx.kernel import orders
from pytest_moeperf.ptx import H100, Compiler, PtxKernel

# Four instructions come before the statements, and one after them.
KERNEL = """.version 8.4
.target sm_90a
.address_size 64
.const .align 4 .b8 table[4];
.visible .entry kernel(.param .u64 data) {{
    .shared .align 128 .b8 memory[1024];
    .reg .b32 t, r<4>, s; .reg .b64 base, place; .reg .pred p;
    ld.param.u64 base, [data]; mov.u32 t, %tid.x; mov.u32 s, memory; mad.wide.u32 place, t, {stride}, base;
    {statements}
    ret;
}}"""
AROUND = 5


def counts_of(call):
    counter = CallCounter()
    counter.call(call)
    return counter.counts()


def counted(statements, stride=4, blocks=1, threads=32, data=None):
    kernel = PtxKernel(KERNEL.format(statements=statements, stride=stride), H100)
    data = torch.zeros(1 << 14) if data is None else data
    arguments = [data.data_ptr().to_bytes(8, "little")]
    launch = lambda: kernel.launch((blocks, 1, 1), (threads, 1, 1), 64, arguments, {"data": data})  # noqa: E731
    return counts_of(launch).kernels["kernel"]


def traffic(counts):
    return counts.global_loads, counts.bytes_read, counts.sectors_read, counts.bytes_written, counts.sectors_written


def test_every_count_of_a_copy():
    counts = counted("ld.global.b32 r0, [place]; st.global.b32 [place+4096], r0;", blocks=3, threads=48)
    # Each block has a whole warp and half a warp.
    assert counts == Counts(
        launches=1,
        blocks=3,
        bytes_read=3 * 48 * 4,
        bytes_written=3 * 48 * 4,
        sectors_read=3 * (4 + 2),
        sectors_written=3 * (4 + 2),
        global_loads=3 * 2,
        warp_instructions=3 * 2 * (AROUND + 2),
        lane_instructions=3 * 48 * (AROUND + 2),
        block_threads=48,
        registers=counts.registers,
        shared_bytes=1024 + 64,
    )
    assert counts.figures()["active_lanes"] == 0.75


# The values are loads, bytes and sectors read, and bytes and sectors written.
TRAFFIC = {
    "one address": ("ld.global.b32 r0, [place];", 0, (1, 128, 1, 0, 0)),
    "a column": ("ld.global.b32 r0, [place];", 128, (1, 128, 32, 0, 0)),
    "across sectors": ("ld.global.b32 r0, [place+4];", 4, (1, 128, 5, 0, 0)),
    "one wide load": ("ld.global.v4.b32 {r0, r1, r2, r3}, [place];", 16, (1, 512, 16, 0, 0)),
    "four narrow loads": ("".join(f"ld.global.b32 r{n}, [place+{4 * n}];" for n in range(4)), 16, (4, 512, 64, 0, 0)),
    "out of order": (
        "rem.u32 r0, t, 3; mad.wide.u32 place, r0, 64, base; st.global.b8 [place], t;",
        0,
        (0, 0, 0, 32, 3),
    ),
    "masked": ("setp.lt.u32 p, t, 9; @p ld.global.b32 r0, [place];", 4, (1, 36, 2, 0, 0)),
    "wholly masked": ("setp.lt.u32 p, t, 0; @p ld.global.b32 r0, [place];", 4, (0, 0, 0, 0, 0)),
    "generic": ("ld.b16 r0, [place]; cvta.shared.u64 place, memory; st.b16 [place], r0;", 2, (1, 64, 2, 0, 0)),
    "other spaces": ("ld.const.b32 r0, [table]; st.shared.b32 [s], r0; ld.shared.b32 r0, [s];", 4, (0, 0, 0, 0, 0)),
    "an atomic": ("red.global.add.f32 [place], 0f3F800000;", 4, (0, 128, 4, 128, 4)),
    "a copy that pads": (
        "mad.lo.u32 s, t, 16, s; cp.async.cg.shared.global [s], [place], 16, 4;",
        16,
        (1, 128, 16, 0, 0),
    ),
    "a bulk store that a whole warp issues": (
        "cp.async.bulk.global.shared::cta.bulk_group [place+16], [s], 64;",
        0,
        (0, 0, 0, 64, 3),
    ),
    "a bulk store for each lane": (
        "cp.async.bulk.global.shared::cta.bulk_group [place], [s], 32;",
        32,
        (0, 0, 0, 1024, 32),
    ),
}


@pytest.mark.parametrize(("statements", "stride", "expected"), TRAFFIC.values(), ids=TRAFFIC)
def test_traffic(statements, stride, expected):
    assert traffic(counted(statements, stride)) == expected


def test_scattered_loads_have_the_sectors_that_numpy_finds():
    rng, blocks = np.random.default_rng(0), 200
    words = rng.integers(1 << 20, size=(blocks, 24))
    words = rng.permuted(np.concatenate([words, words[:, :8] ^ 1], 1), axis=1)
    data = torch.zeros(2 << 20, dtype=torch.int32)
    data[: words.size] = torch.from_numpy(words.ravel() + (1 << 20))
    statements = """mov.u32 r0, %ctaid.x; mad.wide.u32 place, r0, 128, place; ld.global.b32 r0, [place];
        mad.wide.u32 place, r0, 4, base; ld.global.b32 r0, [place];"""
    expected = sum(4 + len(np.unique(row // 8)) for row in words)
    assert counted(statements, blocks=blocks, data=data).sectors_read == expected


def test_lanes_that_part_run_their_instructions_apart():
    counts = counted("setp.lt.u32 p, t, 8; @p bra OTHER; mov.u32 r0, 1; bra END; OTHER: mov.u32 r0, 2; END:")
    assert counts.warp_instructions == AROUND + 5
    assert counts.lane_instructions == 32 * AROUND + 32 + 8 + 24 + 24 + 8


def test_a_loop_of_volatile_loads_is_no_wait():
    statements = """mov.u32 r1, 0;
        AGAIN: ld.volatile.global.b32 r0, [place]; add.u64 place, place, 128; add.u32 r1, r1, 1;
        setp.lt.u32 p, r1, 7; @p bra AGAIN;"""
    counts = counted(statements)
    assert (counts.warp_instructions, counts.bytes_read) == (AROUND + 1 + 7 * 5, 7 * 128)


@pytest.mark.parametrize("waiting_block", [0, 1])
def test_a_wait_counts_once_however_long_it_takes(waiting_block):
    statements = f"""mov.u32 r1, %ctaid.x; setp.eq.u32 p, r1, {waiting_block}; @p bra WAIT;
        st.volatile.global.b32 [base], 1; bra END;
        WAIT: ld.acquire.gpu.global.b32 r0, [base]; setp.eq.u32 p, r0, 0; @p bra WAIT;
        END:"""
    counts = counted(statements, blocks=2, threads=1)
    assert (counts.warp_instructions, *traffic(counts)) == (2 * (AROUND + 3) + 2 + 3, 1, 4, 1, 4, 1)


def test_a_wait_that_one_thread_hands_round_its_block_counts_once():
    """This is how Triton waits for a scalar. The flag is set by the last block, and so after the others have begun."""
    statements = """mov.u32 r1, %ctaid.x; setp.eq.u32 p, r1, 2; @p st.volatile.global.b32 [base], 1; @p bra END;
        WAIT: setp.eq.u32 p, t, 0; @p atom.global.cas.b32 r0, [base], 1, 1; @p st.shared.b32 [s], r0; bar.sync 0;
        ld.shared.b32 r0, [s]; bar.sync 0; setp.eq.u32 p, r0, 0; @p bra WAIT;
        END:"""
    counts = counted(statements, blocks=3, threads=128)
    assert (counts.warp_instructions, counts.bytes_read) == (4 * (3 * (AROUND + 4) + 2 * 8), 2 * 4)


def test_a_loop_in_which_one_thread_adds_to_a_counter_is_no_wait():
    statements = """mov.u32 r1, 0;
        AGAIN: setp.eq.u32 p, t, 0; @p atom.global.add.u32 r0, [base], 1; bar.sync 0; add.u32 r1, r1, 1;
        setp.lt.u32 p, r1, 5; @p bra AGAIN;"""
    counts = counted(statements, threads=64)
    assert (counts.warp_instructions, counts.bytes_written) == (2 * (AROUND + 1 + 5 * 6), 5 * 4)


def test_a_wait_for_a_bulk_copy_counts_once():
    statements = """mbarrier.init.shared.b64 [s+512], 1; mbarrier.arrive.expect_tx.shared.b64 _, [s+512], 256;
        cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes [s], [base], 256, [s+512];
        WAIT: mbarrier.try_wait.parity.shared.b64 p, [s+512], 0; @!p bra WAIT;"""
    counts = counted(statements, threads=1)
    assert (counts.warp_instructions, *traffic(counts)) == (AROUND + 3 + 2, 1, 256, 8, 0, 0)


def test_counts_do_not_depend_on_the_seed():
    """Each warp takes a number, and goes round a loop as often as that number times its own says."""
    statements = """mov.u32 r2, %ctaid.x; atom.global.add.u32 r0, [base], 1; mul.lo.u32 r0, r0, r2;
        AGAIN: sub.s32 r0, r0, 1; setp.ge.s32 p, r0, 0; @p bra AGAIN;"""
    instructions = set()
    for seed in range(4):
        orders.seed(seed)
        instructions.add(counted(statements, blocks=6, threads=1).warp_instructions)
    assert instructions == {sum(AROUND + 3 + 3 * (block * block + 1) for block in range(6))}


def test_registers_and_spills_are_those_of_the_assembler_under_the_librarys_flags():
    source = """namespace mine { template <int N> __global__ void hungry(float *data) {
        float kept[N];
        for (int n = 0; n < N; n++) kept[n] = ((volatile float *)data)[n];
        for (int n = 0; n < N; n++) ((volatile float *)data)[n] = kept[N - 1 - n];
    } }
    extern "C" void start(float *data) { mine::hungry<64><<<1, 1>>>(data); }"""
    data, counts = torch.zeros(64), []
    for flags in ([], ["-maxrregcount=32"]):
        _, host = Compiler(H100, flags).host_code(source)
        with host.called_with({"data": data}):
            call = counts_of(lambda: host.library.start(np.ctypeslib.as_ctypes(data.numpy())))  # noqa: B023
        counts.append(call.kernels["hungry"])
    free, limited = counts
    assert 64 < free.registers <= 80
    assert free.spill_bytes == 0
    # At least half of the 64 values are stored, and loaded again.
    assert limited.registers == 32
    assert limited.spill_bytes >= 2 * 32 * 4


def test_torch_operators_are_counted_without_views_and_allocations(use_gpu):
    use_gpu("h100", only_emulated=True)
    x = torch.ones(4, 4, device="cuda")
    call = counts_of(lambda: torch.empty_like(x).copy_(x.T.view(4, 4)[:2].sum() + x))
    assert (call.torch_operators, call.kernels) == (3, {})


def test_only_cuda_files_of_a_kernels_own_tell_builds_apart(monkeypatch):
    """A Triton kernel from the cache names the copy of its module that was compiled first."""
    monkeypatch.setattr(GPU, "sources", set())
    paths = ["/src/mine.cu", "/old/checkout/mine.py", "/usr/local/cuda/include/cuda_bf16.hpp"]
    statements = "".join(f"\n.loc {number} 1 1\nmov.u32 r0, 0;" for number in (1, 2, 3))
    files = "".join(f'\n.file {number} "{path}"' for number, path in enumerate(paths, 1))
    PtxKernel(KERNEL.format(statements=statements, stride=4) + files, H100)
    assert own_sources() == {"/src/mine.cu"}


DOTS = {
    "mma": ("l40s", "Dot", ("bf16", 16, 16, 32), {"warps": 1}),
    "mma of int8": ("l40s", "Dot", ("int8", 16, 16, 32), {"warps": 2}),
    "wgmma": ("h100", "Dot", ("bf16", 64, 32, 64, "MN"), {}),
    "wgmma of tf32": ("h100", "Dot", ("tf32", 64, 16, 32), {"use": "computed"}),
    "wgmma of fp8": ("h100", "Dot", ("e4m3", 128, 16, 32), {"use": "rescaled", "warps": 8}),
    "tcgen05 and TMA": ("b200", "Dot", ("bf16", 128, 16, 64), {"tma": True, "specialize": True}),
    "tcgen05 of fp4": ("b200", "ScaledDot", ("e2m1", "e2m1", 128, 32, 128), {}),
    "tcgen05 of padded fp4": ("b200", "ScaledDot", ("e4m3", "e2m1", 128, 128, 128), {"shuffled": True}),
}


@pytest.mark.parametrize(("gpu", "kind", "shape", "options"), DOTS.values(), ids=DOTS)
def test_a_matmul_of_tritons(use_gpu, gpu, kind, shape, options):
    pytest.importorskip("triton")
    import dots

    use_gpu(gpu, only_emulated=True)
    dot = getattr(dots, kind)(*shape, **options)
    (counts,) = counts_of(dot.run).kernels.values()
    tiles, depth = 2 if kind == "Dot" else 1, dots.STEPS * dot.k
    assert counts.tensor_flops == tiles * 2 * dot.m * dot.n * depth
    assert counts.bytes_written == tiles * dot.m * dot.n * 4
    assert 0 < counts.registers <= 255
    if options.get("tma"):
        assert counts.bytes_read == 32 * counts.sectors_read == tiles * (dot.m + dot.n) * depth * 2
