"""A layer's shape from a config.json, by its fields and never by the name of its architecture."""

import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from ..errors import BadInput, whole_number
from .files import read_json
from .model import LIMITS, Model

# For each number, tiers of spellings. A later tier counts only if no earlier one is given.
SPELLINGS = {
    "experts": [("n_routed_experts", "num_routed_experts"), ("num_local_experts", "num_experts", "moe_num_experts")],
    "top_k": [
        ("num_experts_per_tok", "num_experts_per_token", "experts_per_token", "num_selected_experts"),
        ("moe_topk", "moe_top_k", "moe_k", "top_k_experts", "moe_router_topk", "router_top_k"),
    ],
    # Some families project tokens to a narrower space before the experts.
    "hidden": [
        ("moe_latent_size", "moe_hidden_size", "routed_expert_hidden_size"),
        ("hidden_size",),
        ("d_model", "n_embd"),
    ],
    "intermediate": [
        ("moe_intermediate_size", "expert_intermediate_size", "expert_ffn_hidden_size", "moe_ffn_hidden_size"),
        ("intermediate_size",),
        ("ffn_hidden_size", "ffn_dim", "d_ff"),
    ],
}
ACTIVATIONS = ("mlp_hidden_act", "hidden_act", "hidden_activation", "activation_function", "ffn_act_fn", "dense_act_fn")
NOT_LANGUAGE = re.compile(r"vision|visual|audio|talker|speech|image|quantization")
MAX_DEPTH = 6


@dataclass(frozen=True)
class _Section:
    path: str
    fields: dict[str, Any]
    parent: "_Section | None"

    def number(self, what: str) -> int | None:
        for tier in SPELLINGS[what]:
            given = {name: self._one(name, what) for name in tier if self.fields.get(name) not in (None, 0)}
            if len(set(given.values())) > 1:
                raise BadInput(f"it is ambiguous: {' but '.join(f'{self.path}{n} is {v}' for n, v in given.items())}")
            if given:
                return given.popitem()[1]
        # DBRX keeps the hidden width outside its experts' section.
        return self.parent.number(what) if self.parent and what == "hidden" else None

    def activation(self) -> str:
        if any(self.fields.get(name) for name in ("swiglu_limit", "swiglu_alpha")):
            return "a clamped SwiGLU"
        named = next((self.fields[name] for name in ACTIVATIONS if self.fields.get(name)), None)
        if named is None:
            return self.parent.activation() if self.parent else "silu"
        name = re.sub(r"\W", "_", str(named.get("name", "silu") if isinstance(named, dict) else named).lower())[:40]
        return "silu" if name in ("swish", "swiglu") else name

    def _one(self, name: str, what: str) -> int:
        value = self.fields[name]
        if isinstance(value, list) and value:
            if any(each != value[0] for each in value):
                raise BadInput(f"it is ambiguous: {self.path}{name} lists different values; give the shape instead")
            value = value[0]
        whole = int(value) if isinstance(value, float) and value.is_integer() else value
        return whole_number(self.path + name, whole, 1, LIMITS[what])


def read_config(path: Path) -> Model:
    document = read_json(path)
    try:
        return _model(list(_sections(_Section("", document, None))))
    except BadInput as error:
        raise BadInput(f"{path}: {error}") from error


def _model(sections: Sequence[_Section]) -> Model:
    sparse = [s for s in sections if (s.number("experts") or 1) > 1 and s.fields.get("enable_moe_block") is not False]
    if not sparse:
        names = ", ".join(name for tier in SPELLINGS["experts"] for name in tier)
        raise BadInput(f"it is a dense model, or not a model's config: none of {names} gives it experts")
    # An outer section often repeats a few of the fields of an inner one.
    complete = [section for section in sparse if all(map(section.number, SPELLINGS))]
    if not complete:
        missing = next(what for what in SPELLINGS if not sparse[-1].number(what))
        names = ", ".join(name for tier in SPELLINGS[missing] for name in tier)
        raise BadInput(f"it has experts but no {missing}; it needs one of {names}")
    language = [section for section in complete if re.search("text|language|llm", section.path)] or complete
    models = {_shape(section): section.path.rstrip(".") or "the top level" for section in language}
    if len(set(map(str, models))) > 1:
        raise BadInput(f"it is ambiguous: {' but '.join(f'{path} is {model}' for model, path in models.items())}")
    return next(iter(models))


def _shape(section: _Section) -> Model:
    experts, top_k, hidden, intermediate = (section.number(what) or 0 for what in SPELLINGS)
    return Model(experts, top_k, hidden, intermediate, activation=section.activation())


def _sections(section: _Section, depth: int = 0) -> Iterator[_Section]:
    yield section
    for name, value in section.fields.items():
        if isinstance(value, dict) and depth < MAX_DEPTH and not NOT_LANGUAGE.search(name):
            yield from _sections(_Section(f"{section.path}{name}.", value, section), depth + 1)
