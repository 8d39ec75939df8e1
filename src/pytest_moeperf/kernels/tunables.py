"""The settings of a kernel that a user asks for, as in `--moe-param block=16,64`."""

import math
from collections.abc import Mapping, Sequence
from itertools import product

from ..core.errors import BadInput
from .spec import KernelSpec, Threads

# More settings would take hours to check, and no machine has more threads.
MAX_SETTINGS = 256
Choices = Mapping[str, Sequence[str]]
"""By name, the values as they were typed. No values stands for all that the adapter declares."""


def parse_choices(texts: Sequence[str]) -> Choices:
    choices: dict[str, list[str]] = {}
    for text in texts:
        name, equals, values = (part.strip() for part in text.partition("="))
        listed = [value.strip() for value in values.split(",") if value.strip()]
        if not name.isidentifier() or (equals and not listed):
            raise BadInput(
                f"write NAME=VALUES, such as block=16,64,256, or a NAME alone for all its values, not {text!r}"
            )
        choices.setdefault(name, []).extend(listed)
    return choices


def with_settings(specs: Sequence[KernelSpec], choices: Choices) -> list[KernelSpec]:
    """Each kernel in every combination of the values. One that lacks a parameter stays as it is."""
    if unknown := [name for name in choices if not any(name in spec.adapter.tunables for spec in specs)]:
        known = dict.fromkeys(f"{name} of {spec.name}" for spec in specs for name in spec.adapter.tunables)
        cure = f"there is {', '.join(known)}" if known else "an adapter declares its parameters in `tunables`"
        raise BadInput(f"no chosen kernel has a parameter {unknown[0]!r}; {cure}")
    return [variant for spec in specs for variant in _settings_of(spec, choices)]


def on_threads(specs: Sequence[KernelSpec], counts: Sequence[Threads]) -> list[KernelSpec]:
    return [spec.with_threads(threads, named=len(counts) > 1) for threads in counts for spec in specs]


def _settings_of(spec: KernelSpec, choices: Choices) -> list[KernelSpec]:
    own = {name: declared for name, declared in spec.adapter.tunables.items() if name in choices}
    values = {name: dict.fromkeys([_typed(spec, name, text) for text in choices[name]] or own[name]) for name in own}
    if (count := math.prod(map(len, values.values()))) > MAX_SETTINGS:
        raise BadInput(f"{spec.name} would have {count} settings, and the most is {MAX_SETTINGS}; give fewer values")
    return [spec.set_to(**dict(zip(values, chosen, strict=True))) for chosen in product(*values.values())]


def _typed(spec: KernelSpec, name: str, text: str) -> object:
    """A number may be any number. Another value must be one of those declared."""
    declared = spec.adapter.tunables[name]
    if text in (named := {str(value): value for value in declared}):
        return named[text]
    try:
        if (kind := type(declared[0])) in (int, float):
            return kind(text)
    except ValueError:
        pass
    raise BadInput(f"{name} of {spec.name} takes values like {', '.join(named)}, not {text!r}")
