"""A kernel as it will be run. To compare builds, settings or launchers is to choose a list of these."""

import sys
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Any

from .base import Kernel


@dataclass(frozen=True)
class Threads:
    count: int = 1
    interop: int = 1
    numa_nodes: tuple[int, ...] = (0,)


@dataclass(frozen=True)
class Process:
    """How a kernel's worker is started."""

    threads: Threads = Threads()
    python: str = sys.executable
    launcher: tuple[str, ...] = ()
    """A command to put in front of the interpreter."""
    environment: tuple[tuple[str, str], ...] = ()
    """Variables to set, on top of ours."""
    emulated: bool = False
    """AMX tiles are emulated."""
    library_environment: tuple[tuple[str, str], ...] = ()
    """The adapter's variables that go with emulation."""
    folder: Path | None = None
    timeout: float = 300
    in_process: bool = False
    """There is no worker, and the kernel runs in this very process."""


@dataclass(frozen=True)
class KernelSpec:
    base: type[Kernel]
    parameters: tuple[tuple[str, object], ...] = ()
    """Class attributes that replace those of `base`. They must be hashable, and able to travel to the worker."""
    process: Process = Process()
    setting: tuple[tuple[str, object], ...] = ()
    """The parameters, or the thread count, by which the user set it apart from others of the same name."""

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

    def with_process(self, **changes: Any) -> "KernelSpec":
        return replace(self, process=replace(self.process, **changes))
