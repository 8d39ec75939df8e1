"""Finding adapters, and telling their authors what to change."""

import inspect
import re
from collections.abc import Callable, Mapping, Sequence
from difflib import get_close_matches
from fnmatch import fnmatchcase
from functools import cache
from importlib import import_module
from importlib.metadata import entry_points
from pathlib import PurePath

import torch

from ..arithmetic import Arithmetic
from ..errors import BadInput, one_of, whole_number
from ..formats import FORMATS
from ..hardware import Needs
from ..memory import Memory
from ..ops.case import OPERATIONS, Case
from .base import FEATURES, Kernel
from .spec import KernelSpec
from .tunables import parse_choices, with_settings

ENTRY_POINTS = "pytest_moeperf.kernels"
# Each of these modules has a list of KERNELS.
BUILT_IN = (
    *("kt", "kt_llamafile", "ggml", "onnxruntime", "transformers", "vllm_cpu", "vllm_triton", "zentorch"),
    *("sglang", "sglang_cpu", "sglang_triton", "flashinfer"),
    *("torch_layer", "torch_export", "torch_gemm", "torch_layouts"),
)
_INPUT_DTYPES = {
    **dict.fromkeys(("x", "routing_weights", "alpha", "out"), (torch.bfloat16, torch.float16, torch.float32)),
    **dict.fromkeys(("ids", "masked_m"), (torch.int32, torch.int64)),
}
_MEMBERS = [name for name in {*vars(Kernel), *Kernel.__annotations__} if not name.startswith("_")]


def registered() -> list[KernelSpec]:
    return [spec for name in BUILT_IN for spec in import_module(f".{name}", __package__).KERNELS] + installed()[0]


@cache
def installed() -> tuple[list[KernelSpec], list[str]]:
    """The kernels that other packages register, and what is wrong with those that cannot be used."""
    specs, problems = [], []
    for entry in entry_points(group=ENTRY_POINTS):
        try:
            specs.append(KernelSpec(import_adapter(entry.value)))
        except BadInput as error:
            problems.append(f"the entry point {entry.name} in {ENTRY_POINTS} is broken: {error}")
    return specs, problems


def select(choices: Sequence[str]) -> list[KernelSpec]:
    """The kernels that names, globs and `module:Class` paths stand for. With no choices, all that are registered."""
    known, broken = registered(), installed()[1]
    if broken and not choices:
        raise BadInput(f"{broken[0]}; mend it, or choose other kernels with --moe-kernel")
    chosen: dict[tuple[str, str], KernelSpec] = {}
    for text in choices or ["*"]:
        text, *setting = text.split("@")
        found = [KernelSpec(import_adapter(text))] if ":" in text else [s for s in known if fnmatchcase(s.name, text)]
        if not found:
            names = ", ".join(dict.fromkeys(spec.name for spec in known))
            raise BadInput("; ".join([f"no kernel matches {text!r}", *broken, f"give module:Class, or one of {names}"]))
        for spec in with_settings(found, parse_choices(setting)):
            if (other := chosen.setdefault((spec.title, spec.adapter.operation), spec)) != spec:
                classes = f"{other.base.__qualname__} and {spec.base.__qualname__}"
                raise BadInput(f"{classes} are both named {spec.name}; rename one")
    return list(chosen.values())


def import_adapter(spec: str) -> type[Kernel]:
    module_name, _, class_name = spec.partition(":")
    if "/" in module_name or module_name.endswith(".py"):
        raise BadInput(
            f"{spec} names a file; give its module, as in {PurePath(module_name).stem}:{class_name}, from its folder"
        )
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


def _check_call(function: Callable[..., object], count: int, advice: str) -> None:
    try:
        inspect.signature(function).bind(*[None] * count)
    except TypeError:
        raise BadInput(advice) from None


def _validate_dtypes(wanted: object) -> None:
    if not isinstance(wanted, Mapping):
        raise BadInput('input_dtypes must be a dict, such as {"ids": torch.int32}')
    for name, dtype in wanted.items():
        if dtype not in (allowed := _INPUT_DTYPES[one_of("name in input_dtypes", name, _INPUT_DTYPES)]):
            raise BadInput(f"input_dtypes takes {' or '.join(map(str, allowed))} for {name}, not {dtype!r}")


def _validate_tunables(adapter: type[Kernel]) -> None:
    tunables, example = adapter.tunables, 'such as {"block": (16, 64, 256)}'
    if not isinstance(tunables, Mapping) or not all(isinstance(v, tuple | list) and v for v in tunables.values()):
        raise BadInput(f"tunables must be a dict of tuples, {example}")
    for name, values in tunables.items():
        if name in _MEMBERS or not hasattr(adapter, str(name)):
            raise BadInput(f"the tunable {name} needs a class attribute of its own, with its usual value")
        if not all(isinstance(value, int | float | str) for value in values):
            raise BadInput(f"the values of the tunable {name} must be numbers or strings, {example}")


def _validate(adapter: type[Kernel]) -> None:
    name = getattr(adapter, "name", None)
    if not isinstance(name, str) or not re.fullmatch(r"\w+(\.\w+)+", name, re.ASCII):
        raise BadInput(f'set name = "library.kernel", in letters, digits and underscores (it is {name!r})')
    one_of("operation", adapter.operation, OPERATIONS)
    if not getattr(adapter, "formats", None):
        raise BadInput(f"set formats to a tuple of: {', '.join(FORMATS)}")
    for field in ("formats", "groups", "features", "cpu_flags", "amx_cpu_flags", "system_libraries"):
        if not isinstance(value := getattr(adapter, field), tuple | list):
            raise BadInput(f"{field} must be a tuple: write ({value!r},)")
    if not isinstance(adapter.requires, str) or not re.fullmatch(r"(\w+(\.\w+)*)?", adapter.requires):
        raise BadInput(f"requires must be the name of one module, as `import` takes it, not {adapter.requires!r}")
    for weight_format in adapter.formats:
        one_of("format", weight_format, FORMATS)
    for feature in adapter.features:
        one_of("feature", feature, FEATURES)
    _validate_dtypes(adapter.input_dtypes)
    _validate_tunables(adapter)
    variables = adapter.amx_environment
    if not isinstance(variables, Mapping) or not all(isinstance(t, str) for pair in variables.items() for t in pair):
        raise BadInput('amx_environment must be a dict of strings, such as {"MY_LIBRARY_ISA": "amx"}')
    if not isinstance(adapter.arithmetic, Arithmetic):
        raise BadInput('arithmetic must be an Arithmetic, such as Arithmetic(activations="int8", group=32)')
    if not isinstance(adapter.hardware, Needs | None):
        raise BadInput('hardware must be a Needs, such as Needs("cuda") or Needs("amx", fallback=True)')
    for method, argument in (("load", "weights"), ("bind", "batch")):
        if getattr(adapter, method) is getattr(Kernel, method):
            raise BadInput(f"define {method}(self, {argument})")
        _check_call(getattr(adapter, method), 2, f"{method} must take (self, {argument})")
    _check_call(adapter, 0, "its __init__ must take no arguments; do the set-up in load(self, weights)")
    # A misspelt declaration would be ignored in silence. Helpers and private names are the author's affair.
    own = [n for n, value in vars(adapter).items() if n not in _MEMBERS and n[0] != "_" and not callable(value)]
    unset = [
        member
        for member in ("arithmetic", "hardware", "operation", "features", "requires", "input_dtypes")
        if member not in vars(adapter)
    ]
    if misspelt := [(n, close[0]) for n in own if (close := get_close_matches(n, unset, 1, 0.88))]:
        raise BadInput("rename {} to {}, or else to something less like it".format(*misspelt[0]))
    for method in ("hardware_for", "arithmetic_for", "pool_width", "memory", "interpreted"):
        if not inspect.ismethod(getattr(adapter, method)):
            raise BadInput(f"{method} must be a @classmethod, because it is asked before the worker starts")
    case = Case(op=adapter.operation, format=adapter.formats[0], draws=1, layers=1)
    if not isinstance(adapter.memory(case, 1), Memory):
        raise BadInput("memory() must return a Memory, such as Memory(copy=weight_bytes)")
    whole_number("the result of pool_width()", adapter.pool_width(case), 1, 1 << 20)
    if not isinstance(adapter.arithmetic_for(case), Arithmetic):
        raise BadInput("arithmetic_for() must return an Arithmetic")
    if not isinstance(adapter.hardware_for(case), Needs | None):
        raise BadInput("hardware_for() must return a Needs, or None")
