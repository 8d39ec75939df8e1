"""The logic of the GPU paths. The fake card here says nothing about how any kernel behaves on a real one."""

import hashlib
from types import SimpleNamespace

import pynvml
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from pytest_moeperf import Case, Model, Needs
from pytest_moeperf.kernels import torch_gemm, torch_layer
from pytest_moeperf.kernels.flashinfer import swizzle_scales
from pytest_moeperf.kernels.marlin_layout import align_blocks, pack_codes, unpack_codes
from pytest_moeperf.kernels.registry import select
from pytest_moeperf.kernels.spec import KernelSpec
from pytest_moeperf.ops import operation_of
from pytest_moeperf.ops.routed_gemm import production_block
from pytest_moeperf.row import DeviceState
from pytest_moeperf.runner.job import Job
from pytest_moeperf.runner.plan import Planner
from pytest_moeperf.units import GIB
from pytest_moeperf.worker.devices import cuda as device


def test_marlin_packing_matches_a_sample_from_sglangs_packer():
    k, n = torch.arange(128)[:, None], torch.arange(128)
    codes = ((3 * k**2 + 5 * n**2 + 7 * k * n + k // 3 + n // 5) % 16).byte()
    digest = hashlib.sha256(pack_codes(codes, 4).numpy().tobytes()).hexdigest()
    assert digest == "486f86d15a3fdf0197894b73ac80d4e0b01308133f3a8972a079f341c1845f5c"


@given(bits=st.sampled_from([4, 8]), k=st.integers(1, 5), n=st.integers(1, 3))
def test_unpacking_undoes_packing(bits, k, n):
    codes = torch.randint(1 << bits, (16 * k, 64 * n), generator=torch.Generator().manual_seed(0)).byte()
    assert torch.equal(unpack_codes(pack_codes(codes, bits), bits), codes)


@given(ids=st.lists(st.integers(0, 5), max_size=70), block=st.sampled_from([8, 16, 48]))
def test_alignment_pads_each_busy_expert_to_whole_blocks(ids, block):
    slots, owners = [], []
    for expert in sorted(set(ids)):
        own = [slot for slot, chosen in enumerate(ids) if chosen == expert]
        slots += own + [len(ids)] * (-len(own) % block)
        owners += [expert] * -(-len(own) // block)
    aligned = align_blocks(torch.tensor(ids, dtype=torch.int64), 6, block)
    assert {tensor.dtype for tensor in aligned} == {torch.int32}
    assert (aligned[0][: len(slots)].tolist(), aligned[1][: len(owners)].tolist()) == (slots, owners)
    assert aligned[2].tolist() == [len(slots)]


def test_production_takes_the_first_block_that_is_not_filled():
    assert [production_block(tokens, 2, 8) for tokens in (1, 28, 29, 128, 512)] == [8, 8, 16, 48, 64]


def test_swizzled_scales_lie_where_the_hardware_reads_them():
    scales = torch.randint(1, 120, (2, 130, 6), generator=torch.Generator().manual_seed(0)).byte()
    stored = swizzle_scales(scales).permute(5, 2, 4, 0, 1, 3)
    row, block = torch.arange(130)[:, None], torch.arange(6)
    offsets = (row // 128 * 2 + block // 4) * 512 + row % 32 * 16 + row % 128 // 32 * 4 + block % 4
    assert stored.is_contiguous()
    assert torch.equal(stored.flatten(1)[:, offsets], scales)


def test_the_full_sweep_has_all_102_grouped_cases_within_its_budget(pytester, perf):
    options = ["--moe-sweep=full", "--moe-kernel=flashinfer.nvfp4,torch.nvfp4_layout"]
    items, _ = pytester.inline_genitems(perf, "--import-mode=importlib", *options)
    jobs = [item.callspec.params["moe_case"] for item in items]
    assert sum(job.spec.name == "flashinfer.nvfp4" for job in jobs) == 102
    assert max(job.memory for job in jobs) < 16 * GIB


def test_the_plan_counts_the_device():
    case = Case(op="grouped_gemm", model=Model(72, 1, 2048, 7168), tokens=7)
    (job,) = Planner(select(["flashinfer.nvfp4"]), (), 16 * GIB).jobs([case], with_kernel=True, timed=True)
    assert job.card_memory > 72 * 4096 * 7168 * 2 > job.memory
    assert (job.case.experts, job.case.layers) == (72, 1)


def test_torch_accepts_the_shapes_and_strides_of_the_fp8_product():
    case = Case(op="routed_gemm", format="fp8_channel")
    kernel = torch_gemm.RoutedFp8()
    kernel.device = "meta"
    kernel.load(operation_of(case).weights(case, lambda _: None))
    rows, ends = torch.empty(48, 384, dtype=torch.bfloat16), torch.empty(9, dtype=torch.int32)
    assert kernel.product(rows.to("meta"), ends.to("meta")).shape == (48, 256)


class FakeCard:
    """A stream with its own clock, in cycles of a nanosecond. Work starts when queued, or when the stream is free."""

    def __init__(self):
        self.host = self.free_at = self.evictions = 0

    def queue(self, duration, launch=5_000):
        self.host += launch
        self.free_at = max(self.free_at, self.host) + duration

    def wait(self):
        self.host = max(self.host, self.free_at)

    def evict(self):
        self.evictions += 1
        self.queue(40_000)

    def event(self, enable_timing):
        def record():
            self.queue(0)
            event.at = self.free_at

        event = SimpleNamespace(record=record, synchronize=self.wait)
        event.query, event.elapsed_time = lambda: event.at <= self.host, lambda end: (end.at - event.at) / 1e6
        return event


@pytest.fixture
def card(monkeypatch):
    fake = FakeCard()
    cuda = SimpleNamespace(Event=fake.event, _sleep=fake.queue)
    cuda.get_device_properties = lambda _: SimpleNamespace(L2_cache_size=1)
    monkeypatch.setattr(
        device, "torch", SimpleNamespace(cuda=cuda, zeros=lambda *_, **__: SimpleNamespace(sum=fake.evict))
    )
    return fake


@pytest.mark.parametrize("cold", [True, False])
def test_launch_gaps_and_the_flush_stay_outside_the_samples(card, cold):
    timer = device.Cuda()
    samples = [timer.time(lambda: [card.queue(10_000, launch=400_000) for _ in range(3)], cold)[0] for _ in range(50)]
    assert samples == pytest.approx([30e-6] * 50)
    assert timer.state().launches_hidden
    assert card.evictions >= 50 if cold else card.evictions == 0


def test_a_call_that_waits_for_the_card_is_timed_with_its_gaps_and_says_so(card):
    timer = device.Cuda()
    samples = [timer.time(lambda: (card.queue(10_000), card.wait(), card.queue(10_000)), False)[0] for _ in range(3)]
    assert samples == pytest.approx([30e-6] * 3)
    assert not timer.state().launches_hidden


def test_throttling_in_any_block_is_recorded(monkeypatch):
    reasons = iter([0x1, 0x4 | 0x20, 0x2])
    for name, answer in {
        "nvmlInit": lambda: None,
        "nvmlDeviceGetHandleByUUID": str,
        "nvmlSystemGetDriverVersion": lambda: "580.1",
        "nvmlDeviceGetClockInfo": lambda *_: 1980,
        "nvmlDeviceGetCurrentClocksThrottleReasons": lambda _: next(reasons),
    }.items():
        monkeypatch.setattr(pynvml, name, answer)
    monitor = device.ClockMonitor("GPU-0")
    for _ in range(3):
        monitor.read()
    assert monitor.state(DeviceState()).throttled == ["power cap", "thermal"]
    assert monitor.state(DeviceState()).sm_clock_mhz == 1980


def test_the_device_follows_the_hardware_for_the_case():
    class Mixed(torch_layer.Expert):
        @classmethod
        def hardware_for(cls, case):
            return Needs("cuda") if case.tokens > 1 else None

    devices = [Job(Case(format="bf16", tokens=tokens), KernelSpec(Mixed)).device.name for tokens in (1, 2)]
    assert devices == ["cpu", "cuda"]
