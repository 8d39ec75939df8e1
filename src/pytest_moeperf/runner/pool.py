"""The workers, what is loaded in them, and the peaks that they measured."""

import shlex
import time
from collections.abc import Iterator
from dataclasses import dataclass, field, replace

import psutil

from ..arithmetic import Arithmetic
from ..errors import KernelFailure
from ..hardware import why_unusable
from ..kernels.spec import Process
from ..machine import available_memory, cache_capacity, parallel_runs
from ..ops import Case
from ..progress import ProgressLine
from ..units import MIB
from ..worker.devices.base import Peak
from ..worker.fork_server import ForkServer
from ..worker.host import Host, KernelAddress, Library
from ..worker.process import InProcess, Subprocess, Worker
from .input_cache import InputCache
from .job import Job

# kt-kernel never frees a layer's weights.
LEAK_LIMIT = 192 * MIB
# kt-kernel's threads spin for 50 ms after a task, and OpenMP's spin for a while too.
SPIN_SECONDS = 0.1
# A cold import can take longer than the time that is allowed for a kernel.
IMPORT_SECONDS = 300


@dataclass(frozen=True)
class _Loaded:
    worker: Worker
    pid: int | None
    weights_key: object
    how: object
    leak_limit: int = field(default=LEAK_LIMIT, compare=False)


class WorkerPool:
    """Each library has its own worker, so that none inherits another's FPU mode.

    A seat holds one loaded kernel at a time. Kernels that take turns have different seats, and so different workers.
    """

    def __init__(self, progress: ProgressLine | None = None) -> None:
        self.progress = progress or ProgressLine()
        self.inputs = InputCache(self.progress)
        self.always_crowded = False
        """The last heat waited for free cores in vain, so the next one does not wait."""
        self._servers: dict[Process, ForkServer] = {}
        self._workers: dict[tuple[Process, str, int], Worker] = {}
        self._fresh_memory: dict[int | None, int] = {}
        self._libraries: dict[tuple[object, ...], Library | KernelFailure | str] = {}
        self._peaks: dict[tuple[object, ...], float] = {}
        self._declared: dict[Job, Arithmetic] = {}
        self._on_card: Worker | None = None
        """The worker that holds a card which admits only one."""
        self._sees_tiles: dict[Process, bool] = {}
        self._loaded: dict[int, _Loaded] = {}

    def worker(self, job: Job, seat: int = 0) -> Worker:
        assert job.spec is not None
        worker = self._worker(job.spec.process, job.spec.library, seat, job.spec.adapter.preloads)
        if job.takes_the_card and worker is not self._on_card:
            self._loaded = {place: each for place, each in self._loaded.items() if each.worker is not self._on_card}
            if self._on_card:
                self._on_card.stop()
            self._on_card = worker
        return worker

    def control_worker(self, process: Process) -> Worker:
        """The controls measure the machine, so no launcher may slow them."""
        return self._worker(replace(process, launcher=()), "", 0)

    def _worker(self, process: Process, library: str, seat: int, preloads: tuple[str, ...] = ()) -> Worker:
        if (key := (process, library, seat)) not in self._workers:
            if process not in self._servers:
                self._servers[process] = ForkServer(process)
            server = self._servers[process]
            self._workers[key] = InProcess(process) if process.in_process else Subprocess(server, preloads)
        return self._workers[key]

    def library(self, job: Job, seat: int = 0) -> Library | str:
        """Returns what is missing, if the library cannot run here."""
        assert job.spec is not None
        if (key := (job.spec, job.device)) not in self._libraries:
            worker = self.worker(job, seat)
            try:
                self._libraries[key] = worker.call_within(IMPORT_SECONDS, Host.library, _address(job))
            except KernelFailure as failure:
                self._libraries[key] = KernelFailure(f"{failure}\n{worker.take_output()}".rstrip())
        if isinstance(found := self._libraries[key], KernelFailure):
            raise KernelFailure(f"{job.spec.name} is installed but cannot be used: {found}")
        return found

    def emulates_tiles(self, job: Job, seat: int = 0) -> bool:
        """Whether the worker has tiles that the CPU lacks, from our emulator or from a launcher's."""
        assert job.spec is not None
        process = job.spec.process
        if process.emulated or not process.launcher or not why_unusable("amx"):
            return process.emulated
        if process not in self._sees_tiles:
            self._sees_tiles[process] = self.worker(job, seat).call(Host.sees_tiles)
        return self._sees_tiles[process]

    def why_unsupported(self, job: Job, seat: int) -> str | None:
        return self.worker(job, seat).call(Host.unsupported, _address(job), job.case)

    def arithmetic(self, job: Job, seat: int) -> Arithmetic:
        """Another build has its own copy of the adapter, which may declare something else."""
        assert job.spec is not None
        if job.spec.process.python == Process.python and job.spec.process.folder is None:
            return job.spec.adapter.arithmetic_for(job.case)
        if job not in self._declared:
            self._declared[job] = self.worker(job, seat).call(Host.arithmetic, _address(job), job.case)
        return self._declared[job]

    def room(self) -> int:
        """The memory that a job could have: what we hold already, and our share of what is free."""
        ours = max(psutil.Process().memory_info().rss, self.inputs.size())
        ours += sum(worker.private_memory() for worker in self._workers.values())
        return ours + available_memory() // parallel_runs()

    def load_in_steps(self, job: Job, seat: int, max_tokens: int) -> Iterator[None]:
        """Load the kernel unless it is loaded already, with a pause after each copy of the layer."""
        worker, case = self.worker(job, seat), job.case
        how = (job.spec, job.device, case.plan.layers, case.neighbour, case.reloaded, max_tokens)
        if self._loaded.get(seat) == _Loaded(worker, worker.pid, case.weights_key, how):
            return
        self.unload(seat)
        weights = self.inputs.weights(case)
        self.progress(f"loading {job.spec.name if job.spec else ''}")
        if worker.pid not in self._fresh_memory:
            worker.call_within(IMPORT_SECONDS, Host.library, _address(job))
            self._fresh_memory[worker.pid] = worker.private_memory()
        worker.call(Host.load, _address(job), weights, case, max_tokens)
        for _ in range(1, case.plan.layers):
            yield
            worker.call(Host.load_copy, max_tokens, job.kernel_memory.keeps_source)
        worker.call(Host.check_weights)
        # CUDA loads each kernel's code on first use and keeps it, which is no leak.
        leak_limit = LEAK_LIMIT + job.device.overhead
        self._loaded[seat] = _Loaded(worker, worker.pid, case.weights_key, how, leak_limit)

    def unload(self, seat: int) -> None:
        if (loaded := self._loaded.pop(seat, None)) is None:
            return
        try:
            loaded.worker.call(Host.unload)
        except KernelFailure:
            # The kernel's test is over, and the next test is not to blame.
            loaded.worker.stop()
        if loaded.worker.private_memory() > self._fresh_memory.get(loaded.worker.pid, 0) + loaded.leak_limit:
            loaded.worker.stop()

    def release_for(self, case: Case, seat: int = 0) -> None:
        """Free what belongs to other weights, before the case's own are made."""
        if seat in self._loaded and self._loaded[seat].weights_key != case.weights_key:
            self.unload(seat)

    def vacate(self, first_seat: int = 0) -> None:
        """End the workers in this seat and the later ones, and so free all that they hold."""
        for (_, library, seat), worker in self._workers.items():
            if library and seat >= first_seat:
                self._loaded.pop(seat, None)
                worker.close()

    def restart_worker(self, job: Job, seat: int) -> None:
        self._loaded.pop(seat, None)
        (worker := self.worker(job, seat)).stop()
        if isinstance(worker, InProcess):
            # Without a process of its own, the kernel could have written to the weights that tests share.
            self.inputs.forget(job.case)

    def peak(self, job: Job, seat: int, kind: Peak) -> float:
        assert job.spec is not None
        if (key := (job.spec.process.threads, job.spec.process.launcher, job.device, kind)) not in self._peaks:
            self.unload(seat)
            self.progress(f"measuring this machine's {kind} peak")
            time.sleep(SPIN_SECONDS)
            self._peaks[key] = self.worker(job, seat).call(Host.peak, job.device.name, kind, cache_capacity())
        return self._peaks[key]

    def take_output(self) -> str:
        return "".join(worker.take_output() for worker in self._workers.values())

    def launchers(self) -> Iterator[tuple[str, int, str]]:
        """Each launcher, its exit status and the end of what it printed. Most report only once the pool is closed."""
        for process, server in self._servers.items():
            if process.launcher:
                yield shlex.join(process.launcher), server.status, server.log.since(0).strip()

    def close(self) -> None:
        self._loaded.clear()
        for worker in self._workers.values():
            worker.close()
        for server in self._servers.values():
            server.close()


def _address(job: Job) -> KernelAddress:
    assert job.spec is not None
    return KernelAddress.of(job.spec, job.device)
