"""The workers, what is loaded in them, and the peaks that they measured."""

import math
import shlex
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from typing import TypeVar

import psutil

from ..core.arithmetic import Arithmetic
from ..core.errors import FailureKind, KernelFailure, NotEmulated, by_machine, headline
from ..core.hardware import why_unusable
from ..core.machine import available_memory, cache_capacity, parallel_runs
from ..core.progress import ProgressLine
from ..core.units import MIB
from ..kernels.local_ids import translates_skipped_ids
from ..kernels.spec import Process
from ..ops import Case
from ..ops.base import USUAL_MAX_TOKENS
from ..worker.devices.base import Peak
from ..worker.fork_server import ForkServer
from ..worker.host import Host, KernelAddress, Library
from ..worker.process import InProcess, Subprocess, Worker
from .input_cache import InputCache
from .job import Job

T = TypeVar("T")
# kt-kernel never frees a layer's weights.
LEAK_LIMIT = 192 * MIB
# kt-kernel's threads spin for 50 ms after a task, and OpenMP's spin for a while too.
SPIN_SECONDS = 0.1
# A cold import can take longer than the time that is allowed for a kernel.
IMPORT_SECONDS = 300


@dataclass(frozen=True)
class _Loaded:
    pid: int | None
    weights_key: object
    how: object
    leak_limit: int = field(default=LEAK_LIMIT, compare=False)


class WorkerPool:
    """Each library has its own worker, so that none inherits another's FPU mode.

    One kernel is loaded at a time, unless several are `together`.
    """

    def __init__(self, progress: ProgressLine | None = None) -> None:
        self.progress = progress or ProgressLine()
        self.inputs = InputCache(self.progress)
        self.always_crowded = False
        """The last repetition waited for free cores in vain, so the next one does not wait."""
        self.most_servers = math.inf
        """Each build has an interpreter with torch in it. Beyond this many, those that have waited longest end."""
        self.retried: list[str] = []
        """A line for each time that the machine stopped a worker."""
        self._servers: dict[Process, ForkServer] = {}
        self._recent: list[Process] = []
        self._workers: dict[tuple[Process, str, int], Worker] = {}
        self._fresh_memory: dict[int | None, int] = {}
        self._libraries: dict[tuple[object, ...], Library | KernelFailure | NotEmulated | str] = {}
        self._peaks: dict[tuple[object, ...], float] = {}
        self._declared: dict[Job, Arithmetic] = {}
        self._on_gpu: Worker | None = None
        """The worker that holds a GPU which admits only one."""
        self._sees_tiles: dict[Process, bool] = {}
        self._loaded: dict[Worker, _Loaded] = {}
        self._together: list[Worker] = []
        self._has_own_weights = False

    def worker(self, job: Job) -> Worker:
        worker = self._worker(job.spec.process, _library_of(job), job.replica, job.spec.adapter.preloads)
        self._make_room_for(job.spec.process.server)
        if job.takes_the_gpu and worker is not self._on_gpu:
            if self._on_gpu:
                self._stop(self._on_gpu)
            self._on_gpu = worker
        return worker

    def _make_room_for(self, process: Process) -> None:
        *others, _ = self._recent = [*(other for other in self._recent if other != process), process]
        for other in others:
            workers = [worker for key, worker in self._workers.items() if key[0].server == other]
            if len(self._recent) > self.most_servers and not set(workers) & set(self._together):
                self._recent.remove(other)
                for worker in workers:
                    self._loaded.pop(worker, None)
                    worker.close()
                self._servers[other].close()

    def with_retry(self, attempt: Callable[[], T]) -> T:
        """What the machine stopped gets a second try, since the OOM killer and its like seldom strike twice."""
        try:
            return attempt()
        except KernelFailure as failure:
            if not by_machine(failure):
                raise
            self.note_retry(failure)
        return attempt()

    def note_retry(self, failure: KernelFailure) -> None:
        self.retried.append(f"{headline(failure)}; that may be the machine's doing, so it was tried again")

    def control_worker(self, process: Process) -> Worker:
        """The controls measure the machine, so no launcher may slow them."""
        return self._worker(replace(process, launcher=()), "", 0)

    def _worker(self, process: Process, library: str, replica: int, preloads: tuple[str, ...] = ()) -> Worker:
        if (key := (process, library, replica)) not in self._workers:
            if process.server not in self._servers:
                self._servers[process.server] = ForkServer(process.server)
            server = self._servers[process.server]
            self._workers[key] = InProcess(process) if process.in_process else Subprocess(process, server, preloads)
        return self._workers[key]

    def as_served(self, job: Job) -> Job:
        """With the variables that its library asked for when it was admitted."""
        library, process = self._libraries.get((job.spec, job.device)), job.spec.process
        if not (isinstance(library, Library) and library.environment) or process.in_process:
            return job
        return replace(job, spec=job.spec.with_process(library_environment=library.environment))

    def with_replicas(self, jobs: Sequence[Job]) -> list[Job]:
        """The jobs, numbered so that no two have the same worker."""
        keys = [(job.spec.process, _library_of(job)) for job in jobs]
        return [replace(job, replica=keys[:place].count(keys[place])) for place, job in enumerate(jobs)]

    @contextmanager
    def together(self, jobs: Sequence[Job]) -> Iterator[None]:
        """These jobs stay loaded side by side, with their inputs. All else is let go."""
        self._together = []
        for job in jobs:
            self._together.append(self.worker(job))
        try:
            self.close_replicas()
            for worker in self._loaded.keys() - self._together:
                self._stop(worker)
            with self.inputs.pinned(job.case for job in jobs):
                yield
        finally:
            for worker in self._together:
                worker.thaw()
            self._together = []

    def close_replicas(self) -> None:
        for (_, _, replica), worker in self._workers.items():
            if replica and worker not in self._together:
                self._loaded.pop(worker, None)
                worker.close()

    def library(self, job: Job) -> Library | str:
        """Returns what is missing, if the library cannot run here."""
        if (key := (job.spec, job.device)) not in self._libraries:
            worker = self.worker(job)
            try:
                self._libraries[key] = worker.call_within(IMPORT_SECONDS, Host.library, _address(job))
            except NotEmulated as gap:
                self._libraries[key] = gap
            except KernelFailure as failure:
                if by_machine(failure):
                    raise
                self._libraries[key] = KernelFailure(f"{failure}\n{worker.take_output()}".rstrip())
        if isinstance(library := self._libraries[key], KernelFailure):
            raise KernelFailure(f"{job.spec.name} is installed but cannot be used: {library}", FailureKind.UNUSABLE)
        if isinstance(library, NotEmulated):
            raise NotEmulated(str(library))
        return library

    def lacks_library(self, job: Job) -> bool:
        """An emulator that lacks a tool does not count, since its cases apply."""
        try:
            return isinstance(self.library(job), str)
        except NotEmulated:
            return False

    def usable_library(self, job: Job) -> Library:
        """For a job that has been admitted."""
        if isinstance(library := self.library(job), str):
            raise KernelFailure(library, FailureKind.UNUSABLE)
        return library

    def emulated(self, job: Job) -> str:
        """The hardware that the worker has and the machine lacks, from our emulators or from a launcher's."""
        process = job.spec.process
        if process.emulated or not process.launcher or not why_unusable("amx"):
            return process.emulated
        if process not in self._sees_tiles:
            self._sees_tiles[process] = self.worker(job).call(Host.sees_tiles)
        return "amx" if self._sees_tiles[process] else ""

    def why_unsupported(self, job: Job) -> str | None:
        return self.worker(job).call(Host.unsupported, _address(job), job.case)

    def tuned_configs(self, job: Job, token_counts: Sequence[int]) -> list[str]:
        return self.worker(job).call(Host.tuned_configs, _address(job), job.case, token_counts)

    def arithmetic(self, job: Job) -> Arithmetic:
        """Another build has its own copy of the adapter, which may declare something else."""
        if (process := job.spec.process).python == Process.python and not (process.folder or process.build):
            return job.spec.adapter.arithmetic_for(job.case)
        if job not in self._declared:
            self._declared[job] = self.worker(job).call(Host.arithmetic, _address(job), job.case)
        return self._declared[job]

    def room(self) -> int:
        """The memory that a job could have: what we hold already, and our share of what is free."""
        ours = max(psutil.Process().memory_info().rss, self.inputs.size())
        ours += sum(worker.private_memory() for worker in self._workers.values())
        return ours + available_memory() // parallel_runs()

    def load_in_steps(self, job: Job, tokens: int = 0) -> Iterator[None]:
        """Load the kernel unless it is loaded already, with a pause after each copy of the layer."""
        worker, case, max_tokens = self.worker(job), job.case, max(job.case.tokens, tokens, USUAL_MAX_TOKENS)
        translates = translates_skipped_ids(job.spec.adapter, case)
        conditions = (case.neighbour, case.reloaded, case.fence, case.dirty, case.switch, translates)
        how = (job.spec, job.device, case.plan.layers, max_tokens, conditions)
        if self._loaded.get(worker) == _Loaded(worker.pid, case.weights_key, how):
            return
        for other in [worker, *self._loaded.keys() - self._together]:
            self._unload(other)
        weights = self.inputs.weights(case)
        self.progress(f"loading {job.spec.name}")
        if worker.pid not in self._fresh_memory:
            worker.call_within(IMPORT_SECONDS, Host.library, _address(job))
            self._fresh_memory[worker.pid] = worker.private_memory()
        worker.call(Host.load, _address(job), weights, case, max_tokens)
        for _ in range(1, case.plan.layers):
            yield
            worker.call(Host.load_copy, max_tokens, job.kernel_memory.keeps_source)
        worker.call(Host.check_weights)
        # CUDA loads each kernel's code on first use and keeps it, which is no leak.
        self._loaded[worker] = _Loaded(worker.pid, case.weights_key, how, LEAK_LIMIT + job.device.overhead)

    def release_for(self, case: Case) -> None:
        """Free what belongs to other weights, before the case's own are made."""
        for worker in self._loaded.keys() - self._together:
            if self._loaded[worker].weights_key != case.weights_key:
                self._unload(worker)

    def override_inputs(self, case: Case, weights: object, batch: object = None) -> None:
        """Until `restore_inputs`, the case has a test's own weights, and its batch if one is given."""
        if weights is not self.inputs.weights(case):
            self._unload_all()
            self._has_own_weights = True
        self.inputs.override(case, weights, batch)

    def restore_inputs(self) -> None:
        if self._has_own_weights:
            self._unload_all()
        self._has_own_weights = False
        self.inputs.restore()

    def _unload_all(self) -> None:
        for worker in list(self._loaded):
            self._unload(worker)

    def restart(self, job: Job) -> None:
        self._stop(worker := self.worker(job))
        if isinstance(worker, InProcess):
            # Without a process of its own, the kernel could have written to the weights that tests share.
            self.inputs.forget(job.case)

    def peak(self, job: Job, kind: Peak) -> float:
        if (key := (job.spec.process.threads, job.spec.process.launcher, job.device, kind)) not in self._peaks:
            self._unload(worker := self.worker(job))
            self.progress(f"measuring this machine's {kind} peak")
            time.sleep(SPIN_SECONDS)
            self._peaks[key] = worker.call(Host.peak, job.device.name, kind, cache_capacity())
        return self._peaks[key]

    def _stop(self, worker: Worker) -> None:
        self._loaded.pop(worker, None)
        worker.stop()

    def _unload(self, worker: Worker) -> None:
        if (loaded := self._loaded.pop(worker, None)) is None:
            return
        try:
            worker.call(Host.unload)
        except KernelFailure:
            # The kernel's test is over, and the next test is not to blame.
            worker.stop()
        if worker.private_memory() > self._fresh_memory.get(worker.pid, 0) + loaded.leak_limit:
            worker.stop()

    def take_output(self) -> str:
        return "".join(worker.take_output() for worker in self._workers.values())

    def launchers(self) -> Iterator[tuple[str, int, str]]:
        """Each launcher, its exit status and the end of what it printed. Most report only once the pool is closed."""
        for process, server in self._servers.items():
            if process.launcher:
                yield shlex.join(process.launcher), server.status, server.log.since(0).strip()

    def stop_workers(self) -> None:
        """Their fork servers stay, so they soon start again."""
        self._loaded.clear()
        for worker in self._workers.values():
            worker.close()

    def close(self) -> None:
        self.stop_workers()
        for server in self._servers.values():
            server.close()


def _library_of(job: Job) -> str:
    """A process can be told of only one emulated GPU."""
    gpu = job.spec.emulated_card
    return job.spec.library + (gpu.name if gpu else "")


def _address(job: Job) -> KernelAddress:
    return KernelAddress.of(job.spec, job.device)
