"""Accuracy tests and benchmarks for quantized Mixture-of-Experts kernels.

The names in `__all__` are the public API. Every submodule is private.
"""

from importlib import import_module
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from .arithmetic import Arithmetic
    from .errors import KernelFailure
    from .hardware import Needs
    from .kernels.base import Kernel
    from .kernels.stacking import gate_and_up
    from .kernels.staging import bind_dense
    from .memory import Memory
    from .models.model import Model
    from .ops.case import Case

__all__ = ["Arithmetic", "Case", "Kernel", "KernelFailure", "Memory", "Model", "Needs", "bind_dense", "gate_and_up"]

# Loaded on first use: every pytest run imports this package, and most of them have no use for torch.
_HOMES = {
    "Arithmetic": "arithmetic",
    "Case": "ops.case",
    "Kernel": "kernels.base",
    "KernelFailure": "errors",
    "Memory": "memory",
    "Model": "models.model",
    "Needs": "hardware",
    "bind_dense": "kernels.staging",
    "gate_and_up": "kernels.stacking",
}


def __getattr__(name: str) -> object:
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(f".{_HOMES[name]}", __name__), name)
