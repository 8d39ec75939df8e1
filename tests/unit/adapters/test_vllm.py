"""The process in which vLLM serves a kernel."""

import os
from contextlib import closing

import pytest

from pytest_moeperf import Case, Model, cores_of
from pytest_moeperf.adapters.torch.layer import Int4
from pytest_moeperf.adapters.vllm import library
from pytest_moeperf.core.errors import BadInput
from pytest_moeperf.core.machine import allowed_cpus, numa_nodes
from pytest_moeperf.kernels.spec import KernelSpec, Process, Threads
from pytest_moeperf.measure.checks import check
from pytest_moeperf.measure.job import Job
from pytest_moeperf.measure.measurement import admitted, measure
from pytest_moeperf.measure.pool import WorkerPool
from pytest_moeperf.measure.settings import Settings
from pytest_moeperf.measure.timing import Limits
from pytest_moeperf.stats.rules import Once


class Served(library.ServedByVllm, Int4):
    name = "mine.served"

    def isa(self, case, call):
        return str(sorted(os.sched_getaffinity(0)))


def test_it_is_pinned_while_it_is_timed_and_free_in_an_accuracy_test(monkeypatch):
    monkeypatch.setattr(WorkerPool, "peak", lambda *_: 1e12)
    spec = KernelSpec(Served, process=Process(Threads(numa_nodes=(node := numa_nodes()[0],))))
    job, settings = Job(Case(model=Model(2, 1, 128, 128), format="int4", layers=1, draws=1), spec), Settings([spec])
    with closing(WorkerPool()) as pool:
        row = measure(admitted([job], settings, pool), Once(), Limits(0), settings, pool).results[0].timing.row
        assert (row.isa, row.environment["OMP_PLACES"]) == (str(cores_of(node)[:1]), f"{{{cores_of(node)[0]}}}")
        assert check(job, pool).isas == {str(allowed_cpus())}


@pytest.mark.parametrize("given", [None, {"A=B": "1"}, {1: "1"}, {"A": None}, {"A": "\0"}])
def test_variables_that_no_process_can_have_are_refused(in_process, monkeypatch, given):
    monkeypatch.setattr(Served, "server_environment", lambda _: given)
    with closing(WorkerPool()) as pool, pytest.raises(BadInput, match=r"server_environment.* must be a dict"):
        pool.library(Job(Case(format="int4"), KernelSpec(Served)))


@pytest.mark.parametrize(
    ("threads", "nodes", "places"), [(3, (0,), "{0},{2},{4}"), (3, (0, 1), "{0},{8},{2}"), (4, (0, 0), None)]
)
def test_threads_get_a_core_each_on_the_nodes_in_turn(monkeypatch, threads, nodes, places):
    monkeypatch.setattr(library, "cores_of", {0: [0, 2, 4], 1: [8, 10]}.get)
    kernel = Served()
    kernel.threads, kernel.numa_nodes = threads, nodes
    assert kernel.server_environment().get("OMP_PLACES") == places


@pytest.mark.parametrize("own", ["", "libtcmalloc.so.4:libiomp5.so"])
def test_the_wheels_tcmalloc_is_preloaded_unless_the_user_has_one(monkeypatch, tmp_path, own):
    (bundled := tmp_path / "libs/libtcmalloc_minimal.so.4").parent.mkdir()
    bundled.touch()
    monkeypatch.setattr(library, "_folder", lambda: tmp_path)
    monkeypatch.setenv("LD_PRELOAD", own)
    kernel = Served()
    kernel.threads, kernel.numa_nodes = 1, (0,)
    preloaded = kernel.server_environment()["LD_PRELOAD"]
    assert preloaded == own if own else preloaded.split(":")[0] == str(bundled)
