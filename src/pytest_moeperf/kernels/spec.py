"""A kernel as it will be run. To compare builds, settings or launchers is to choose a list of these."""

import sys
from collections.abc import Collection
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Any

from ..core.hardware import Needs, why_unusable
from ..emulation.ptx.cards import Card
from ..emulation.ptx.choice import card_to_emulate, named_card, usual_card
from .base import Kernel
from .locations import Location
from .lookup import adapter_at, location_of

# Under these, the threads of OpenMP sleep while they wait. Each runtime reads them once, as it is loaded.
NO_SPINNING = (("OMP_WAIT_POLICY", "passive"), ("GOMP_SPINCOUNT", "0"), ("KMP_BLOCKTIME", "0"))


@dataclass(frozen=True)
class Threads:
    count: int = 1
    interop: int = 1
    numa_nodes: tuple[int, ...] = (0,)
    share_a_core: bool = False
    """There may be too few free cores, so the threads are oversubscribed on one."""


@dataclass(frozen=True)
class Process:
    """How a kernel's worker is started."""

    threads: Threads = Threads()
    usual_threads: Threads | None = None
    """Where a case has threads of its own, those of the options."""
    python: str = sys.executable
    launcher: tuple[str, ...] = ()
    """A command to put in front of the interpreter."""
    environment: tuple[tuple[str, str], ...] = ()
    """Variables to set, on top of ours."""
    emulated: str = ""
    """The hardware that is emulated, if any: amx or cuda."""
    named_card: Card | None = None
    """The GPU that the user asked to have emulated."""
    is_counted: bool = False
    """The user asked for the emulated GPU, so a benchmark on it gets counts in place of a time."""
    library_environment: tuple[tuple[str, str], ...] = ()
    """The adapter's variables: those for emulated tiles, or while it is timed those of its server."""
    folder: Path | None = None
    build: Path | None = None
    """A folder that is searched first for modules and shared libraries."""
    timeout: float = 300
    in_process: bool = False
    """There is no worker, and the kernel runs in this very process."""
    may_guard_malloc: bool = False
    """Our own malloc is preloaded. Only oversubscribed workers have it, since those are never timed."""

    @property
    def usual(self) -> "Process":
        """With the threads of the options, where it had those of a case."""
        return replace(self, threads=self.usual_threads, usual_threads=None) if self.usual_threads else self

    @property
    def server(self) -> "Process":
        """How the fork server of such a worker is started. One serves all the cases that have threads of their own."""
        if not self.threads.share_a_core:
            return self.usual
        return replace(self.usual, environment=self.environment + NO_SPINNING, may_guard_malloc=True)


@dataclass(frozen=True)
class KernelSpec:
    base: type[Kernel]
    parameters: tuple[tuple[str, object], ...] = ()
    """Class attributes that replace those of `base`. They must be hashable, and able to travel to the worker."""
    process: Process = Process()
    setting: tuple[tuple[str, object], ...] = ()
    """The parameters, or the thread count, by which the user set it apart from others of the same name."""

    def __reduce__(self) -> tuple[object, ...]:
        """As for a worker, the class goes by its name. pytest may have imported its conftest.py a second time."""
        return _found_again, (location_of(self.base), self.parameters, self.process, self.setting)

    @cached_property
    def adapter(self) -> type[Kernel]:
        """The class with the parameters applied. pytest and the worker each derive it, so it needs no import path."""
        if not self.parameters:
            return self.base
        return type(self.base.__name__, (self.base,), {"__module__": self.base.__module__, **dict(self.parameters)})

    @property
    def name(self) -> str:
        return self.adapter.name

    @property
    def title(self) -> str:
        """The name with the setting, as in kt.llamafile@m_block=16."""
        return self.name + "".join(f"@{name}={value}" for name, value in self.setting)

    @property
    def emulated_card(self) -> Card | None:
        """The GPU that is emulated for it, if one is."""
        if self.process.emulated != "cuda":
            return None
        usual = usual_card(self.adapter.hardware.marker if self.adapter.hardware else "cuda")
        return self.process.named_card or self.adapter.emulated_card or usual

    @property
    def is_never_timed(self) -> bool:
        """It is for a GPU, and falls back to the CPU here although nobody asked for that."""
        return self.process.emulated == "cuda" and not self.process.is_counted

    @property
    def tunable_values(self) -> dict[str, object]:
        """The setting without the thread count, which is no parameter of the adapter's."""
        return {name: value for name, value in self.setting if name != "threads"}

    @property
    def library(self) -> str:
        return self.name.partition(".")[0]

    def with_parameters(self, **parameters: object) -> "KernelSpec":
        return replace(self, parameters=tuple(dict(self.parameters, **parameters).items()))

    def set_to(self, **values: object) -> "KernelSpec":
        return replace(self.with_parameters(**values), setting=tuple(dict(self.setting, **values).items()))

    def with_threads(self, threads: Threads, named: bool) -> "KernelSpec":
        setting = (*self.setting, ("threads", threads.count)) if named else self.setting
        return replace(self.with_process(threads=threads), setting=setting)

    def emulating(self, wanted: Collection[str] = ()) -> "KernelSpec":
        """With the emulator for its hardware, if that is missing. A GPU kernel's fallback is the emulator, unasked."""
        needs = self.adapter.hardware or Needs("amx")
        if needs.marker == "amx":
            if "amx" not in wanted or not why_unusable("amx"):
                return self
            return self.with_process(emulated="amx", library_environment=tuple(self.adapter.amx_environment.items()))
        if card_to_emulate(wanted, needs.marker):
            return self.with_process(emulated="cuda", named_card=named_card(wanted), is_counted=True)
        if needs.fallback and self.adapter.emulated_card and card_to_emulate([*wanted, "cuda"], needs.marker):
            return self.with_process(emulated="cuda")
        return self

    def with_process(self, **changes: Any) -> "KernelSpec":
        return replace(self, process=replace(self.process, **changes))


def _found_again(location: Location, *fields: Any) -> KernelSpec:
    return KernelSpec(adapter_at(location), *fields)
