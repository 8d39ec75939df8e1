"""Planning the jobs of GPU kernels."""

from types import SimpleNamespace

from pytest_moeperf import Arithmetic, Case, Model, Needs
from pytest_moeperf.adapters.torch import Expert
from pytest_moeperf.core import hardware
from pytest_moeperf.core.units import GIB
from pytest_moeperf.kernels.registry import select
from pytest_moeperf.kernels.spec import KernelSpec
from pytest_moeperf.measure.job import Job, fit_together
from pytest_moeperf.measure.plan import Planner
from pytest_moeperf.measure.pool import WorkerPool
from pytest_moeperf.measure.rows import measure_peaks


def test_the_plan_counts_the_device():
    case = Case(op="grouped_gemm", model=Model(72, 1, 2048, 7168), tokens=7)
    (job,) = Planner(select(["flashinfer.nvfp4"]), (), 16 * GIB).jobs([case], with_kernel=True, timed=True)
    assert job.gpu_memory > 72 * 4096 * 7168 * 2 > job.memory
    assert (job.case.experts, job.case.layers) == (72, 1)


def test_the_device_follows_the_hardware_for_the_case():
    class Mixed(Expert):
        @classmethod
        def hardware_for(cls, case):
            return Needs("cuda") if case.tokens > 1 else None

    devices = [Job(Case(format="bf16", tokens=tokens), KernelSpec(Mixed)).device.name for tokens in (1, 2)]
    assert devices == ["cpu", "cuda"]


def test_fp8_rows_are_held_to_the_fp8_peak():
    peaks = {"read": 1, "fp32": 1, "bf16": 2, "fp8": 4}
    pool = SimpleNamespace(peak=lambda job, kind: peaks[kind], arithmetic=lambda job: Arithmetic(activations="fp8"))
    assert measure_peaks(Job(Case(format="fp8_channel"), KernelSpec(Expert)), pool).flops_per_second == 4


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
    assert not fit_together([first, second], 64 * GIB)


def test_a_gpu_kernel_is_soaked_and_gets_no_other_case_with_threads():
    cases = [Case(format="bf16", threads=3, soak=calls) for calls in (0, 3500)]
    jobs = Planner(select(["torch.cuda.expert"]), (), 4 * GIB).jobs(cases, with_kernel=True, timed=False)
    assert [(job.case.soak, job.case.threads) for job in jobs] == [(3500, 0)]
