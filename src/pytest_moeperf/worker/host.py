"""Loads, runs and times kernels. It lives in the worker, or in pytest itself under --moe-in-process."""

import sys
from dataclasses import dataclass
from importlib import import_module
from pathlib import Path
from time import perf_counter
from typing import Any

import torch
from torch import Tensor

from ..cases.case import Case
from ..errors import KernelFailure
from ..hardware import request_amx_permission
from ..kernels.base import Call, Kernel
from . import peaks, timers
from .guards import Guarded, GuardedBatch, WeightWatch
from .trees import map_tensors


@dataclass(frozen=True)
class Threads:
    count: int
    interop: int
    numa_nodes: tuple[int, ...]


@dataclass(frozen=True)
class AdapterPath:
    module: str
    name: str
    root: str
    """The folder that the module is imported from, for an interpreter that does not have it installed."""

    @classmethod
    def of(cls, adapter: type[Kernel]) -> "AdapterPath":
        file = Path(sys.modules[adapter.__module__].__file__ or "")
        depth = adapter.__module__.count(".") + (file.name == "__init__.py")
        return cls(adapter.__module__, adapter.__name__, str(file.absolute().parents[depth]))

    def resolve(self) -> type[Kernel]:
        if self.module.partition(".")[0] not in sys.modules and self.root not in sys.path:
            sys.path.append(self.root)
        adapter: type[Kernel] = getattr(import_module(self.module), self.name)
        return adapter


@dataclass(frozen=True)
class Library:
    version: str
    build: str
    torch_version: str


class Host:
    _kernels: list[Kernel]
    _neighbour: Kernel | None
    _sources: list[object]
    _watch: WeightWatch | None
    _batches: list[GuardedBatch]
    _calls: list[Call]
    _neighbour_calls: list[Call]

    def __init__(self, threads: Threads) -> None:
        self._threads = threads
        self.unload()

    def prepare_process(self) -> None:
        request_amx_permission()
        torch.set_num_threads(self._threads.count)
        torch.set_num_interop_threads(self._threads.interop)

    def library(self, path: AdapterPath) -> Library | None:
        """None if the library is not installed. One that is installed but broken raises."""
        required = path.resolve().requires
        try:
            if required:
                import_module(required)
        except ModuleNotFoundError as error:
            if f"{required}.".startswith(f"{error.name}."):
                return None
            raise
        kernel = self._instance(path, 0)
        return Library(str(kernel.version()), str(kernel.build()), str(torch.__version__))

    def unsupported(self, path: AdapterPath, case: Case) -> str | None:
        return self._instance(path, case.tokens).unsupported(case) or None

    def load(self, path: AdapterPath, weights: Any, case: Case, max_tokens: int, keeps_source: bool) -> None:
        self.unload()
        self._watch = WeightWatch(weights)
        for layer in range(case.layers):
            own = map_tensors(weights, lambda _, tensor: tensor.clone()) if layer and keeps_source else weights
            self._kernels.append(self._load_one(path, own, max_tokens))
        if case.neighbour:
            rolled = map_tensors(weights, lambda name, tensor: tensor if "map" in name else tensor.roll(1, 0))
            self._neighbour = self._load_one(path, rolled, max_tokens)
        self._watch.check()

    def bind(self, batches: list[Any]) -> None:
        """Calls rotate over the layers first, then over the batches."""
        shared: dict[int, Guarded] = {}
        self._batches = [GuardedBatch(batch, "cpu", shared) for batch in batches]
        self._calls = [_bound(kernel, each.batch) for each in self._batches for kernel in self._kernels]
        self._neighbour_calls = [_bound(self._neighbour, each.batch) for each in self._batches if self._neighbour]
        self._next = 0

    def run(self, layer: int, draw: int, case: Case) -> tuple[Any, str]:
        """One call's output and instruction set. Fails if the call touched anything else."""
        guarded = self._batches[draw]
        if self._neighbour_calls:
            self._neighbour_calls[draw]()
        guarded.poison_outputs()
        call, results = self._calls[draw * len(self._kernels) + layer], []
        # An adapter that watches a call to learn its instruction set watches this one.
        isa = self._kernels[layer].isa(case, lambda: results.append(call()))
        result = results[-1] if results else call()
        guarded.check()
        return checked_output(result, guarded.batch.out), str(isa)

    def check_weights(self) -> None:
        assert self._watch is not None
        self._watch.check()

    def sample(self, seconds: float, most: int, disable_gc: bool) -> tuple[list[float], float]:
        """Time at least one call, going on with the rotation from where it stopped. Also gives the time spent."""
        start = perf_counter()
        samples = timers.on_host(self._calls, self._next, seconds, most, disable_gc)
        self._next = (self._next + len(samples)) % len(self._calls)
        return samples, perf_counter() - start

    def peak(self, kind: str, cache: int) -> float:
        return peaks.measure(kind, cache)

    def unload(self) -> None:
        self._calls, self._neighbour_calls, self._batches, self._kernels, self._sources = [], [], [], [], []
        self._neighbour = self._watch = None

    def _instance(self, path: AdapterPath, max_tokens: int) -> Kernel:
        kernel = path.resolve()()
        kernel.threads, kernel.numa_nodes, kernel.max_tokens = self._threads.count, self._threads.numa_nodes, max_tokens
        return kernel

    def _load_one(self, path: AdapterPath, weights: Any, max_tokens: int) -> Kernel:
        # An adapter may keep bare addresses.
        self._sources.append(weights)
        kernel = self._instance(path, max_tokens)
        kernel.load(weights)
        return kernel


def _bound(kernel: Kernel, batch: Any) -> Call:
    call: object = kernel.bind(batch)
    if not callable(call):
        raise KernelFailure(f"bind() must return the call to make, such as `lambda: ...`, not a {type(call).__name__}")
    return call


def checked_output(result: object, out: Any) -> Any:
    """A copy of what a call returned, or else of what it filled."""
    if isinstance(result, Tensor) and isinstance(out, Tensor):
        if (result.shape, result.dtype) != (out.shape, out.dtype):
            raise KernelFailure(
                f"the call returned {result.dtype} {list(result.shape)}; it must return {out.dtype} {list(out.shape)}, "
                "or fill batch.out and return None"
            )
        out = result
    return map_tensors(out, lambda _, tensor: tensor.detach().to("cpu", copy=True))
