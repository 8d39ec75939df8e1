"""The workers, what is loaded in them, and the peaks that they measured."""

import os
import sys
import time
from dataclasses import dataclass
from fnmatch import fnmatchcase
from pathlib import Path

import psutil

from ..cases.case import Case
from ..errors import KernelFailure
from ..kernels.base import device_of
from ..kernels.registry import Adapter
from ..machine import available_memory, last_level_cache
from ..ops.base import Progress
from ..units import MIB, show_size
from ..worker.host import AdapterPath, Library, Threads
from ..worker.process import InProcess, Worker
from .plan import Job
from .stocks import Stocks

# kt-kernel never frees a layer's weights.
LEAK_LIMIT = 192 * MIB
# kt-kernel's threads spin for 50 ms after a task, and OpenMP's for a while too.
SPIN_SECONDS = 0.1


@dataclass(frozen=True)
class WorkerOptions:
    threads: Threads
    timeout: float
    in_process: bool = False
    pythons: tuple[tuple[str, str], ...] = ()
    """Pairs of a glob over kernel names and an interpreter. The last match counts."""
    folder: Path | None = None
    """A worktree to run in."""

    def python_for(self, kernel: str) -> str:
        return next((path for glob, path in reversed(self.pythons) if fnmatchcase(kernel, glob)), sys.executable)


@dataclass(frozen=True)
class _Loaded:
    worker: Worker | InProcess
    pid: int | None
    weights_key: object
    how: object


class Lab:
    """One kernel is loaded at a time. Each library has its own worker, so none inherits another's FPU mode."""

    def __init__(self, options: WorkerOptions, stocks: Stocks, progress: Progress) -> None:
        self.options = options
        self.stocks = stocks
        self.progress = progress
        self._workers: dict[tuple[str, str], Worker | InProcess] = {}
        self._fresh_memory: dict[int | None, int] = {}
        self._libraries: dict[Adapter, Library | KernelFailure | str] = {}
        self._peaks: dict[tuple[str, str, str], float] = {}
        self._loaded: _Loaded | None = None

    def worker(self, adapter: Adapter) -> Worker | InProcess:
        key = python, _ = self.options.python_for(adapter.name), adapter.name.partition(".")[0]
        if key not in self._workers:
            threads, timeout, folder = self.options.threads, self.options.timeout, self.options.folder
            self._workers[key] = (
                InProcess(threads) if self.options.in_process else Worker(python, threads, timeout, folder)
            )
        return self._workers[key]

    def library(self, adapter: Adapter) -> Library | str:
        """What is missing, if the library cannot run here."""
        if adapter not in self._libraries:
            worker = self.worker(adapter)
            try:
                # A cold import can take longer than the time allowed for a kernel.
                self._libraries[adapter] = worker.ask(
                    "library", AdapterPath.of(adapter), timeout=max(self.options.timeout, 300)
                )
            except KernelFailure as failure:
                self._libraries[adapter] = KernelFailure(f"{failure}\n{worker.take_output()}".rstrip())
        found = self._libraries[adapter]
        if isinstance(found, KernelFailure):
            raise KernelFailure(f"{adapter.name} is installed but cannot be used: {found}")
        return found

    def short_of_memory(self, job: Job) -> str | None:
        library = self.library(job.adapter) if job.adapter else None
        if isinstance(library, Library) and library.gpu and job.device_memory > library.gpu.free_memory:
            return (
                f"needs {show_size(job.device_memory)} on the GPU, which has {show_size(library.gpu.free_memory)} free"
            )
        own = psutil.Process().memory_info().rss - self.stocks.size()
        ours = max(own, 0) + self.stocks.size() + sum(worker.private_memory() for worker in self._workers.values())
        room = ours + available_memory() // int(os.environ.get("PYTEST_XDIST_WORKER_COUNT", "1"))
        return (
            f"needs {show_size(job.memory)}, and this machine has {show_size(room)} free" if job.memory > room else None
        )

    def load(self, adapter: Adapter, case: Case, max_tokens: int) -> None:
        worker = self.worker(adapter)
        how = (adapter, case.layers, case.neighbour, max_tokens)
        if self._loaded != _Loaded(worker, worker.pid, case.weights_key, how):
            self.unload()
            weights = self.stocks.weights(case)
            self.progress(f"loading {adapter.name}")
            if worker.pid not in self._fresh_memory:
                worker.ask("library", AdapterPath.of(adapter))
                self._fresh_memory[worker.pid] = worker.private_memory()
            keeps_source = adapter.memory(case, 0).keeps_source
            worker.ask("load", AdapterPath.of(adapter), weights, case, max_tokens, keeps_source)
            self._loaded = _Loaded(worker, worker.pid, case.weights_key, how)

    def unload(self) -> None:
        if self._loaded is None:
            return
        worker, self._loaded = self._loaded.worker, None
        try:
            worker.ask("unload")
        except KernelFailure:
            # Its test is over, and the next one is not to blame.
            worker.replace()
        if worker.private_memory() > self._fresh_memory.get(worker.pid, 0) + LEAK_LIMIT:
            worker.replace()

    def release_for(self, case: Case) -> None:
        """Free what belongs to other weights, before the case's own are made."""
        if self._loaded and self._loaded.weights_key != case.weights_key:
            self.unload()

    def distrust(self, adapter: Adapter, case: Case) -> None:
        """After a failure, anything in the worker may be corrupt."""
        self._loaded = None
        self.worker(adapter).replace()
        if self.options.in_process:
            self.stocks.forget(case)

    def renew(self, adapter: Adapter, supervisor: bool) -> None:
        self._loaded, worker = None, self.worker(adapter)
        worker.replace()
        if supervisor:
            worker.close()
            worker.warm_up()

    def peak(self, adapter: Adapter, kind: str) -> float:
        key = self.options.python_for(adapter.name), device_of(adapter), kind
        if key not in self._peaks:
            self.unload()
            self.progress(f"measuring this machine's {kind} peak")
            self.settle()
            self._peaks[key] = self.worker(adapter).ask("peak", kind, last_level_cache(), device_of(adapter))
        return self._peaks[key]

    def settle(self) -> None:
        """Wait until no thread of ours is spinning."""
        time.sleep(SPIN_SECONDS)

    def take_output(self) -> str:
        return "".join(worker.take_output() for worker in self._workers.values())

    def close(self) -> None:
        self._loaded = None
        for worker in self._workers.values():
            worker.close()
