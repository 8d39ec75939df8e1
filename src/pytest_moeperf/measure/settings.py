"""What the user asked for, whether through pytest's options or a command's."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from fnmatch import fnmatchcase
from functools import cached_property
from pathlib import Path
from typing import TypeVar

from ..core.hardware import why_unusable
from ..core.machine import default_budget
from ..emulation.ptx.choice import card_to_emulate
from ..kernels.spec import KernelSpec, Process
from .faults import BUILT_IN, KnownFault, read_faults
from .plan import Planner
from .sweeps import Scope

T = TypeVar("T")


@dataclass(frozen=True)
class Settings:
    specs: Sequence[KernelSpec]
    formats: tuple[str, ...] = ()
    scope: Scope = field(default_factory=Scope)
    budget: int = field(default_factory=default_budget)
    """The most memory for all processes. Any two timed jobs are planned to fit in it together."""
    whole_layers: bool = False
    """A layer is timed whole wherever each kernel fits, however long it takes to make."""
    named: Mapping[str, list[str]] = field(default_factory=dict)
    """For each name or glob by which the user chose kernels, the names of those kernels."""
    process: Process = field(default_factory=Process)
    pythons: tuple[tuple[str, str], ...] = ()
    """Pairs of a glob over the names of kernels, and an interpreter. The last match counts."""
    launchers: tuple[tuple[str, tuple[str, ...]], ...] = ()
    emulate: tuple[str, ...] = ()
    """The hardware to emulate where it is missing."""
    faults: Sequence[KnownFault] = field(default_factory=lambda: read_faults(BUILT_IN))
    dump: Path | None = None
    debugging: bool = False
    """A debugger stops where a check fails."""

    @cached_property
    def planner(self) -> Planner:
        threads = max((spec.process.threads.count for spec in self.specs), default=1)
        planner = Planner(self.specs, self.formats, self.budget, threads, bool(self.scope.models), self.whole_layers)
        return replace(planner, only_counts=self.emulated == ["cuda"] and not self.named)

    @property
    def emulated(self) -> list[str]:
        """The emulators that are both asked for and needed."""
        is_needed = {
            "amx": "amx" in self.emulate and why_unusable("amx"),
            "cuda": card_to_emulate(self.emulate, "sm100"),
        }
        return [hardware for hardware, needed in is_needed.items() if needed]

    def without_known_faults(self) -> "Settings":
        return replace(self, faults=[])

    def configured(self, spec: KernelSpec) -> KernelSpec:
        """The kernel as the options say that it is to be run."""

        def last_match(choices: tuple[tuple[str, T], ...], default: T) -> T:
            return next((value for glob, value in reversed(choices) if fnmatchcase(spec.name, glob)), default)

        python, launcher = last_match(self.pythons, self.process.python), last_match(self.launchers, ())
        spec = replace(spec, process=self.process).emulating(self.emulate)
        return spec.with_process(python=python, launcher=launcher)
