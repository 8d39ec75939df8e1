"""Cases and operations. Each operation has one file, with its parameters, inputs, reference, cost and columns."""

import pkgutil
from importlib import import_module

from .base import operation_of
from .case import Case

__all__ = ["Case", "operation_of"]

# Importing an operation registers it. These come first, because their order is that of the words in released test ids.
for _name in ("layer", "export", "routed_gemm", *(module.name for module in pkgutil.iter_modules(__path__))):
    import_module(f".{_name}", __name__)
