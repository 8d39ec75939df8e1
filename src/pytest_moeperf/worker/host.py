"""Loads, runs and times kernels. It lives in the worker, or in pytest itself under --moe-in-process."""

import os
import sys
from dataclasses import dataclass
from importlib import import_module
from importlib.util import find_spec
from pathlib import Path
from time import perf_counter
from typing import Any

import torch
from torch import Tensor

from ..cases.case import Case
from ..errors import KernelFailure
from ..hardware import request_amx_permission
from ..kernels.base import Call, Kernel, device_of
from . import peaks, timers
from .device import DeviceTimer
from .guards import Guarded, GuardedBatch, WeightWatch, poison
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
        if (top := self.module.partition(".")[0]) not in sys.modules and find_spec(top) is None:
            sys.path.append(self.root)
        adapter: type[Kernel] = getattr(import_module(self.module), self.name)
        return adapter


@dataclass(frozen=True)
class Card:
    name: str
    uuid: str
    free_memory: int


@dataclass(frozen=True)
class Library:
    version: str
    build: str
    torch_version: str
    gpu: "Card | None" = None
    files: tuple[str, ...] = ()
    """Where the adapter and its library were imported from."""


class Host:
    _kernels: list[Kernel]
    _neighbour: Kernel | None
    _sources: list[object]
    _watch: WeightWatch | None
    _batches: list[GuardedBatch]
    _device_timer: DeviceTimer | None
    _calls: list[Call]
    _neighbour_calls: list[Call]

    def __init__(self, threads: Threads) -> None:
        self._threads = threads
        self.unload()

    def prepare_process(self) -> None:
        request_amx_permission()
        torch.set_num_threads(self._threads.count)
        torch.set_num_interop_threads(self._threads.interop)

    def library(self, path: AdapterPath) -> Library | str:
        """What is missing, if the library cannot run here. One that is installed but broken raises."""
        adapter = path.resolve()
        required, card = adapter.requires, None
        if device_of(adapter) == "cuda":
            if not torch.cuda.is_available():
                return f"torch {torch.__version__} cannot use the GPU; give --moe-python an interpreter whose torch can"
            properties = torch.cuda.get_device_properties(0)
            card = Card(
                properties.name, f"GPU-{properties.uuid}", torch.cuda.mem_get_info()[0] + torch.cuda.memory_reserved()
            )
        try:
            if required:
                import_module(required)
        except ModuleNotFoundError as error:
            if f"{required}.".startswith(f"{error.name}."):
                return f"{required} is not installed" + (f"; get it with: {adapter.install}" if adapter.install else "")
            raise
        kernel = self._instance(path, 0)
        modules = (sys.modules[name] for name in (path.module, required) if name)
        files = tuple(os.path.realpath(getattr(module, "__file__", None) or "") for module in modules)
        return Library(str(kernel.version()), str(kernel.build()), str(torch.__version__), card, files)

    def unsupported(self, path: AdapterPath, case: Case) -> str | None:
        return self._instance(path, case.tokens).unsupported(case) or None

    def load(self, path: AdapterPath, weights: Any, case: Case, max_tokens: int, keeps_source: bool) -> None:
        self.unload()
        self._watch, self._device = WeightWatch(weights), device_of(path.resolve())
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
        self._calls, self._neighbour_calls, self._batches, self._device_timer = [], [], [], None
        self._batches = [GuardedBatch(batch, self._device, shared) for batch in batches]
        self._calls = [_bound(kernel, each.batch) for each in self._batches for kernel in self._kernels]
        self._neighbour_calls = [_bound(self._neighbour, each.batch) for each in self._batches if self._neighbour]
        self._next, self._returned = 0, False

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
        if isinstance(result, Tensor) and result.is_cuda and self._device != "cuda":
            raise KernelFailure('the host\'s clock cannot time a GPU; write an adapter with hardware = Needs("cuda")')
        if isinstance(result, Tensor) and not guarded.holds(result) and not self._returned:
            # A call that only hands back what `bind` computed would be timed doing nothing.
            self._returned = True
            with torch.inference_mode():
                poison(result)
            result = call()
        if self._device == "cuda":
            # A fault shows only now.
            torch.cuda.synchronize()
        guarded.check()
        return checked_output(result, guarded.batch), str(isa)

    def check_weights(self) -> None:
        assert self._watch is not None
        self._watch.check()

    def sample(self, seconds: float, most: int, disable_gc: bool, cold: bool) -> tuple[list[float], float]:
        """Time at least one call, going on with the rotation from where it stopped. Also gives the time spent."""
        start = perf_counter()
        if self._device == "cuda":
            self._device_timer = self._device_timer or DeviceTimer(cold)
            samples = self._device_timer.sample(self._calls, self._next, seconds, most)
        else:
            samples = timers.on_host(self._calls, self._next, seconds, most, disable_gc)
        self._next = (self._next + len(samples)) % len(self._calls)
        return samples, perf_counter() - start

    def rewind(self) -> None:
        self._next = 0

    def hides_launches(self) -> bool:
        return self._device_timer is not None and self._device_timer.hides_launches

    def peak(self, kind: str, cache: int, device: str) -> float:
        return peaks.measure(kind, cache, device)

    def unload(self) -> None:
        self._calls, self._neighbour_calls, self._batches, self._kernels, self._sources = [], [], [], [], []
        self._neighbour = self._watch = self._device_timer = None
        if torch.cuda.is_initialized():
            torch.cuda.empty_cache()

    def _instance(self, path: AdapterPath, max_tokens: int) -> Kernel:
        kernel = path.resolve()()
        kernel.device = device_of(type(kernel))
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


def _untouched(out: object) -> bool:
    return isinstance(out, Tensor) and bool(out.isnan().all())


def checked_output(result: object, batch: Any) -> Any:
    """A copy of what a call returned, or else of what it filled."""
    out = batch.out
    parts = result if isinstance(result, tuple | list) else [result]
    if not isinstance(result, Tensor) and any(hasattr(part, "__array__") for part in parts) and _untouched(out):
        raise KernelFailure(
            f"the call returned a {type(result).__name__}; return the output alone, as a tensor, or fill batch.out"
        )
    if isinstance(result, Tensor) and isinstance(out, Tensor):
        if (result.shape, result.dtype) != (out.shape, out.dtype):
            raise KernelFailure(
                f"the call returned {result.dtype} {list(result.shape)}; it must return {out.dtype} {list(out.shape)}, "
                "or fill batch.out and return None"
            )
        out = result
    if hasattr(batch, "judged_part"):
        out = batch.judged_part(out)
    return map_tensors(out, lambda _, tensor: tensor.detach().to("cpu", copy=True))
