"""Loads, runs and times kernels. It lives in the worker, or in pytest itself under --moe-in-process."""

import ctypes
import gc
import os
import statistics
import sys
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass, replace
from functools import partial
from importlib import import_module
from importlib.util import find_spec
from pathlib import Path
from time import perf_counter
from typing import Any

import torch

from ..core.arithmetic import Arithmetic
from ..core.hardware import request_amx_permission
from ..core.machine import core_seconds
from ..core.row import DeviceState
from ..core.source_lines import SourceLines
from ..emulation import amx
from ..emulation.ptx.cards import Card
from ..emulation.ptx.configs import Launches, with_config
from ..emulation.ptx.coverage import take_lines
from ..emulation.ptx.first_error import raising_the_first_error
from ..emulation.ptx.gpu import GPU
from ..emulation.ptx.kernel import orders
from ..emulation.ptx.start import pretend
from ..kernels.base import Call, Kernel
from ..kernels.declared import declarations_of, why_lacking_a_feature, why_not_claimed
from ..kernels.local_ids import with_local_ids
from ..kernels.locations import Location
from ..kernels.lookup import adapter_at, location_of
from ..kernels.spec import KernelSpec, Threads
from ..kernels.validation import checked_variables
from ..ops import Case, operation_of
from ..ops.base import Weights, format_of
from .buffers import Buffers, HeldBatch, Packed, pack
from .controls import Controls
from .dependence import Dependence, dependence_of
from .devices import DEVICES
from .devices.base import Device, Gpu, Peak
from .devices.emulated import EmulatedCuda
from .guard_pages import GuardPage
from .guarded_heap import GuardedHeap, guarded_heap
from .guards import WeightWatch, poison_new_memory
from .loaded_code import LoadedCode, loaded_code
from .placement import placed
from .recording import Recording, record
from .rotation import Ran, Rotation, bound
from .sampler import AuditPlan, Findings, Sampler
from .script_run import ScriptRun, run_script
from .soak import Soak, Stage
from .time_sharing import TimeSharing
from .trees import map_tensors, named_tensors

# These are from linux/prctl.h.
PR_SET_PTRACER, PR_SET_PTRACER_ANY = 0x59616D61, -1


@dataclass(frozen=True)
class KernelAddress:
    """What a worker needs to find an adapter in its own interpreter, which may hold another build of it."""

    location: Location
    root: str
    """The folder that the module is imported from, for an interpreter that does not have it installed."""
    parameters: tuple[tuple[str, object], ...]
    device: str
    card: Card | None
    """The GPU to emulate, if any."""

    @classmethod
    def of(cls, spec: KernelSpec, device: type[Device]) -> "KernelAddress":
        location = location_of(spec.base)
        return cls(location, str(location.root), spec.parameters, device.name, spec.emulated_card)

    def new_device(self) -> Device:
        return EmulatedCuda() if self.card else DEVICES[self.device]()

    def resolve(self) -> type[Kernel]:
        if self.card:
            # A module may ask about the GPU as it is imported.
            pretend(self.card)
        if (top := self.location.module.partition(".")[0]) not in sys.modules and find_spec(top) is None:
            sys.path.append(self.root)
        return KernelSpec(adapter_at(self.location), self.parameters).adapter


@dataclass(frozen=True)
class Library:
    version: str
    build: str
    torch_version: str
    gpu: Gpu | None
    formats: tuple[str, ...]
    commit: str = ""
    environment: tuple[tuple[str, str], ...] = ()
    declarations: tuple[tuple[str, object], ...] = ()
    """The members of this build's adapter that decide which tests it gets."""
    path: str = ""
    """Where the library was loaded from, or else the adapter."""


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
    _neighbours_source: Weights | None
    """An adapter may keep bare addresses, so the tensors that it was loaded from must stay alive."""
    _watch: WeightWatch | None
    _buffers: Buffers
    _rotation: Rotation
    _sampler: Sampler
    _replacement: Weights | None
    """For a case that is `reloaded`, the true weights, until they have taken the place of the first ones."""
    _soak: Soak
    _preparation: Launches
    _prepared_with: int | None
    """The autotune config with which `load` and `bind` launched their kernels, if they did."""
    _controls: Controls | None = None
    _card: Card | None = None
    _is_dirty = False
    _heap: GuardedHeap | None = None
    """It is set while the kernel's own blocks are guarded."""
    time_sharing: TimeSharing | None = None

    def __init__(self, threads: Threads, emulated: str = "") -> None:
        self._threads, self._emulated, self._device = threads, emulated, DEVICES["cpu"]()
        self.unload()

    def perform(self, method: str, arguments: Sequence[object], named: Mapping[str, object]) -> object:
        with raising_the_first_error() if self._emulated == "cuda" else nullcontext():
            return getattr(self, method)(*arguments, **named)

    def prepare_process(self) -> None:
        # A library that forgets to ask crashes in a real program, and the emulator is there to show such faults.
        if self._emulated != "amx":
            request_amx_permission()
        # A compiler that a kernel starts must see the real CPU, or what it caches would crash in later runs too.
        os.environ.pop(amx.CPUID_SWITCH, None)
        os.environ["OMP_NUM_THREADS"] = str(self._threads.count)
        torch.set_num_threads(self._threads.count)
        torch.set_num_interop_threads(self._threads.interop)
        if self._threads.share_a_core:
            self.time_sharing = TimeSharing(self._threads.numa_nodes[0])

    def allow_debuggers(self) -> None:
        """Many systems let only a parent attach, and the debugger will be a child of pytest's."""
        # A debugger would stop at each of the timer's signals.
        self.time_sharing = None
        ctypes.CDLL(None).prctl(*map(ctypes.c_long, (PR_SET_PTRACER, PR_SET_PTRACER_ANY, 0, 0, 0)))

    def repeat(self, seconds: float) -> int:
        """Make the first call again and again, and nothing else. Returns how often."""
        call, end, count = self._rotation.calls[0], perf_counter() + seconds, 0
        while perf_counter() < end:
            call()
            count += 1
        self._device.synchronize()
        return count

    def sees_tiles(self) -> bool:
        """A launcher such as Intel SDE shows the worker another CPU."""
        return bool(torch.cpu._is_amx_tile_supported())

    def library(self, address: KernelAddress) -> Library | str:
        """Returns what is missing, if the library cannot run here. One that is installed but broken raises.

        So does an emulator that lacks a tool.
        """
        adapter = address.resolve()
        if isinstance(gpu := address.new_device().probe(), str):
            return gpu
        required, remedy = adapter.requires, f"; get it with: {adapter.install}" if adapter.install else ""
        try:
            kernel = self._instance(adapter, address.device, 0)
            if required:
                import_module(required)
        except ModuleNotFoundError as error:
            if f"{required}.".startswith(f"{error.name}."):
                return f"{required} is not installed{remedy}"
            raise
        except ImportError:
            if missing := [name for name in adapter.system_libraries if not _can_load(name)]:
                return f"{required} needs {missing[0]}; install it with the system's package manager"
            raise
        if lacking := kernel.why_missing():
            return f"{lacking}{remedy}"
        version, build, commit = (str(fact()) for fact in (kernel.version, kernel.build, kernel.commit))
        variables = checked_variables("the result of server_environment()", kernel.server_environment())
        return Library(
            version,
            build,
            str(torch.__version__),
            gpu,
            tuple(adapter.formats),
            commit,
            variables,
            declarations_of(adapter),
            next(iter(kernel.library_files()), "") or _path_of(required or address.location.module),
        )

    def unsupported(self, address: KernelAddress, case: Case) -> str | None:
        """The cases come from the user's checkout, and this build's adapter may declare less."""
        adapter = address.resolve()
        reason = why_not_claimed(adapter, case) or why_lacking_a_feature(adapter, case)
        reason = reason or self._instance(adapter, address.device, case.tokens).unsupported(case)
        if not reason and case.fence == "malloc" and isinstance(heap := guarded_heap(), str):
            return heap
        return str(reason) if reason else None

    def tuned_configs(self, address: KernelAddress, case: Case, token_counts: Sequence[int]) -> list[str]:
        kernel = self._instance(address.resolve(), address.device, case.tokens)
        return [repr(kernel.tuned_config(case, tokens)) for tokens in token_counts]

    def arithmetic(self, address: KernelAddress, case: Case) -> Arithmetic:
        return address.resolve().arithmetic_for(case)

    def load(self, address: KernelAddress, weights: Weights, case: Case, max_tokens: int) -> None:
        """Load the first copy of the layer, and its neighbour if it has one."""
        self._device, self._card = address.new_device(), address.card
        self.unload()
        if self._emulated == "amx":
            # To get oneDNN's tile code the emulator claims AVX512-FP16, which the CPU may lack.
            torch.backends.mkldnn.enabled = format_of(case).activation_dtype != torch.float16  # type: ignore[assignment]
        first, self._replacement = (weights.rolled(), weights) if case.reloaded else (weights, None)
        self._adapter = adapter = with_local_ids(address.resolve(), case)
        self._switch = case.switch
        if case.fence == "malloc" and isinstance(heap := guarded_heap(), GuardedHeap):
            self._heap = heap
        guard_page = GuardPage("none" if case.fence == "malloc" else case.fence, adapter.alignment, adapter.padding)
        self._watch, self._buffers = WeightWatch(first, guard_page), Buffers(self._device, guard_page)
        self._sources = [self._watch.weights]
        self._set_dirty(case.dirty)
        self._kernels = [self._loaded(self._sources[0], max_tokens)]
        if case.neighbour:
            self._neighbours_source = weights.rolled()
            self._neighbour = self._loaded(self._neighbours_source, max_tokens)

    def load_copy(self, max_tokens: int, keeps_source: bool) -> None:
        weights = self._sources[0]
        self._sources.append(map_tensors(weights, lambda _, tensor: tensor.clone()) if keeps_source else weights)
        self._kernels.append(self._loaded(self._sources[-1], max_tokens))
        # What a load frees leaves gaps between the copies, which malloc would keep and no budget allows for.
        ctypes.CDLL(None).malloc_trim(0)

    def bind(self, case: Case, batches: list[Packed]) -> None:
        self._unbind()
        self._rotate(case, self._buffers.hold(batches, self._kernels[0].input_dtypes))

    def bind_own(self, case: Case, batch: Any) -> None:
        """For a test's function, which knows only the test's own batch."""
        self._unbind()
        self._rotate(case, [HeldBatch(batch)])

    def run(self, layer: int, draw: int, config: int = 0) -> Ran:
        count_tiles = amx.executed if self._emulated == "amx" else Counter[str]
        call = partial(self._with_config, config, draw == 0, lambda: self._rotation.run(layer, draw, count_tiles))
        return self._heap.call(call, self._adapter.padding) if self._heap else call()

    def count(self, config: int) -> Ran:
        return self._with_config(config, True, lambda: self._rotation.count())

    def _with_config(self, config: int, starts_a_round: bool, make_call: Callable[[], Ran]) -> Ran:
        if self._preparation.tunings and config != self._prepared_with and starts_a_round:
            self._prepare_again(config)
        with with_config(config) as launches:
            ran = make_call()
        launches.add(replace(self._preparation, count=0))
        if self._preparation.was_tuning:
            # All configs have written to what was prepared, so the next round of calls gets that of one alone.
            self._prepared_with = None
        return replace(ran, launches=launches)

    def source_lines(self) -> list[SourceLines]:
        """Those of the kernels that the emulated GPU has run since this was last asked."""
        return take_lines()

    def record(
        self, address: KernelAddress, weights: Weights, case: Case, max_tokens: int, batches: list[Packed], dry: bool
    ) -> Recording | str:
        """The library's calls as statements, or why there are none. The worker is of no use afterwards."""
        kernel = self._instance(with_local_ids(address.resolve(), case), address.device, max_tokens)
        (held,) = Buffers(address.new_device(), GuardPage()).hold(batches, kernel.input_dtypes)
        held.poison_outputs()
        return record(kernel, weights, held.batch, dry)

    def run_script(self, script: Path, search_path: list[str], with_suite: bool) -> ScriptRun:
        return run_script(script, search_path, with_suite)

    def soak(self, calls: int) -> Stage:
        return self._soak.stage(calls)

    def dependence(self) -> Dependence:
        return dependence_of(self._rotation)

    def begin_audit(self, plan: AuditPlan, secrets: list[Any]) -> None:
        self._sampler = Sampler(self._rotation, plan, secrets)

    def finish_audit(self, least: int, cold: bool, seed: int) -> Findings:
        with placed(self._threads.count):
            return self._sampler.finish(least, cold, seed)

    def code_after_a_call(self) -> LoadedCode:
        """A kernel may import or open its library only when it is called."""
        self._rotation.warm_up()
        return self.code()

    def code(self) -> LoadedCode:
        return loaded_code(self._kernels[0].requires, self._kernels[0].library_files())

    def check_weights(self) -> None:
        assert self._watch is not None
        self._watch.check()
        if self._heap:
            self._heap.check()

    def sample(self, seconds: float, most: int, cold: bool, disable_gc: bool, wake: bool, seed: int) -> Turn:
        """Go on with the rotation from where it stopped.

        With `wake`, the previous call is first made again, untimed, to wake the kernel's threads.
        """
        start, collecting = perf_counter(), gc.isenabled()
        if disable_gc:
            gc.disable()
        try:
            with placed(self._threads.count) as cores:
                if wake:
                    self._sampler.wake()
                before = core_seconds()
                samples = self._sampler.sample(seconds, most, cold, seed)
                after = core_seconds()
        finally:
            if collecting:
                gc.enable()
        elapsed, ran, waited = (end - begin for begin, end in zip(before, after, strict=True))
        # A kernel with more busy threads than there are cores waits for itself, and that is part of its time.
        possible = min(ran + waited, cores * elapsed)
        # Waiting that fell on a few long calls has not touched the median.
        in_outliers = max(1 - len(samples) * statistics.median(samples) / max(sum(samples), 1e-9), 0)
        starved = max(1 - ran / possible - in_outliers, 0) if possible > 0 else 0
        return Turn(samples, perf_counter() - start, (ran + waited) / elapsed, starved)

    def rewind(self) -> None:
        self._sampler.next = 0

    def time_controls(self, cache: int) -> dict[str, float]:
        self._controls = self._controls or Controls(cache)
        with placed(self._threads.count):
            return self._controls.time()

    def device_state(self) -> DeviceState:
        return self._device.state()

    def peak(self, device: str, kind: Peak, cache: int) -> float:
        return DEVICES[device]().peak(kind, cache)

    def unload(self) -> None:
        self._kernels, self._sources = [], []
        self._neighbour = self._neighbours_source = self._watch = self._replacement = None
        self._buffers = Buffers(self._device, GuardPage())
        self._preparation, self._prepared_with = Launches(), 0
        self._set_dirty(False)
        if self._heap:
            self._heap.stop()
        self._heap, self._switch = None, ""
        self._unbind()

    def _set_dirty(self, dirty: bool) -> None:
        if dirty != self._is_dirty:
            poison_new_memory(dirty)
        self._is_dirty = dirty

    def _unbind(self) -> None:
        for name in ("_rotation", "_sampler", "_soak"):
            vars(self).pop(name, None)
        self._device.reset()

    def _rotate(self, case: Case, batches: list[HeldBatch]) -> None:
        if self._card:
            # In pytest's own process, a test may have used another GPU since the kernel was loaded.
            pretend(self._card)
        orders.seed(case.seed)
        if self._replacement:
            Rotation(case, self._kernels, [], batches, self._device).warm_up()
            self._reload(self._replacement)
        # Each list has a call for each batch.
        earlier = [[bound(self._neighbour, held.batch) for held in batches]] if self._neighbour else []
        if case.dirty and (batch := operation_of(case).nan_batch(case)):
            (held,) = Buffers(self._device, GuardPage()).hold(pack([batch]), self._kernels[0].input_dtypes)
            earlier += ([partial(_holding, bound(kernel, held.batch), held)] * len(batches) for kernel in self._kernels)
        with self._preparing():
            self._rotation = Rotation(case, self._kernels, earlier, batches, self._device)
        self._soak = Soak(self._rotation, case.seed, self.time_sharing)

    @contextmanager
    def _preparing(self) -> Iterator[None]:
        with with_config(self._prepared_with or 0) as launches:
            yield
        self._preparation.add(launches)

    def _prepare_again(self, config: int) -> None:
        """An autotuned kernel may repack the weights, or sort the tokens."""
        self._preparation, self._prepared_with = Launches(), config
        max_tokens, rotation = self._kernels[0].max_tokens, self._rotation
        self._kernels = [self._loaded(source, max_tokens) for source in self._sources]
        self._rotate(rotation.case, rotation.batches)

    def _reload(self, weights: Weights) -> None:
        """Drop the layers that have run, and load new ones from the same tensors, with other contents."""
        max_tokens = self._kernels[0].max_tokens
        self._kernels, self._replacement = [], None
        for source in self._sources:
            for old, new in zip(*(named_tensors(tree, "").values() for tree in (source, weights)), strict=True):
                old.copy_(new)
        assert self._watch is not None
        self._watch.note_contents()
        self._kernels = [self._loaded(source, max_tokens) for source in self._sources]

    def _instance(self, adapter: type[Kernel], device: str, max_tokens: int) -> Kernel:
        kernel = adapter()
        kernel.device, kernel.max_tokens = device, max_tokens
        kernel.threads, kernel.numa_nodes = self._threads.count, self._threads.numa_nodes
        if self._emulated == "cuda" and GPU.card:
            kernel.on_emulator = True
            kernel.use_emulator(GPU.card)
        return kernel

    def _loaded(self, weights: Weights, max_tokens: int) -> Kernel:
        kernel = self._instance(self._adapter, self._device.name, max_tokens)
        kernel.switch = self._switch
        if self._heap:
            self._heap.guard(self._adapter.padding)
        with self._preparing():
            kernel.load(weights)
        return kernel


def _holding(call: Call, _batch: HeldBatch) -> object:
    """A call may keep only the addresses of its batch."""
    return call()


def _path_of(module: str) -> str:
    file = getattr(sys.modules.get(module), "__file__", None)
    return file.removesuffix("/__init__.py") if isinstance(file, str) else ""


def _can_load(shared_library: str) -> bool:
    try:
        ctypes.CDLL(shared_library)
    except OSError:
        return False
    return True
