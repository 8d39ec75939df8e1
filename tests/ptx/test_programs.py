"""Programs that nvcc built: against the same source on the host, against numpy, and with mistakes that must show."""

import ctypes
import re
import struct
from pathlib import Path

import numpy as np
import pytest
import torch

from pytest_moeperf import KernelFailure
from pytest_moeperf.core.errors import NotEmulated
from pytest_moeperf.emulation.ptx.cards import L40S
from pytest_moeperf.emulation.ptx.cuda_cpp.nvcc import Compiler, _files_under, content_of
from pytest_moeperf.emulation.ptx.kernel import orders

EXPRESSIONS, PROGRAMS = (Path(__file__).with_name(name).read_text() for name in ("expressions.cu", "programs.cu"))


def numbers(*values):
    return torch.tensor(values, dtype=torch.int32)


def test_the_device_computes_what_the_host_does(launch, compiled):
    rng, rows = np.random.default_rng(0), 1 << 16
    # Any bits at all, floats near the narrow types' ranges, and floats with few digits, which make ties.
    floats = (rng.normal(size=(rows, 3)) * 2.0 ** rng.integers(-26, 18, (rows, 3))).astype(np.float32).view(np.uint32)
    every_half = np.arange(3 * rows, dtype=np.uint32).reshape(3, rows).T * 0x10001
    given = np.concatenate([rng.integers(2**32, size=(rows, 3), dtype=np.uint32), floats, floats & ~np.uint32(0xFFF)])
    given = torch.from_numpy(np.ascontiguousarray(np.concatenate([given, floats & ~np.uint32(0x7FFFF), every_half])))
    device, host = torch.zeros(2, len(given), 30, dtype=torch.int64)
    launch(compiled(EXPRESSIONS), "on_device", len(given) // 128, 128, given=given, out=device)
    _, code = Compiler(L40S, ["-Xcompiler=-ffp-contract=off,-fwrapv"]).host_code(EXPRESSIONS)
    code.library.on_host(ctypes.c_void_p(given.data_ptr()), ctypes.c_void_p(host.data_ptr()), len(given))
    assert host.any(0).all()
    assert (device != host).any(0).nonzero().flatten().tolist() == []


@pytest.mark.parametrize("name", ["float16", "bfloat16", "float8_e4m3fn"])
def test_matrix_products_are_exact_on_small_whole_numbers(launch, compiled, name):
    dtype, rng = getattr(torch, name), np.random.default_rng(0)
    depth = 32 // dtype.itemsize
    a, b, c = (rng.integers(-8, 9, shape) for shape in ((16, depth), (depth, 8), (16, 8)))
    left, right = (torch.tensor(each).to(dtype).contiguous() for each in (a, b if name == "bfloat16" else b.T))
    launch(compiled(PROGRAMS), f"product_{name}", 1, 32, a=left, b=right, c=(out := torch.tensor(c).float()))
    assert out.tolist() == (a @ b + c).tolist()


def test_atomic_sums_of_many_blocks_with_a_partial_warp(launch, compiled):
    values = torch.randint(8, (9 * 80,), generator=torch.Generator().manual_seed(0), dtype=torch.int32)
    out = {"counts": numbers(*[0] * 8), "sum": torch.zeros(1), "halves": torch.zeros(2, dtype=torch.float16)}
    launch(compiled(PROGRAMS), "totals", 9, 80, values=values, **out)
    assert [each.tolist() for each in out.values()] == [
        values.bincount().tolist(),
        [values.sum()],
        [len(values), (values % 2).sum()],
    ]


def reverses(launch, compiled, mistake):
    given, out = torch.arange(256, dtype=torch.int32).view(2, 128), torch.zeros(2, 128, dtype=torch.int32)
    launch(compiled(PROGRAMS), "reverse", 1, 128, mistake=numbers(mistake), given=given, out=out)
    return torch.equal(out, given.flip(1))


def test_copies_that_are_waited_for_arrive(launch, compiled):
    assert reverses(launch, compiled, 0)


@pytest.mark.parametrize("mistake", [1, 2, 3], ids=["short wait", "no barrier before reading", "none before writing"])
@pytest.mark.parametrize("seed", range(3))
def test_a_missing_wait_or_barrier_gives_a_wrong_result(emulate, compiled, mistake, seed):
    orders.seed(seed)
    assert not reverses(emulate, compiled, mistake)


def stored(emulate, compiled, mistake, seed):
    """Returns the target as the kernel saw it last, and as it is afterwards."""
    seen, out = torch.zeros(2, 64, dtype=torch.int16)
    # This describes one axis of 64 elements of 16 bits, all in one box.
    fields = struct.pack("<QI20xI19xB", out.data_ptr(), 1 << 7, 63, 63).ljust(128, b"\0")
    tensor_map = torch.tensor(list(fields), dtype=torch.uint8)
    ptx = compiled(Path(__file__).with_name("tile_store.cu").read_text())
    orders.seed(seed)
    emulate(ptx, "store", 1, 64, mistake=numbers(mistake), map=tensor_map, out=out, seen=seen)
    return seen.tolist(), out.tolist()


def test_a_tile_that_is_left_alone_is_stored(emulate, compiled):
    assert [stored(emulate, compiled, 0, seed) for seed in range(8)] == [(list(range(64)),) * 2] * 8


def test_a_wait_for_the_reads_of_a_store_does_not_wait_for_its_writes(emulate, compiled):
    assert stored(emulate, compiled, 6, 0) == ([0] * 64, list(range(64)))


@pytest.mark.parametrize("mistake", [1, 2], ids=["no barrier before the store", "no wait after it"])
def test_a_tile_may_not_be_written_while_it_is_stored(emulate, compiled, mistake):
    with pytest.raises(KernelFailure, match="offset 0 of shared memory was written while it was being stored"):
        [stored(emulate, compiled, mistake, seed) for seed in range(8)]


@pytest.mark.parametrize("mistake", [3, 4, 5], ids=["no fence", "one for global memory", "a write after it"])
def test_a_store_needs_a_proxy_fence_after_the_writes_to_its_tile(emulate, compiled, mistake):
    with pytest.raises(KernelFailure, match=r"`fence.proxy.async` is missing: .* written by `st.\S+` \(unit.cu:[47]\)"):
        stored(emulate, compiled, mistake, 0)


def relayed(launch, compiled, mistake, blocks):
    order = torch.zeros(blocks, dtype=torch.int32)
    launch(compiled(PROGRAMS), "relay", blocks, 64, mistake=numbers(mistake), turn=numbers(0), order=order)
    return order.tolist()


def test_blocks_may_wait_for_each_other(launch, compiled):
    assert relayed(launch, compiled, 0, 100) == list(range(100))


def test_the_order_of_blocks_follows_the_seed(emulate, compiled):
    def order(seed):
        orders.seed(seed)
        return relayed(emulate, compiled, 1, 20)

    assert order(1) == order(1) != order(2)
    assert sorted(order(1)) == list(range(20)) != order(1)


def test_a_deadlock_says_who_waits_for_what(emulate, compiled):
    with pytest.raises(KernelFailure, match="deadlock, with 2 of 2 blocks unfinished") as failure:
        relayed(emulate, compiled, 2, 2)
    waits = re.findall(r"warp (\d) of block \(1, 0, 0\) waits for (.*), at `", str(failure.value))
    assert waits == [
        ("0", "a change at offset 0 of `turn`, which has 4 bytes"),
        ("1", "barrier 0, which 32 of 64 threads have reached"),
    ]


def test_a_long_loop_of_reads_is_no_deadlock(launch, compiled):
    launch(compiled(PROGRAMS), "patient", 1, 32, count=numbers(20000), out=(out := numbers(0)))
    assert out.tolist() == [20000**2]


def test_a_block_may_not_exceed_its_launch_bounds(emulate, compiled):
    with pytest.raises(KernelFailure, match="takes blocks of at most 32 threads, not 64"):
        emulate(compiled(PROGRAMS), "patient", 1, 64, count=numbers(1), out=numbers(0))


def test_an_array_of_two_axes_has_room_for_all_of_it(launch):
    ptx = """.version 8.0
    .target sm_80
    .address_size 64
    .visible .entry last(.param .u64 out) {
        .shared .b32 cells[4][8]; .reg .b32 value; .reg .b64 place;
        st.shared.b32 [cells+124], 7; ld.shared.b32 value, [cells+124];
        ld.param.u64 place, [out]; st.b32 [place], value;
    }"""
    launch(ptx, "last", 1, 1, out=(out := numbers(0)))
    assert out.tolist() == [7]


def stray(emulate, compiled, mistake):
    # Each lies well inside its storage, so that no other tensor is near.
    given, out = (torch.zeros(4096, dtype=torch.int32)[64 : 64 + size] for size in (32, 1))
    emulate(compiled(PROGRAMS), "stray", 1, 32, mistake=numbers(mistake), numbers=given, out=out)
    return int(out)


@pytest.mark.parametrize(
    ("mistake", "message"),
    [
        (1, r"at offset 128 of `numbers`, which has 128 bytes\n.* at `ld.global.\w+` \(unit.cu:\d+\)"),
        (2, r"at offset -4 of `numbers`"),
        (3, "at offset 128 of shared memory, of which the block has 128 bytes"),
        (4, "an access of 8 bytes is not aligned"),
        (5, "warp 0 of block .* waits for barrier 1, which 32 of 64 threads have reached"),
        (6, r"an assertion of the kernel failed: numbers\[0\] == 12345"),
        (12, "barrier 1 is met for 64 threads, and by other warps for 96"),
    ],
)
def test_a_fault_names_its_place(emulate, compiled, mistake, message):
    with pytest.raises(KernelFailure, match=message):
        stray(emulate, compiled, mistake)


@pytest.mark.parametrize("mistake", [0, 13, 14], ids=["shared memory", "register", "lane outside the mask"])
def test_what_nobody_wrote_is_garbage(emulate, compiled, mistake):
    assert stray(emulate, compiled, mistake) == -1


@pytest.mark.parametrize(
    ("mistake", "name"), [(7, "sad.s32"), (8, "%pm0"), (9, "div.rz.f32"), (10, "call.elsewhere"), (11, "1 << 2")]
)
def test_what_is_unknown_is_named_and_not_guessed(emulate, compiled, mistake, name):
    with pytest.raises(NotEmulated, match=f"does not know the instruction.*{name}"):
        stray(emulate, compiled, mistake)


HOST = """#include "value.h"
template <int factor> __global__ void fill(int *out){}
extern "C" void run(int *out) {{ fill<3><<<2, 4>>>(out); }}
extern "C" void ask(int *out) {{ cudaDeviceCanAccessPeer(out, 0, 1); }}"""
BODY = "{ out[4 * blockIdx.x + threadIdx.x] = factor * VALUE; }"


@pytest.mark.parametrize("is_declared_only", [False, True])
def test_host_code_launches_the_source_as_it_is_now(tmp_path, is_declared_only):
    (folder := tmp_path / "with a space").mkdir()
    whole, out = HOST.format(BODY), torch.zeros(8, dtype=torch.int32)
    for value in (1, 5):
        (folder / "value.h").write_text(f"#define VALUE {value}")
        content_of.cache_clear()
        sources = (HOST.format(";"), (), whole.partition("extern")[0]) if is_declared_only else (whole,)
        _, code = Compiler(L40S, [f"-I{folder}"]).host_code(*sources)
        with code.called_with({"out": out}):
            code.library.run(ctypes.c_void_p(out.data_ptr()))
        assert out.tolist() == [3 * value] * 8
    with pytest.raises(KernelFailure, match="at offset 16 of"), code.called_with({"half": out[:4]}):
        code.library.run(ctypes.c_void_p(out.data_ptr()))
    with pytest.raises(NotEmulated, match="the function cudaDeviceCanAccessPeer"), code.called_with({}):
        code.library.ask(None)


LAUNCHES = """__global__ void mark(int *out) { out[blockIdx.x] = 1; }
extern "C" void run(int *out, int x, int y, int shared, int allowed) {
    void *arguments[] = {&out};
    if (allowed) cudaFuncSetAttribute(mark, cudaFuncAttributeMaxDynamicSharedMemorySize, allowed);
    cudaLaunchKernel((void *)mark, dim3(x, y), dim3(1), arguments, shared, 0);
}"""


def test_a_launch_has_its_own_sizes_within_the_limits_of_a_card():
    _, code = Compiler(L40S).host_code(LAUNCHES)

    def marked(*sizes):
        with code.called_with({"out": (out := torch.zeros(8, dtype=torch.int32))}):
            code.library.run(ctypes.c_void_p(out.data_ptr()), *sizes)
        return int(out.sum())

    assert [marked(6, 1, 49152, 0), marked(3, 1, 60000, 60000)] == [6, 3]
    for sizes, message in (
        ((1, 1, 49153, 49152), "asks for 49153 bytes of shared memory, and the kernel's .* is 49152"),
        ((1, 65536, 0, 0), r"cannot launch a grid of \(1, 65536, 1\)"),
    ):
        with pytest.raises(KernelFailure, match=message):
            marked(*sizes)


def test_an_edit_is_picked_up_however_its_header_came_to_be_included(tmp_path, emulate):
    source = '#include "a.h"\nextern "C" __global__ void value(int *out) { *out = VALUE; }'
    edits = [
        {"late/a.h": "#define VALUE 0"},
        {"late/a.h": '#include "b.h"', "late/b.h": "#define VALUE 1"},
        {"late/b.h": '#include "c.h"', "late/c.h": "#define VALUE 2"},
        {"late/c.h": "#define VALUE 3"},
        {"early/a.h": "#define VALUE 4"},
    ]
    for value, files in enumerate(edits):
        for name, text in files.items():
            (tmp_path / name).parent.mkdir(exist_ok=True)
            (tmp_path / name).write_text(text)
        content_of.cache_clear()
        _files_under.cache_clear()
        ptx = Compiler(L40S, [f"-I{tmp_path / folder}" for folder in ("early", "late")]).ptx(source)
        emulate(ptx, "value", 1, 1, out=(out := numbers(-1)))
        assert out.tolist() == [value]


def test_the_variables_that_nvcc_reads_are_followed(tmp_path, emulate, monkeypatch):
    source = '#include <a.h>\nextern "C" __global__ void value(int *out) { *out = VALUE + ADDED; }'

    def value():
        _files_under.cache_clear()
        emulate(Compiler(L40S).ptx(source), "value", 1, 1, out=(out := numbers(-1)))
        return out.item()

    def write_header(folder, number):
        (tmp_path / folder).mkdir()
        (tmp_path / folder / "a.h").write_text(f"#define VALUE {number}")

    write_header("one", 1), write_header("two", 2)
    monkeypatch.setenv("NVCC_APPEND_FLAGS", "-DADDED=10")
    monkeypatch.setenv("CPATH", str(tmp_path / "one"))
    assert value() == 11
    monkeypatch.setenv("NVCC_APPEND_FLAGS", "-DADDED=20")
    assert value() == 21
    monkeypatch.setenv("CPATH", f"{tmp_path / 'early'}:{tmp_path / 'two'}")
    assert value() == 22
    write_header("early", 3)
    assert value() == 23
