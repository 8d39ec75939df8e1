"""The class that adapters extend."""

import sys
from collections.abc import Callable
from typing import Any, ClassVar

import torch

from ..arithmetic import Arithmetic
from ..cases.case import Case
from ..cases.memory import Memory
from ..hardware import Needs

Call = Callable[[], object]
UNKNOWN = "unknown"
FEATURES = ("expert_map", "skipped_ids")


class Kernel:
    """One operation of one kernel. Class methods run in pytest, and instance methods in the worker."""

    name: ClassVar[str]
    """`library.kernel`"""
    operation: ClassVar[str] = "layer"
    formats: ClassVar[tuple[str, ...]]
    groups: ClassVar[tuple[int, ...]] = ()
    """Group sizes that it takes besides each format's usual one."""
    features: ClassVar[tuple[str, ...]] = ()
    """`expert_map` if it follows `weights.expert_map`; `skipped_ids` if it ignores ids of -1 and `experts`."""
    arithmetic: ClassVar[Arithmetic] = Arithmetic()
    hardware: ClassVar[Needs | None] = None
    cpu_flags: ClassVar[tuple[str, ...]] = ()
    requires: ClassVar[str] = ""
    """The module without which its tests skip."""
    install: ClassVar[str] = ""
    """The command that installs that module."""
    baseline: ClassVar[str] = ""
    """The format in which other kernels' speed-ups are measured against this one."""
    twin: ClassVar[str] = ""
    """The name of another build of the same kernel, which must agree with this one."""
    compiles: ClassVar[bool] = False
    """Its first call on a new shape may compile for minutes, which is not a hang."""

    # Set before any instance method is called.
    threads: int
    numa_nodes: tuple[int, ...]
    max_tokens: int
    device: str

    def load(self, weights: Any) -> None:
        """Repack the weights. Not timed."""
        raise NotImplementedError

    def bind(self, batch: Any) -> Call:
        """Return the call that is checked and timed. It fills `batch.out`, or returns a tensor like it."""
        raise NotImplementedError

    def unsupported(self, case: Case) -> str | None:
        """The reason, for a case that the library refuses or documents that it cannot run."""
        return None

    def version(self) -> str:
        return str(getattr(sys.modules.get(self.requires or type(self).__module__), "__version__", UNKNOWN))

    def build(self) -> str:
        """The widest instruction set that the library is using in this process."""
        return "sm_{}{}".format(*torch.cuda.get_device_capability()) if self.device == "cuda" else UNKNOWN

    def isa(self, case: Case, call: Call) -> str:
        """The instruction set that this call runs on."""
        return self.build()

    @classmethod
    def hardware_for(cls, case: Case) -> Needs | None:
        return cls.hardware

    @classmethod
    def arithmetic_for(cls, case: Case) -> Arithmetic:
        return cls.arithmetic

    @classmethod
    def memory(cls, case: Case, weight_bytes: int) -> Memory:
        """What it takes beyond the `weight_bytes` that it is given."""
        return Memory(copy=weight_bytes)


def device_of(adapter: type[Kernel] | None) -> str:
    """Where its batches live."""
    return "cuda" if adapter and adapter.hardware and adapter.hardware.marker != "amx" else "cpu"
