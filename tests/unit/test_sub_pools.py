"""Kernels that divide a layer among sub-pools of threads, as they do on a server with several NUMA nodes."""

import subprocess
import sys

import numpy as np
import pytest
import torch

from pytest_moeperf import Case, Model, machine
from pytest_moeperf.formats import get_format
from pytest_moeperf.kernels import kt_pool
from pytest_moeperf.kernels.registry import select
from pytest_moeperf.kernels.spec import Threads
from pytest_moeperf.models.presets import PRESETS
from pytest_moeperf.runner.plan import Planner
from pytest_moeperf.units import GIB

NODE = machine.numa_nodes()[0]
PINNING = f"""
import os
from pytest_moeperf.kernels import kt_pool
kt_pool.thread_masks = lambda nodes, counts: [{{max(os.sched_getaffinity(0))}}] * sum(counts)
kt_pool.shared_pool(3, ({NODE}, {NODE}))
for task in kt_pool._tasks():
    if (name := open(f"/proc/self/task/{{task}}/comm").read()).startswith("numa"):
        print("thread", name.split("_")[2], os.sched_getaffinity(task) == {{max(os.sched_getaffinity(0))}})
"""


def pools(count):
    return [f"--moe-threads={count}", f"--moe-numa={','.join([str(NODE)] * count)}"]


def test_slices_that_are_quantized_again_are_judged_as_tightly_as_a_whole(run, correctness, real_kt):
    kernels = "--moe-kernel=kt.AMXInt4,kt.AMXInt4_1,kt.AMXInt8"
    result = run(correctness, kernels, "-k", "test_patterns", *pools(2))
    result.assert_outcomes(passed=3)
    result.stdout.re_match_lines([rf"layer +kt\.AMXInt{kind} .* slices:2 +[2-6]\d%" for kind in ("4", "4_1", "8")])


def test_a_slice_without_the_rows_peak_gets_its_own_scale():
    weights = get_format("int4_absmax")
    encoded = weights.quantize(torch.tensor([[7.0, 1, 0, 0, 0, 0, 0, 0, 2, 1, -1, 0, 0, 0, 0, 0]]))
    (first, _), (second, _) = weights.loaded_in_slices(encoded, 2)
    assert first[0, :2].tolist() == [7, 1]
    # 1 is three and a half steps of 2/7, and the tie goes away from zero.
    np.testing.assert_allclose(second[0, :3], [2, 8 / 7, -8 / 7], rtol=1e-6)


@pytest.mark.parametrize(
    ("count", "model", "own", "width"),
    [
        (1, Model(9, 3, 384, 256), False, 256),
        (2, Model(9, 3, 384, 256), False, 256),
        (3, Model(9, 3, 384, 256), False, 768),
        (8, Model(9, 3, 384, 256), False, 1024),
        (8, Model(9, 3, 384, 352), False, 352),
        (8, Model(9, 3, 384, 256), True, 256),
        (8, PRESETS["qwen3-30b-a3b"], False, 768),
    ],
)
def test_only_made_up_shapes_are_widened_to_fit(count, model, own, width):
    spec = select(["kt.AMXInt4"])[0].with_process(threads=Threads(count, 1, (0,) * count))
    (job,) = Planner([spec], (), 64 * GIB, count, own).jobs([Case(model=model)], with_kernel=True, timed=False)
    assert (job.case.intermediate, job.case.plan.pools) == (width, count)


def test_four_sub_pools_skip_no_kernel(run, correctness, real_kt):
    options = ["--moe-kernel=kt.AMXInt4", "--moe-require=kt.AMXInt4", "--moe-sweep=quick", "-k", "routing_weights"]
    run(correctness, *options, *pools(4)).assert_outcomes(passed=3)


def test_a_required_kernel_fails_the_run_if_one_of_its_operations_never_ran(run, pytester):
    pytester.makepyfile(
        """
        import pytest
        @pytest.mark.moe_cases(model="experts=2,top_k=1,hidden=128,intermediate=64", format="int4")
        @pytest.mark.moe_cases(op="routed_gemm", model="experts=2,top_k=1,hidden=128,intermediate=64", format="int4")
        def test_it(moe_kernel): moe_kernel.check()
        """
    )
    result = run("--moe-kernel=torch.marlin_layout", "--moe-require=torch.marlin_layout")
    result.assert_outcomes(passed=1, skipped=1)
    assert result.ret == 1
    result.stdout.fnmatch_lines(["*is required, but no test ran for routed_gemm of torch.marlin_layout: Marlin needs*"])


@pytest.mark.parametrize(
    ("nodes", "counts", "masks"),
    [
        ([1], [3], [{11}, {12}, {10}]),
        ([0, 2], [2, 2], [{1}, {21}, {0}, {20}]),
        ([1, 1], [2, 2], [{11}, {10, 11, 12}, {10}, {12}]),
    ],
)
def test_each_thread_gets_a_core_of_its_node(monkeypatch, nodes, counts, masks):
    monkeypatch.setattr(kt_pool, "cores_of", lambda node: [10 * node + core for core in range(3)])
    assert kt_pool.thread_masks(nodes, counts) == masks


def test_the_threads_that_we_pin_are_kt_kernels_helpers_and_then_its_leaders(real_kt):
    lines = subprocess.check_output([sys.executable, "-c", PINNING], text=True).splitlines()
    assert [line for line in lines if line.startswith("thread ")] == ["thread t True", *["thread m True"] * 2]


def test_a_node_past_the_end_of_kt_kernels_table_or_without_cores_is_refused(monkeypatch):
    monkeypatch.setattr(kt_pool, "cores_of", lambda node: [node] if node < 8 else [])
    assert "no core of NUMA node 8" in kt_pool.why_unsafe([0, 8])
    assert "would corrupt its memory" in kt_pool.why_unsafe([7])
    assert kt_pool.why_unsafe(range(8)) is kt_pool.why_unsafe([1]) is None
