"""What kt-kernel's adapters claim, and how its threads are placed."""

import subprocess
import sys
from types import ModuleType

import pytest

from pytest_moeperf import Case, Model
from pytest_moeperf.adapters.kt import library
from pytest_moeperf.adapters.kt import pool as kt_pool
from pytest_moeperf.adapters.kt.moe import Kt
from pytest_moeperf.core import machine
from pytest_moeperf.core.units import GIB
from pytest_moeperf.kernels.registry import select
from pytest_moeperf.kernels.spec import Threads
from pytest_moeperf.measure.plan import Planner
from pytest_moeperf.models.presets import PRESETS

NODE = machine.numa_nodes()[0]
PINNING = f"""
import os
from pytest_moeperf.adapters.kt import pool as kt_pool
kt_pool.thread_masks = lambda nodes, counts: [{{max(os.sched_getaffinity(0))}}] * sum(counts)
kt_pool.shared_pool(3, ({NODE}, {NODE}))
for task in kt_pool._tasks():
    if (name := open(f"/proc/self/task/{{task}}/comm").read()).startswith("numa"):
        print("thread", name.split("_")[2], os.sched_getaffinity(task) == {{max(os.sched_getaffinity(0))}})
"""


def test_tiles_are_claimed_only_by_classes_that_have_them_and_only_in_prefill(monkeypatch):
    monkeypatch.setattr(Kt, "build", lambda self: "amx")

    def on_tiles(tokens):
        adapters = [spec.adapter for spec in select(["kt.*"])]
        return {a.name for a in adapters if a().isa(Case(op=a.operation, tokens=tokens), None) == "amx"}

    assert on_tiles(12) == set()
    assert on_tiles(13) == {"kt.AMXBF16", "kt.AMXInt8", "kt.AMXInt4", "kt.AMXInt4_1", "kt.AMXInt4_1KGroup"}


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


# These folders only show which module is chosen, and what is said of a name that it lacks.
OLD_EXTENSION = """
from types import SimpleNamespace as Names
WorkerPoolConfig, CPUInfer = 0, Names(backend_=0)
QuantConfig = Names(bits=0, group_size=0, zero_point=0)
moe = Names(MOEConfig=Names(pool=0, max_len=0), AVX2BF16_MOE=Names(forward_task=0))
__cpu_variant__ = "avx2"
"""


@pytest.mark.parametrize(("order", "module"), [("build wheel", "kt_kernel_ext"), ("wheel build", "kt_kernel")])
def test_a_build_folder_or_a_wheel_is_taken_whichever_comes_first(tmp_path, monkeypatch, order, module):
    for file in ("build/kt_kernel_ext.py", "wheel/kt_kernel/__init__.py"):
        (tmp_path / file).parent.mkdir(parents=True)
        (tmp_path / file).touch()
    monkeypatch.setattr(sys, "path", [str(tmp_path / folder) for folder in order.split()])
    assert library._first_on_the_path() == module


def test_a_release_that_lacks_what_the_adapter_sets_is_unsupported(monkeypatch):
    old = ModuleType("old")
    exec(OLD_EXTENSION, vars(old))
    old.kt_kernel_ext = old
    monkeypatch.setitem(sys.modules, library.MODULE, old)
    reasons = {spec.adapter.operation: spec.adapter().unsupported(Case()) for spec in select(["kt.AVX2BF16"])}
    assert "has no QuantConfig.per_channel" in reasons["layer"]
    assert "has no moe.AVX2BF16_MOE.write_weight_scale_to_buffer_task" in reasons["export"]
