"""Finding adapters: the built-in ones, those that packages register, and those that the user names."""

from collections.abc import Sequence
from fnmatch import fnmatchcase
from functools import cache
from importlib import import_module
from importlib.metadata import entry_points
from pathlib import PurePath

from ..core.errors import BadInput
from .base import Kernel
from .locations import Location
from .lookup import adapter_at
from .spec import KernelSpec
from .tunables import parse_choices, with_settings
from .validation import validate

ENTRY_POINTS = "pytest_moeperf.kernels"
# These packages of `adapters` are registered in this order, which is that of the tests.
BUILT_IN = ("kt", "ggml", "onnxruntime", "transformers", "vllm", "zentorch", "sglang", "flashinfer", "torch")


def registered() -> list[KernelSpec]:
    entries = [entry for name in BUILT_IN for entry in import_module(f"..adapters.{name}", __package__).KERNELS]
    pairs = [entry if isinstance(entry, tuple) else (entry, {}) for entry in entries]
    built_in = [KernelSpec(adapter).with_parameters(**attributes) for adapter, attributes in pairs]
    return [spec.emulating() for spec in built_in + installed()[0]]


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
    """The kernels that names, globs and `module:name` paths stand for. With no choices, all that are registered."""
    known, broken = registered(), installed()[1]
    if broken and not choices:
        raise BadInput(f"{broken[0]}; mend it, or choose other kernels with --moe-kernel")
    chosen: dict[tuple[str, str], KernelSpec] = {}
    for text in choices or ["*"]:
        text, *setting = text.split("@")
        if ":" in text:
            matches = [KernelSpec(import_adapter(text))]
        else:
            matches = [spec for spec in known if fnmatchcase(spec.name, text)]
        if not matches:
            names = ", ".join(dict.fromkeys(spec.name for spec in known))
            cure = f"give module:function, module:Class, or one of {names}"
            raise BadInput("; ".join([f"no kernel matches {text!r}", *broken, cure]))
        for spec in with_settings(matches, parse_choices(setting)):
            if (other := chosen.setdefault((spec.title, spec.adapter.operation), spec)) != spec:
                classes = f"{other.base.__qualname__} and {spec.base.__qualname__}"
                raise BadInput(f"{classes} are both named {spec.name}; rename one")
    return list(chosen.values())


def names_by_choice(choices: Sequence[str]) -> dict[str, list[str]]:
    return {choice: [spec.name for spec in select([choice])] for choice in choices}


def import_adapter(text: str) -> type[Kernel]:
    """It takes `module:Class` or `module:function`."""
    location = Location.parse(text)
    module, name = location
    if "/" in module or module.endswith(".py"):
        raise BadInput(f"{text} names a file; give its module, as in {PurePath(module).stem}:{name}, from its folder")
    try:
        import_module(module)
    except BadInput as error:
        # A mistake in a call of `as_kernel` shows as its module is imported.
        raise BadInput(f"{text}: {error}") from error
    except Exception as error:
        raise BadInput(f"cannot import {module!r}: {type(error).__name__}: {error}") from error
    try:
        location.load()
    except AttributeError:
        raise BadInput(f"module {module} has no class or function {name!r}") from None
    try:
        adapter = adapter_at(location)
        validate(adapter)
    except BadInput as error:
        raise BadInput(f"{text}: {error}") from error
    return adapter
