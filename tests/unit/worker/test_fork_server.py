"""What a new worker is given by its spec."""

from contextlib import closing

import psutil
from misbehaving_kernels import NamesItsImports, Preloads, Tells

from pytest_moeperf import Case
from pytest_moeperf.kernels.registry import select
from pytest_moeperf.kernels.spec import KernelSpec
from pytest_moeperf.measure.job import Job
from pytest_moeperf.measure.pool import WorkerPool
from pytest_moeperf.worker.devices import DEVICES
from pytest_moeperf.worker.fork_server import ForkServer
from pytest_moeperf.worker.host import Host, KernelAddress
from pytest_moeperf.worker.process import Subprocess


def version_of(spec, server):
    with closing(Subprocess(server.process, server, spec.adapter.preloads)) as worker:
        return worker.call(Host.library, KernelAddress.of(spec, DEVICES["cpu"])).version


def test_a_worker_has_its_parameters_launcher_and_environment_and_no_other_workers_preloads():
    spec = KernelSpec(Tells).with_parameters(word="tuned")
    spec = spec.with_process(launcher=("env", "FIRST=launched"), environment=(("SECOND", "set"),))
    with closing(ForkServer(spec.process)) as server:
        assert version_of(spec, server) == "tuned launched set"
        # Reading the CPU's flags imports no library either.
        assert [version_of(KernelSpec(each), server) for each in (Preloads, NamesItsImports)] == ["wave", ""]


def test_a_pool_keeps_only_so_many_interpreters():
    spec = select(["torch.int4"])[0]
    with closing(WorkerPool()) as pool:
        pool.most_servers, before = 2, set(psutil.Process().children())
        for name in "abcd":
            pool.worker(Job(Case(), spec.with_process(environment=(("BUILD", name),)))).warm_up()
        assert sorted(each.environ()["BUILD"] for each in set(psutil.Process().children()) - before) == ["c", "d"]
