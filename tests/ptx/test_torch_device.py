"""`device="cuda"` without a GPU. What does not say `only_emulated` holds on a real one too."""

import copy

import pytest
import torch

from pytest_moeperf import KernelFailure, ptx
from pytest_moeperf.emulation.ptx.gpu import GPU
from pytest_moeperf.emulation.ptx.kernel import orders
from pytest_moeperf.emulation.ptx.pytorch.device import confine

STORE = """.visible .entry store(.param .u64 to) {
    .reg .b64 %rd<1>;
    ld.param.u64 %rd0, [to]; st.global.b32 [%rd0], 7;
}"""
OPERATIONS = {
    "views": lambda x: x.T[1:, ::2].contiguous().view(torch.int32),
    "in place": lambda x: x.clone().add_(x).clamp_(min=0),
    "out of no size": lambda x: torch.add(x, x, out=x.new_empty(0)),
    "several results": lambda x: torch.cat(x.sort().values.chunk(2)),
    "a number on the CPU": lambda x: x * torch.tensor(2.0),
    "indices on the CPU": lambda x: x[torch.tensor([2, 0])],
    "a size that depends on values": lambda x: (x > 0).nonzero(),
    "a deep copy": copy.deepcopy,
    "DLPack": torch.from_dlpack,
    "attention": lambda x: torch.nn.functional.scaled_dot_product_attention(x[None] * 0, x[None], x[None]).round(),
    "gradients": lambda x: torch.func.grad(lambda values: values.square().sum())(x),
}


@pytest.fixture
def h100(use_gpu):
    use_gpu("h100")


@pytest.fixture
def emulated(use_gpu):
    use_gpu("h100", only_emulated=True)


def store_at(address, grid=(1, 1, 1)):
    ptx.PtxKernel(STORE, ptx.H100).launch(grid, (1, 1, 1), 0, [address.to_bytes(8, "little")])


@pytest.mark.parametrize("operation", OPERATIONS.values(), ids=OPERATIONS)
def test_operators_stay_on_the_gpu_and_give_what_the_cpu_gives(h100, operation):
    on_cpu = torch.arange(-6.0, 6.0).view(4, 3)
    on_gpu = on_cpu.cuda()
    result = operation(on_gpu)
    assert (type(result), result.device, result.untyped_storage().device) == (torch.Tensor, *[on_gpu.device] * 2)
    assert on_gpu.device == torch.device("cuda", 0)
    assert torch.equal(result.cpu(), operation(on_cpu))
    assert torch.equal(on_gpu.cpu(), on_cpu)


@pytest.mark.parametrize("mix", [torch.add, torch.mm, lambda a, b: torch.cat([a, b]), lambda a, b: b[a.long()]])
def test_a_tensor_that_was_left_on_the_cpu_fails(h100, mix):
    on_gpu = torch.zeros(2, 2, device="cuda")
    with pytest.raises(RuntimeError, match="device"):
        mix(on_gpu, torch.zeros(2, 2))
    assert on_gpu.is_cuda


def test_ids_can_be_counted_with_histc(h100):
    assert torch.histc(torch.tensor([1, 1, 3], device="cuda"), bins=4, min=0, max=3).tolist() == [0, 2, 0, 1]


@pytest.mark.parametrize("softmax", [torch.softmax, torch.log_softmax])
def test_a_router_can_take_the_softmax_of_fp16_logits_in_fp32(h100, softmax):
    results = []
    for device in ("cpu", "cuda"):
        logits = torch.arange(8.0, dtype=torch.float16, device=device).requires_grad_()
        scores = softmax(logits, -1, dtype=torch.float32)
        scores[-1].backward()
        results.append([scores.cpu(), logits.grad.cpu()])
    torch.testing.assert_close(*results)


def test_the_peak_of_memory_outlives_its_tensor(h100):
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    torch.empty(1 << 20, dtype=torch.uint8, device="cuda")
    assert torch.cuda.max_memory_allocated() == before + (1 << 20)
    assert torch.cuda.memory_allocated() <= before


def test_streams_events_generators_and_pinned_memory(h100):
    side, done = torch.cuda.Stream(), torch.cuda.Event(enable_timing=True)
    side.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(side), torch.cuda.device(0):
        first, second = (torch.rand(3, device="cuda", generator=torch.Generator("cuda").manual_seed(1)) for _ in "12")
        first.record_stream(side)
        pinned = torch.empty(3, pin_memory=True).copy_(first, non_blocking=True)
        done.record()
    done.synchronize()
    assert (pinned.is_pinned(), pinned.is_cuda, done.query()) == (True, False, True)
    assert torch.equal(pinned, second.cpu())


@pytest.mark.parametrize(("name", "capability"), [("l40s", (8, 9)), ("b200", (10, 0)), ("h100", (9, 0))])
def test_torch_reports_the_gpu_that_was_chosen(use_gpu, name, capability):
    use_gpu(name, only_emulated=True)
    assert torch.cuda.get_device_capability() == capability
    assert name.upper() in torch.cuda.get_device_name()


def test_new_memory_is_nan(emulated):
    zeros = torch.zeros(5, device="cuda")
    for tensor in (torch.empty(5, device="cuda"), torch.empty_like(zeros), zeros.new_empty(5, dtype=torch.bfloat16)):
        assert tensor.isnan().all()


@pytest.mark.parametrize("seed", range(3))
def test_blocks_overlap_so_that_a_sum_without_an_atomic_loses_updates(emulated, seed):
    orders.seed(seed)
    sums = []
    for adding in (
        "red.global.add.u32 [%rd0], 1",
        "ld.global.u32 %r0, [%rd0]; add.u32 %r0, %r0, 1; st.global.u32 [%rd0], %r0",
    ):
        total = torch.zeros(1, dtype=torch.int32, device="cuda")
        text = STORE.replace("st.global.b32 [%rd0], 7", adding).replace(".reg", ".reg .b32 %r<1>; .reg")
        ptx.PtxKernel(text, ptx.H100).launch((100, 1, 1), (1, 1, 1), 0, [total.data_ptr().to_bytes(8, "little")])
        sums.append(total.item())
    assert sums[1] < sums[0] == 100


def test_a_kernel_reaches_live_tensors_and_nothing_else(emulated):
    counts, on_cpu = torch.zeros(4, dtype=torch.int32, device="cuda") + 1, torch.zeros(4)
    start = counts.data_ptr()
    store_at(start + 12)
    assert counts.tolist() == [1, 1, 1, 7]
    for offset in (-4, 16):
        with pytest.raises(KernelFailure, match=f"at offset {offset} of `counts`, which has 16 bytes"):
            store_at(start + offset)
    with pytest.raises(KernelFailure, match="offset 0 of `on_cpu`, which is on the CPU"):
        store_at(on_cpu.data_ptr())
    confine(counts[1:3])
    store_at(start + 4)
    with pytest.raises(KernelFailure, match="outside the GPU's tensors"):
        store_at(start)
    freed = torch.zeros(4, device="cuda").data_ptr()
    with pytest.raises(KernelFailure, match="outside the GPU's tensors"):
        store_at(freed)


@pytest.mark.parametrize(
    ("attempt", "kind", "words"),
    [
        (lambda: store_at(4096), KernelFailure, "outside the GPU's tensors"),
        (lambda: store_at(0, grid=(1, 70000, 1)), KernelFailure, "cannot launch"),
        (lambda: torch.profiler.profile().start(), ptx.NotEmulated, "does not know torch's profiler"),
        (lambda: torch.ones(2, device="cuda:1"), ptx.NotEmulated, "there is no cuda:1"),
        (lambda: torch.ones(2, device="cuda").to_sparse(), ptx.NotEmulated, "aten::_to_sparse"),
        (lambda: torch.ones(2, device="cuda").cfloat().nansum(), ptx.NotEmulated, "aten::nansum"),
        (lambda: torch.cuda.CUDAGraph(), ptx.NotEmulated, "does not know torch's CUDAGraph"),
        (lambda: torch.cuda.memory_stats(), ptx.NotEmulated, "does not know torch's"),
        (lambda: torch.ones(2, device="cuda").to(torch.float8_e4m3fn).cumsum(0), ptx.NotEmulated, "aten::cumsum"),
    ],
)
def test_a_fault_or_a_gap_that_was_caught_is_raised_again_once(emulated, attempt, kind, words):
    with pytest.raises((kind, RuntimeError)):
        attempt()
    with pytest.raises(kind, match=words):
        GPU.synchronize()
    GPU.synchronize()


@pytest.mark.parametrize(
    ("directive", "block"), [("", (1, 1, 128)), (".reqntid 128, 1, 1", (64, 2, 1)), (".reqntid 128", (64, 1, 1))]
)
def test_a_block_that_a_gpu_refuses_is_refused(directive, block):
    kernel, out = ptx.PtxKernel(STORE.replace(") {", f") {directive} {{"), ptx.H100), torch.zeros(1)
    arguments = [out.data_ptr().to_bytes(8, "little")]
    with pytest.raises(KernelFailure, match=rf"\({block[0]}, {block[1]}, {block[2]}\)"):
        kernel.launch((1, 1, 1), block, 0, arguments, {"out": out})
    kernel.launch((1, 1, 1), (128, 1, 1), 0, arguments, {"out": out})
    assert out.view(torch.int32).item() == 7
