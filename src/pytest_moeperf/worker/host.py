"""Loads, runs and times kernels. It lives in the worker, or in pytest itself under --moe-in-process."""

import gc
import os
import statistics
import sys
from dataclasses import dataclass
from importlib import import_module
from importlib.util import find_spec
from pathlib import Path
from time import perf_counter
from typing import Any

import torch
from torch import Tensor

from ..errors import KernelFailure
from ..hardware import request_amx_permission
from ..kernels.base import Call, Kernel
from ..kernels.spec import KernelSpec, Threads
from ..machine import allowed_cpus, core_seconds
from ..ops import Case, operation_of
from ..ops.base import Weights
from ..row import DeviceState
from .controls import Controls
from .devices import DEVICES
from .devices.base import Card, Device, Peak
from .guards import Guarded, GuardedBatch, WeightWatch, checked_output, poison
from .placement import placed
from .trees import map_tensors


@dataclass(frozen=True)
class KernelAddress:
    """What a worker needs to find an adapter in its own interpreter, which may hold another build of it."""

    module: str
    name: str
    root: str
    """The folder that the module is imported from, for an interpreter that does not have it installed."""
    parameters: tuple[tuple[str, object], ...]
    device: str

    @classmethod
    def of(cls, spec: KernelSpec, device: type[Device]) -> "KernelAddress":
        module = spec.base.__module__
        file = Path(sys.modules[module].__file__ or "")
        root = file.absolute().parents[module.count(".") + (file.name == "__init__.py")]
        return cls(module, spec.base.__name__, str(root), spec.parameters, device.name)

    def resolve(self) -> type[Kernel]:
        if (top := self.module.partition(".")[0]) not in sys.modules and find_spec(top) is None:
            sys.path.append(self.root)
        return KernelSpec(getattr(import_module(self.module), self.name), self.parameters).adapter


@dataclass(frozen=True)
class Library:
    version: str
    build: str
    torch_version: str
    card: Card | None
    files: tuple[str, ...]
    """Where the adapter and its library were imported from."""


@dataclass(frozen=True)
class Turn:
    samples: list[float]
    seconds: float
    """All the time spent, with what was not timed."""
    cores_wanted: float
    starved: float
    """The share of the core time that the kernel wanted and did not get, as far as the median call shows it."""


class Host:
    _kernels: list[Kernel]
    _neighbour: Kernel | None
    _sources: list[Weights]
    _watch: WeightWatch | None
    _batches: list[GuardedBatch]
    _calls: list[Call]
    _neighbour_calls: list[Call]
    _next: int
    _returned: bool
    _controls: Controls | None = None

    def __init__(self, threads: Threads) -> None:
        self._threads, self._device = threads, DEVICES["cpu"]()
        self._cores = len(allowed_cpus())
        self.unload()

    def prepare_process(self) -> None:
        request_amx_permission()
        torch.set_num_threads(self._threads.count)
        torch.set_num_interop_threads(self._threads.interop)

    def library(self, address: KernelAddress) -> Library | str:
        """Returns what is missing, if the library cannot run here. One that is installed but broken raises."""
        adapter = address.resolve()
        if isinstance(card := DEVICES[address.device]().probe(), str):
            return card
        try:
            if required := adapter.requires:
                import_module(required)
        except ModuleNotFoundError as error:
            if f"{required}.".startswith(f"{error.name}."):
                return f"{required} is not installed" + (f"; get it with: {adapter.install}" if adapter.install else "")
            raise
        kernel = self._instance(address, 0)
        modules = (sys.modules[name] for name in (address.module, required) if name)
        files = tuple(os.path.realpath(getattr(module, "__file__", None) or "") for module in modules)
        return Library(str(kernel.version()), str(kernel.build()), str(torch.__version__), card, files)

    def unsupported(self, address: KernelAddress, case: Case) -> str | None:
        return str(reason) if (reason := self._instance(address, case.tokens).unsupported(case)) else None

    def load(self, address: KernelAddress, weights: Weights, case: Case, max_tokens: int) -> None:
        """Load the first copy of the layer, and its neighbour if it has one."""
        self.unload()
        self._watch, self._device = WeightWatch(weights), DEVICES[address.device]()
        self._kernels.append(self._load_one(address, weights, max_tokens))
        if case.neighbour:
            self._neighbour = self._load_one(address, weights.rolled(), max_tokens)

    def load_copy(self, address: KernelAddress, max_tokens: int, keeps_source: bool) -> None:
        weights = self._sources[0]
        own = map_tensors(weights, lambda _, tensor: tensor.clone()) if keeps_source else weights
        self._kernels.append(self._load_one(address, own, max_tokens))

    def bind(self, batches: list[Any]) -> None:
        """The calls rotate over the layers first, and then over the batches."""
        shared: dict[int, Guarded] = {}
        self._unbind()
        self._batches = [GuardedBatch(batch, self._device.name, shared) for batch in batches]
        self._calls = [_bound(kernel, each.batch) for each in self._batches for kernel in self._kernels]
        self._neighbour_calls = [_bound(self._neighbour, each.batch) for each in self._batches if self._neighbour]

    def run(self, layer: int, draw: int, case: Case) -> tuple[Any, str]:
        """Returns one call's output and instruction set. It fails if the call touched anything else."""
        guarded = self._batches[draw]
        if self._neighbour_calls:
            self._neighbour_calls[draw]()
        guarded.poison_outputs()
        call, results = self._calls[draw * len(self._kernels) + layer], []
        # An adapter that watches a call to learn its instruction set watches this one.
        isa = self._kernels[layer].isa(case, lambda: results.append(call()))
        result = results[-1] if results else call()
        if isinstance(result, Tensor) and result.is_cuda and not self._device.is_card:
            raise KernelFailure('the host\'s clock cannot time a GPU; write an adapter with hardware = Needs("cuda")')
        if isinstance(result, Tensor) and not guarded.holds(result) and not self._returned:
            # A call that only hands back what `bind` computed would be timed doing nothing.
            self._returned = True
            with torch.inference_mode():
                poison(result)
            result = call()
        self._device.synchronize()
        guarded.check()
        output = operation_of(case).judged_part(guarded.batch, checked_output(result, guarded.batch.out))
        return map_tensors(output, lambda _, tensor: tensor.detach().to("cpu", copy=True)), str(isa)

    def check_weights(self) -> None:
        assert self._watch is not None
        self._watch.check()

    def sample(self, seconds: float, most: int, cold: bool, disable_gc: bool, wake: bool) -> Turn:
        """Go on with the rotation from where it stopped.

        With `wake`, the previous call is first made again, untimed, to wake the kernel's threads.
        """
        start, collecting = perf_counter(), gc.isenabled()
        if disable_gc:
            gc.disable()
        try:
            with placed(self._threads.count):
                if wake:
                    self._calls[self._next - 1]()
                before = core_seconds()
                samples = self._device.sample(self._calls, self._next, seconds, most, cold)
                after = core_seconds()
        finally:
            if collecting:
                gc.enable()
        self._next = (self._next + len(samples)) % len(self._calls)
        elapsed, ran, waited = (end - begin for begin, end in zip(before, after, strict=True))
        # A kernel with more busy threads than there are cores waits for itself, and that is part of its time.
        possible = min(ran + waited, self._cores * elapsed)
        # Waiting that fell on a few long calls has not touched the median.
        in_outliers = max(1 - len(samples) * statistics.median(samples) / max(sum(samples), 1e-9), 0)
        starved = max(1 - ran / possible - in_outliers, 0) if possible > 0 else 0
        return Turn(samples, perf_counter() - start, (ran + waited) / elapsed, starved)

    def rewind(self) -> None:
        self._next = 0

    def time_controls(self, cache: int) -> dict[str, float]:
        self._controls = self._controls or Controls(cache)
        with placed(self._threads.count):
            return self._controls.time()

    def device_state(self) -> DeviceState:
        return self._device.state()

    def peak(self, device: str, kind: Peak, cache: int) -> float:
        return DEVICES[device]().peak(kind, cache)

    def unload(self) -> None:
        self._kernels, self._sources, self._neighbour, self._watch = [], [], None, None
        self._unbind()

    def _unbind(self) -> None:
        self._calls, self._neighbour_calls, self._batches = [], [], []
        self._next, self._returned = 0, False
        self._device.reset()

    def _instance(self, address: KernelAddress, max_tokens: int) -> Kernel:
        kernel = address.resolve()()
        kernel.device, kernel.max_tokens = address.device, max_tokens
        kernel.threads, kernel.numa_nodes = self._threads.count, self._threads.numa_nodes
        return kernel

    def _load_one(self, address: KernelAddress, weights: Weights, max_tokens: int) -> Kernel:
        # An adapter may keep bare addresses, so the tensors must stay alive.
        self._sources.append(weights)
        kernel = self._instance(address, max_tokens)
        kernel.load(weights)
        return kernel


def _bound(kernel: Kernel, batch: Any) -> Call:
    call: object = kernel.bind(batch)
    if not callable(call):
        raise KernelFailure(f"bind() must return the call to make, such as `lambda: ...`, not a {type(call).__name__}")
    return call
