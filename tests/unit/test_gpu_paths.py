"""The logic of the GPU paths. The fake card here says nothing about how any kernel behaves on a real one."""

import hashlib
import os
import sys
from pathlib import Path
from types import SimpleNamespace

import pynvml
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from pytest_moeperf import Arithmetic, Case, Model, Needs, hardware
from pytest_moeperf.arithmetic import MAX_PARTIAL_SUMS
from pytest_moeperf.kernels import torch_gemm, torch_layer
from pytest_moeperf.kernels.flashinfer import swizzle_scales
from pytest_moeperf.kernels.marlin_base import partial_sums
from pytest_moeperf.kernels.marlin_layout import align_blocks, pack_codes, unpack_codes
from pytest_moeperf.kernels.registry import select
from pytest_moeperf.kernels.spec import KernelSpec
from pytest_moeperf.ops import operation_of
from pytest_moeperf.ops.routed_gemm import production_block
from pytest_moeperf.row import DeviceState
from pytest_moeperf.runner.admission import why_not_run
from pytest_moeperf.runner.job import Job, fitting_together
from pytest_moeperf.runner.plan import Planner
from pytest_moeperf.runner.pool import WorkerPool
from pytest_moeperf.runner.rows import measure_peaks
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


SPLIT_AS_ON_AN_H100 = """
import pytest, torch
from pytest_moeperf.kernels import marlin_base, torch_layouts

class Split(torch_layouts.MarlinLayoutLayer):
    # Each of 132 blocks of threads gets an equal run of tiles, and adds its part of a column in bf16.
    name = "simulated.marlin"
    arithmetic_for = marlin_base.Marlin.__dict__["arithmetic_for"]

    def gemm(self):
        def gemm(a, c, *rest):
            tile_k = 128 if rest[12] <= 16 else 64
            tiles = a.shape[1] // tile_k * (c.shape[1] // 128) * (int(rest[10]) // rest[12])
            step, part = -(-tiles // 132) * tile_k, torch.empty_like(c)
            c.zero_()
            for start in range(0, a.shape[1], step):
                masked = torch.zeros_like(a)
                masked[:, start : start + step] = a[:, start : start + step]
                torch_layouts.marlin_gemm(masked, part, *rest)
                c += part
        return gemm

@pytest.mark.moe_cases(model="experts=2,top_k=1,hidden=128,intermediate=7296", tokens=[1, 12])
def test_it(moe_kernel): moe_kernel.check()
"""


def test_marlins_arithmetic_allows_for_the_split_of_a_wide_layer(run, pytester):
    pytester.makepyfile(test_split=SPLIT_AS_ON_AN_H100)
    run("--moe-kernel=test_split:Split").assert_outcomes(passed=2)


@given(k=st.integers(1, 250), n=st.integers(1, 60), blocks=st.integers(1, 9), grid=st.integers(1, 768), data=st.data())
def test_no_column_of_marlins_has_more_parts_than_declared(k, n, blocks, grid, data):
    tile_k, tile_n = data.draw(st.sampled_from([(128, 128), (64, 128), (64, 256)]))
    columns = n * blocks
    each = -(-k * columns // grid)
    most = max(((column + 1) * k - 1) // each - column * k // each + 1 for column in range(columns))
    assert most <= partial_sums(k * tile_k, n * tile_n) or most > MAX_PARTIAL_SUMS


def test_marlins_layer_aligns_its_slots_in_the_timed_call(run, pytester, saved_rows):
    pytester.makepyfile("def test_it(moe_kernel, moe_benchmark): moe_benchmark(moe_kernel)")
    run("--moe-kernel=torch.marlin_layout", "--moe-layers=1", "--benchmark-max-time=0.01", "--benchmark-json=run.json")
    assert [row["extra_info"].get("left_out") for row in saved_rows()] == [None]


def test_a_worker_has_no_tf32_and_finds_its_environments_programs(run, pytester, monkeypatch):
    monkeypatch.setenv("TORCH_ALLOW_TF32_CUBLAS_OVERRIDE", "1")
    monkeypatch.setenv("PATH", os.defpath)
    pytester.makepyfile(
        test_it="""
        import os, shutil, torch
        from pytest_moeperf.kernels.torch_layer import Int8

        class Looks(Int8):
            def version(self):
                return f"{torch.backends.cuda.matmul.allow_tf32} {shutil.which('moeperf')}"

        def test_it(moe_kernel): moe_kernel.check()
        """
    )
    run("--moe-kernel=test_it:Looks").stdout.fnmatch_lines([f"moeperf: torch False {Path(sys.executable).parent}/*"])


def test_a_missing_system_library_is_a_skip_that_names_it(run, pytester):
    pytester.makepyfile(
        linked="raise ImportError('libabsent.so.1: cannot open shared object file')",
        test_it="""
        from pytest_moeperf.kernels.torch_layer import Int8

        class Linked(Int8):
            requires, system_libraries = "linked", ("libc.so.6", "libabsent.so.1")

        def test_it(moe_kernel): moe_kernel.check()
        """,
    )
    run("--moe-kernel=test_it:Linked").stdout.fnmatch_lines(["1 x *: linked needs libabsent.so.1; install it*"])


@pytest.mark.parametrize(
    ("built_for", "driver", "advice"),
    [(None, (13, 0), "--moe-python"), ("13.0", (12, 4), "update the NVIDIA driver"), ("12.8", (12, 4), "nvidia-smi")],
)
def test_the_blame_for_an_unusable_gpu_goes_where_it_belongs(built_for, driver, advice):
    assert advice in device.why_torch_has_no_gpu("2.14", built_for, driver)


def test_fp8_rows_are_held_to_the_fp8_peak():
    peaks = {"read": 1, "fp32": 1, "bf16": 2, "fp8": 4}
    pool = SimpleNamespace(peak=lambda job, seat, kind: peaks[kind])
    case, arithmetic = Case(format="fp8_channel"), Arithmetic(activations="fp8")
    trial = SimpleNamespace(case=case, job=None, seat=0, pool=pool, arithmetic=arithmetic)
    assert measure_peaks(trial).flops_per_second == 4


def test_a_card_in_exclusive_mode_has_one_worker_at_a_time(monkeypatch):
    monkeypatch.setattr(hardware, "gpu", lambda: hardware.Gpu("card", (9, 0), 80 * GIB, exclusive=True))
    specs = [select([name])[0] for name in ("torch.cuda.expert", "sglang.marlin_jit")]
    first, second = (Job(Case(op=s.adapter.operation, format=s.adapter.formats[0], draws=1), s) for s in specs)
    pool, stopped = WorkerPool(), []
    monkeypatch.setattr(pool.worker(first), "stop", lambda: stopped.append("first"))
    pool.worker(first)
    assert stopped == []
    pool.worker(second)
    assert stopped == ["first"]
    assert fitting_together([first, second], 64 * GIB) == 1
    assert "exclusive-process mode" in why_not_run(second, 64 * GIB, pool, seat=1).reason
