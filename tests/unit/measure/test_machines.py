"""Plans for real machines, which are only described here. None of this allocates."""

from dataclasses import replace
from itertools import combinations

import pytest

from pytest_moeperf import Case, Model
from pytest_moeperf.core.machine import Machine
from pytest_moeperf.core.units import GIB, MIB
from pytest_moeperf.kernels.registry import select
from pytest_moeperf.measure.admission import why_not_ranked
from pytest_moeperf.measure.job import Job, fit_together, memory_together
from pytest_moeperf.measure.plan import Planner
from pytest_moeperf.models.presets import PRESETS

QWEN, KIMI = PRESETS["qwen3-30b-a3b"], PRESETS["kimi-k2"]
# The kernels and formats of the README's benchmark.
KERNELS = ["kt.AMXInt4_KGroup", "kt.AVX2RawInt4", "kt.llamafile", "onnxruntime.qmoe*", "torch.int4", "torch.expert"]
FORMATS = ("int4", "q4_k", "bf16")
# A cache is all the L2s and L3s. Linux keeps a little of the installed memory for itself.
MACHINES = {
    "container": Machine(3 * GIB, 33 * MIB, 1),
    "laptop": Machine(7800 * MIB, 17 * MIB, 3),
    "cloud VM": Machine(24100 * MIB, 302 * MIB, 1),
    "Ryzen 9 7950X": Machine(62 * GIB, 80 * MIB, 15),
    "2 x Xeon 8480+": Machine(503 * GIB, 434 * MIB, 111),
    "2 x Xeon 8592+": Machine(1007 * GIB, 896 * MIB, 127),
    "2 x EPYC 9755": Machine(1511 * GIB, 1280 * MIB, 255),
    "2 x EPYC 9684X": Machine(755 * GIB, 2496 * MIB, 191),
}
CONTAINER_ON_A_SERVER = replace(MACHINES["2 x Xeon 8592+"], memory=8 * GIB, threads=3)
H100 = Machine(128 * GIB, 92 * MIB, 15, gpu_memory=79 * GIB)
on_every_machine = pytest.mark.parametrize("machine", MACHINES.values(), ids=list(MACHINES))


def plan(machine, case, kernels=KERNELS, formats=FORMATS, timed=True):
    planner = Planner(select(kernels), formats, machine.default_budget, machine.threads, True, machine=machine)
    return planner.jobs([case], with_kernel=True, timed=timed)


def sizes(jobs):
    return {(job.case.experts, job.case.scale) for job in jobs}


@pytest.mark.parametrize(
    ("mebibytes", "runs", "budget"),
    [(2048, 1, 1.5), (4096, 1, 3), (7800, 1, 4), (24100, 1, 11), (24100, 2, 5), (24100, 8, 4), (1 << 20, 16, 32)],
)
def test_the_default_budget_follows_the_memory_and_the_runs_that_share_it(mebibytes, runs, budget):
    assert Machine(mebibytes * MIB, MIB, 1, parallel_runs=runs).default_budget == budget * GIB


@on_every_machine
@pytest.mark.parametrize("tokens", [1, 16])
def test_the_readmes_benchmark_is_ranked_and_cold(machine, tokens):
    jobs = plan(machine, Case(model=QWEN, tokens=tokens))
    assert (len(jobs), len({job.table for job in jobs})) == (7, 1)
    assert all(job.weight_bytes * job.case.layers >= 2 * machine.cache for job in jobs)
    assert all(fit_together(pair, machine.default_budget) for pair in combinations(jobs, 2))
    # These two have room for only a few cold rotations at a time, so their kernels are ranked through the baseline.
    if machine not in (MACHINES["container"], MACHINES["cloud VM"]):
        assert fit_together(jobs, machine.default_budget)


@pytest.mark.parametrize("tokens", [1, 16])
def test_a_container_that_cannot_fill_a_servers_cache_still_ranks(tokens):
    jobs = plan(CONTAINER_ON_A_SERVER, Case(model=QWEN, tokens=tokens))
    assert all(fit_together(pair, CONTAINER_ON_A_SERVER.default_budget) for pair in combinations(jobs, 2))
    assert min(job.case.layers for job in jobs) > 1


@on_every_machine
@pytest.mark.parametrize("tokens", [1, 16, 128])
@pytest.mark.parametrize("kernel", KERNELS)
def test_two_builds_of_a_job_fit_together(machine, kernel, tokens):
    for job in plan(machine, Case(model=QWEN, tokens=tokens), [kernel]):
        other_build = Job(job.case, job.spec.with_process(python="another"))
        assert memory_together([job, other_build]) <= machine.default_budget


@pytest.mark.parametrize(("tokens", "size"), [(1, (8, 1)), (16, (16, 8)), (128, (16, 8))])
def test_more_memory_alone_makes_no_more_work(tokens, size):
    laptop, case = MACHINES["laptop"], Case(model=QWEN, tokens=tokens)
    assert plan(laptop, case) == plan(replace(laptop, memory=1024 * GIB), case)
    assert sizes(plan(laptop, case)) == {size}


@pytest.mark.parametrize(("machine", "size"), [("laptop", (2, 4)), ("cloud VM", (8, 1))])
def test_a_table_of_all_kernels_shrinks_for_many_of_them_and_not_for_a_few(machine, size):
    budget = MACHINES[machine].default_budget
    jobs = [job for job in plan(MACHINES[machine], Case(model=KIMI), [], ()) if not job.device.is_gpu]
    assert sizes(jobs) == {size}
    unranked = [job for job in jobs if why_not_ranked(job, [job], budget)]
    assert len(unranked) <= len(jobs) / 10


def test_one_job_is_sized_like_its_table():
    planner = Planner(select(KERNELS), FORMATS, 11 * GIB, machine=MACHINES["cloud VM"])
    case = Case(model=QWEN, tokens=16, format="int4")
    for job in planner.jobs([case], with_kernel=True, timed=True):
        assert planner.size(Job(case, job.spec), timed=True) == job


def test_more_threads_get_more_of_the_layer():
    servers = ("Ryzen 9 7950X", "2 x Xeon 8592+", "2 x EPYC 9755")
    planned = [sizes(plan(MACHINES[name], Case(model=QWEN, tokens=16))) for name in servers]
    assert planned == [{(16, 8)}, {(64, 2)}, {(128, 1)}]


@pytest.mark.parametrize("tokens", [1, 16, 128, 512])
@pytest.mark.parametrize("name", ["qwen3-30b-a3b", "deepseek-v3", "kimi-k2"])
def test_marlin_gets_the_whole_layer_on_an_h100(name, tokens):
    jobs = plan(H100, Case(model=PRESETS[name], tokens=tokens), ["sglang.marlin_*"], ["int4"])
    assert sizes(jobs) == {(PRESETS[name].experts, 1)}


def test_a_kernel_that_the_gpu_cannot_hold_forces_no_projection_on_another():
    small = replace(H100, gpu_memory=24 * GIB)
    marlin, torch = plan(small, Case(model=KIMI, tokens=64), ["sglang.marlin_jit", "torch.cuda.expert"])
    assert (marlin.case.experts, marlin.case.scale) == (384, 1)
    assert torch.case.scale > 1
    assert torch.gpu_memory < small.gpu_memory


def test_a_gpus_memory_limits_its_kernels_and_the_budget_does_not(monkeypatch):
    case = Case(op="grouped_gemm", model=Model(72, 1, 2048, 7168), tokens=7)
    (job,) = plan(H100, case, ["flashinfer.nvfp4"], ["nvfp4"])
    budget = memory_together([job, job])
    assert 2 * job.gpu_memory > budget
    monkeypatch.setattr("pytest_moeperf.measure.job.this_machine", lambda: H100)
    assert why_not_ranked(job, [job], budget) is None
    monkeypatch.setattr("pytest_moeperf.measure.job.this_machine", lambda: replace(H100, gpu_memory=job.gpu_memory))
    assert "on the GPU together with flashinfer.nvfp4" in why_not_ranked(job, [job], budget)


@pytest.mark.parametrize(
    ("machine", "model", "is_whole"),
    [("laptop", QWEN, True), ("laptop", KIMI, False), ("Ryzen 9 7950X", KIMI, True), ("2 x Xeon 8480+", KIMI, True)],
)
def test_a_named_model_is_checked_with_all_the_experts_that_fit(machine, model, is_whole):
    budget = MACHINES[machine].default_budget
    (job,) = plan(MACHINES[machine], Case(model=model), ["kt.AMXInt4_KGroup"], timed=False)
    assert job.memory <= budget
    assert (job.case.experts == model.experts) == is_whole
    assert is_whole or job.planned(resident_experts=job.case.experts + model.top_k).memory > budget


@pytest.mark.parametrize(
    ("model", "tokens", "size"), [(QWEN, 1, (128, 1)), (QWEN, 128, (128, 1)), (QWEN, 1024, (32, 4)), (KIMI, 1, (8, 1))]
)
def test_a_counted_layer_has_one_size_on_every_machine(model, tokens, size):
    specs = [spec.with_process(emulated="cuda", is_counted=True) for spec in select(["sglang.marlin_jit"])]
    for machine in MACHINES.values():
        planner = Planner(specs, ("int4",), machine.default_budget, machine.threads, True, machine=machine)
        (job,) = planner.jobs([Case(model=model, tokens=tokens)], with_kernel=True, timed=True)
        assert (*sizes([job]), job.case.draws, job.case.layers) == (size, 1, 1)
