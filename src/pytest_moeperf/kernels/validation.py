"""Telling the author of an adapter what to change."""

import inspect
import re
from collections.abc import Mapping
from dataclasses import replace
from difflib import get_close_matches
from typing import Any

import torch

from ..core.arithmetic import Arithmetic
from ..core.errors import BadInput, one_of, whole_number
from ..core.hardware import Needs
from ..core.memory import Memory
from ..formats import FORMATS
from ..ops.calibration import CALIBRATED
from ..ops.case import DEFAULT_OPERATION, OPERATIONS, Case
from .base import FEATURES, SKIPPED_IDS, Kernel

MEMBERS = [name for name in {*vars(Kernel), *Kernel.__annotations__} if not name.startswith("_")]
_TUPLES = (
    "formats",
    "mixed_formats",
    "groups",
    "features",
    "switches",
    "cpu_flags",
    "amx_cpu_flags",
    "system_libraries",
)
# The type of each member, or of what a method returns, and how to write one.
_TYPES: dict[str, tuple[Any, str]] = {
    "input_dtypes": (Mapping, 'a dict, such as {"ids": torch.int32}'),
    "tunables": (Mapping, 'a dict of tuples, such as {"block": (16, 64, 256)}'),
    "arithmetic": (Arithmetic, 'an Arithmetic, such as Arithmetic(activations="int8", group=32)'),
    "hardware": (Needs | None, 'a Needs, such as Needs("cuda") or Needs("amx", fallback=True)'),
}
_INPUT_DTYPES = {
    **dict.fromkeys(("x", "routing_weights", "alpha", "out", "logits"), (torch.bfloat16, torch.float16, torch.float32)),
    **dict.fromkeys(("ids", "masked_m"), (torch.int32, torch.int64)),
}
# At this likeness `feature` is taken for `features`, and `operator` is not taken for `operation`.
_LIKENESS = 0.88


def validate(adapter: type[Kernel]) -> None:
    name = getattr(adapter, "name", None)
    if not isinstance(name, str) or not re.fullmatch(r"\w+(\.\w+)+", name, re.ASCII):
        raise BadInput(f'set name = "library.kernel", in letters, digits and underscores (it is {name!r})')
    if not getattr(adapter, "formats", None):
        raise BadInput(f"set formats to a tuple of: {', '.join(FORMATS)}")
    tuples = {member: (tuple | list, f"a tuple: write ({getattr(adapter, member)!r},)") for member in _TUPLES}
    for member, (kind, example) in (tuples | _TYPES).items():
        if not isinstance(getattr(adapter, member), kind):
            raise BadInput(f"{member} must be {example}")
    if not isinstance(adapter.requires, str) or not re.fullmatch(r"(\w+(\.\w+)*)?", adapter.requires):
        raise BadInput(f"requires must be the name of one module, as `import` takes it, not {adapter.requires!r}")
    # A misspelt declaration would be ignored in silence. Helpers and private names are the author's affair.
    own = [n for n, value in vars(adapter).items() if n not in MEMBERS and n[0] != "_" and not callable(value)]
    unset = {"arithmetic", "hardware", "operation", "features", "requires", "input_dtypes"} - set(vars(adapter))
    if misspelt := [(n, close[0]) for n in own if (close := get_close_matches(n, unset, 1, _LIKENESS))]:
        raise BadInput("rename {} to {}, or else to something less like it".format(*misspelt[0]))
    _validate_values(adapter)
    _validate_methods(adapter)


def checked_variables(what: str, given: object) -> tuple[tuple[str, str], ...]:
    pairs = tuple(given.items()) if isinstance(given, Mapping) else ((None, None),)
    if not all(isinstance(n, str) and isinstance(v, str) and n.isidentifier() and "\0" not in v for n, v in pairs):
        raise BadInput(f'{what} must be a dict of strings, such as {{"MY_LIBRARY_ISA": "amx"}}')
    return tuple((str(name), str(value)) for name, value in pairs)


def _validate_values(adapter: type[Kernel]) -> None:
    one_of("operation", adapter.operation, OPERATIONS)
    for weight_format in (*adapter.formats, *adapter.mixed_formats):
        one_of("format", weight_format, FORMATS)
    for feature in adapter.features:
        one_of("feature", feature, FEATURES)
    for switch in adapter.switches:
        if not (isinstance(switch, str) and switch.isidentifier()):
            raise BadInput(f"each of switches must be a name in letters, digits and underscores, not {switch!r}")
    one_of("skipped_id", adapter.skipped_id, SKIPPED_IDS)
    if adapter.alignment not in (1 << power for power in range(13)):
        raise BadInput(f"alignment must be a power of two up to 4096, not {adapter.alignment!r}")
    whole_number("padding", adapter.padding, 0, 1 << 20)
    for name, dtype in adapter.input_dtypes.items():
        if dtype not in (allowed := _INPUT_DTYPES[one_of("name in input_dtypes", name, _INPUT_DTYPES)]):
            raise BadInput(f"input_dtypes takes {' or '.join(map(str, allowed))} for {name}, not {dtype!r}")
    checked_variables("amx_environment", adapter.amx_environment)
    for name, values in adapter.tunables.items():
        if not (isinstance(values, tuple | list) and values):
            raise BadInput(f"tunables must be {_TYPES['tunables'][1]}")
        if name in MEMBERS or not hasattr(adapter, str(name)):
            raise BadInput(f"the tunable {name} needs a class attribute of its own, with its usual value")
        if not all(isinstance(value, int | float | str) for value in values):
            raise BadInput(f"the values of the tunable {name} must be numbers or strings, such as (16, 64, 256)")


def _validate_methods(adapter: type[Kernel]) -> None:
    for method, argument in (("load", "weights"), ("bind", "batch")):
        is_needed = method == "bind" or OPERATIONS[adapter.operation].has_weights
        if is_needed and getattr(adapter, method) is getattr(Kernel, method):
            raise BadInput(f"define {method}(self, {argument})")
        _check_call(getattr(adapter, method), 2, f"{method} must take (self, {argument})")
    _check_call(adapter, 0, "its __init__ must take no arguments; do the set-up in load(self, weights)")
    if hasattr(adapter, "interpreted"):
        # To ignore it would be to time a simulator.
        raise BadInput("remove interpreted(), and check a Triton kernel without a GPU with --moe-emulate=cuda")
    for method in ("hardware_for", "arithmetic_for", "pool_width", "memory"):
        if not inspect.ismethod(getattr(adapter, method)):
            raise BadInput(f"{method} must be a @classmethod, because it is asked before the worker starts")
    case = Case(op=adapter.operation, format=adapter.formats[0], draws=1, layers=1)
    if not isinstance(adapter.memory(case, 1), Memory):
        raise BadInput("memory() must return a Memory, such as Memory(copy=weight_bytes)")
    whole_number("the result of pool_width()", adapter.pool_width(case), 1, 1 << 20)
    for member in ("arithmetic", "hardware"):
        if not isinstance(getattr(adapter, f"{member}_for")(case), _TYPES[member][0]):
            raise BadInput(f"{member}_for() must return {_TYPES[member][1]}")
    for weight_format in adapter.formats:
        has_scales = adapter.operation == DEFAULT_OPERATION and weight_format in CALIBRATED
        if not has_scales and adapter.arithmetic_for(replace(case, format=weight_format)).static_scales:
            raise BadInput(
                f"its arithmetic has static_scales, but a {adapter.operation} in {weight_format} has no input_scales; "
                f"only layers in {' and '.join(CALIBRATED)} do"
            )


def _check_call(function: Any, count: int, advice: str) -> None:
    try:
        inspect.signature(function).bind(*[None] * count)
    except TypeError:
        raise BadInput(advice) from None
