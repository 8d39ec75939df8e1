"""A layer from a config.json, Mistral's params.json or the head of a GGUF file."""

import re
from collections.abc import Callable, Sequence
from dataclasses import replace
from pathlib import Path

from ..core.errors import BadInput
from .activation import with_activation
from .facts import facts_of
from .files import read_json
from .gguf_file import gguf_config, is_gguf
from .model import Model
from .section import SPELLINGS, Section

SWITCHES = ("enable_moe_block", "is_moe", "use_moe")


def read_config(path: Path, layer: int | None = None) -> Model:
    """Where layers differ, this is the first one with experts, unless another is named."""
    return _read(
        path, lambda section: with_activation(replace(_shape(section), facts=facts_of(section)), section, layer)
    )


def read_shape(path: Path) -> Model:
    """For what needs no activation, and so takes a model whose own the suite lacks."""
    return _read(path, _shape)


def _read(path: Path, model_of: Callable[[Section], Model]) -> Model:
    document = gguf_config(path) if is_gguf(path) else read_json(path)
    try:
        return model_of(_experts_section(list(Section("", document).with_inner())))
    except BadInput as error:
        raise BadInput(f"{path}: {error}") from error


def _experts_section(sections: Sequence[Section]) -> Section:
    with_experts = [section for section in sections if (section.number("experts") or 1) > 1]
    if not (sparse := [section for section in with_experts if section.value(*SWITCHES) is not False]):
        names = ", ".join(name for tier in SPELLINGS["experts"] for name in tier)
        if with_experts:
            raise BadInput(
                f"it is a dense model: it has fields for experts, but {with_experts[0].find(*SWITCHES)[0]} is false"
            )
        raise BadInput(f"it is a dense model, or not a model's config: none of {names} gives it experts")
    # An outer section often repeats a few of the fields of an inner one.
    complete = [section for section in sparse if all(map(section.number, SPELLINGS))]
    if not complete:
        missing = next(what for what in SPELLINGS if not sparse[-1].number(what))
        names = ", ".join(name for tier in SPELLINGS[missing] for name in tier)
        raise BadInput(f"it has experts but no {missing}; it needs one of {names}")
    language = [section for section in complete if re.search("text|language|llm", section.path)] or complete
    models = {_shape(section): section.path.rstrip(".") or "the top level" for section in language}
    if len(models) > 1:
        raise BadInput(f"it is ambiguous: {' but '.join(f'{path} is {model}' for model, path in models.items())}")
    return language[0]


def _shape(section: Section) -> Model:
    experts, top_k, hidden, intermediate = (section.number(what) or 0 for what in SPELLINGS)
    return Model(experts, top_k, hidden, intermediate)
