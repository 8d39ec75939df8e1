"""Finding adapters, and telling their authors what to change."""

import inspect
import re
from collections.abc import Sequence
from fnmatch import fnmatchcase
from importlib import import_module

from ..arithmetic import Arithmetic
from ..cases.case import OPERATIONS, Case
from ..cases.memory import Memory
from ..errors import BadInput, one_of
from ..formats import FORMATS
from ..hardware import Needs
from . import flashinfer, kt, sglang, torch_export, torch_gemm, torch_layer, torch_twins
from .base import FEATURES, Kernel

Adapter = type[Kernel]


def registered() -> list[Adapter]:
    modules = (kt, sglang, flashinfer, torch_layer, torch_export, torch_gemm, torch_twins)
    return [adapter for module in modules for adapter in module.KERNELS]


def select(specs: Sequence[str]) -> list[Adapter]:
    """The adapters that names, globs and `module:Class` paths stand for. All registered ones if there are none."""
    known = registered()
    chosen: list[Adapter] = []
    for spec in specs or ["*"]:
        found = [import_adapter(spec)] if ":" in spec else [a for a in known if fnmatchcase(a.name, spec)]
        if not found:
            names = ", ".join(dict.fromkeys(adapter.name for adapter in known))
            raise BadInput(f"no kernel matches {spec!r}; give module:Class, or one of {names}")
        chosen += [adapter for adapter in found if adapter not in chosen]
    seen: dict[tuple[str, str], Adapter] = {}
    for adapter in chosen:
        if (other := seen.setdefault((adapter.name, adapter.operation), adapter)) is not adapter:
            raise BadInput(f"{other.__qualname__} and {adapter.__qualname__} are both named {adapter.name}; rename one")
    return chosen


def import_adapter(spec: str) -> Adapter:
    module_name, _, class_name = spec.partition(":")
    try:
        module = import_module(module_name)
    except Exception as error:
        raise BadInput(f"cannot import {module_name!r}: {type(error).__name__}: {error}") from error
    adapter = getattr(module, class_name, None)
    if adapter is None:
        raise BadInput(f"module {module_name} has no class {class_name!r}")
    if not (isinstance(adapter, type) and issubclass(adapter, Kernel)):
        raise BadInput(f"{spec} must be a subclass of pytest_moeperf.Kernel")
    try:
        _validate(adapter)
    except BadInput as error:
        raise BadInput(f"{spec}: {error}") from error
    return adapter


def _validate(adapter: Adapter) -> None:
    name = getattr(adapter, "name", None)
    if not isinstance(name, str) or not re.fullmatch(r"\w+(\.\w+)+", name, re.ASCII):
        raise BadInput(f'set name = "library.kernel", in letters, digits and underscores (it is {name!r})')
    one_of("operation", adapter.operation, OPERATIONS)
    if not getattr(adapter, "formats", None):
        raise BadInput(f"set formats to a tuple of: {', '.join(FORMATS)}")
    for field in ("formats", "groups", "features", "cpu_flags"):
        if not isinstance(value := getattr(adapter, field), tuple | list):
            raise BadInput(f"{field} must be a tuple: write ({value!r},)")
    for weight_format in adapter.formats:
        one_of("format", weight_format, FORMATS)
    for feature in adapter.features:
        one_of("feature", feature, FEATURES)
    if not isinstance(adapter.arithmetic, Arithmetic):
        raise BadInput('arithmetic must be an Arithmetic, such as Arithmetic(activations="int8", group=32)')
    if not isinstance(adapter.hardware, Needs | None):
        raise BadInput('hardware must be a Needs, such as Needs("cuda") or Needs("amx", fallback=True)')
    for method, argument in (("load", "weights"), ("bind", "batch")):
        if getattr(adapter, method) is getattr(Kernel, method):
            raise BadInput(f"define {method}(self, {argument})")
    for method in ("hardware_for", "arithmetic_for", "memory"):
        if not inspect.ismethod(getattr(adapter, method)):
            raise BadInput(f"{method} must be a @classmethod, because it is asked before the worker starts")
    case = Case(op=adapter.operation, format=adapter.formats[0], draws=1, layers=1)
    if not isinstance(adapter.memory(case, 1), Memory):
        raise BadInput("memory() must return a Memory, such as Memory(copy=weight_bytes)")
    if not isinstance(adapter.arithmetic_for(case), Arithmetic):
        raise BadInput("arithmetic_for() must return an Arithmetic")
    if not isinstance(adapter.hardware_for(case), Needs | None):
        raise BadInput("hardware_for() must return a Needs, or None")
