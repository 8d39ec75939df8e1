"""What people write for a model: a preset, a shape, a config.json, a folder or a hub id."""

import os
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

from ..core.errors import BadInput
from .config import read_config
from .files import ModelFiles
from .model import ACTIVATION_SETTINGS, LIMITS, Facts, Model
from .router import Router

EXAMPLE = "experts=8,top_k=2,hidden=1024,intermediate=512"
_EXACT = {"gpt-oss": ("mxfp4", "gguf_mxfp4"), "deepseek-v3": ("fp8_block",), "kimi-k2": ("fp8_block",)}
# The others have a softmax, and renormalize.
_ROUTERS = {
    "deepseek-v3": Router(scoring="sigmoid", bias=True, num_expert_group=8, topk_group=4, scale=2.5),
    "deepseek-v2-lite": Router(renormalize=False),
    "glm-4.5-air": Router(scoring="sigmoid", bias=True),
    "kimi-k2": Router(scoring="sigmoid", bias=True, scale=2.827),
    "llama-4-scout": Router(scoring="sigmoid", renormalize=False),
    "nemotron-3-nano": Router(scoring="sigmoid", bias=True, scale=2.5),
}
# docs/models.md gives the source of each.
# After each come its layers with experts, its shared experts, and the millions of its other and of its output weights.
PRESETS = {
    model.name: replace(
        model,
        facts=Facts(
            moe_layers=layers,
            shared_experts=shared,
            other_weights=others * 10**6 or None,
            output_weights=output * 10**6,
            router=_ROUTERS.get(model.name, Router()),
            exact_formats=next((names for family, names in _EXACT.items() if model.name.startswith(family)), ()),
        ),
    )
    for model, layers, shared, others, output in (
        (Model(256, 8, 7168, 2048, "deepseek-v3"), 58, 1, 15260, 927),
        (Model(64, 6, 2048, 1408, "deepseek-v2-lite"), 26, 2, 892, 210),
        (Model(128, 8, 4096, 1408, "glm-4.5-air"), 45, 1, 5950, 621),
        (Model(32, 4, 2880, 2880, "gpt-oss-20b", activation="swiglu_oai", limit=7, biases=True), 24, 0, 639, 579),
        (Model(128, 4, 2880, 2880, "gpt-oss-120b", activation="swiglu_oai", limit=7, biases=True), 36, 0, 969, 579),
        (Model(384, 8, 7168, 2048, "kimi-k2"), 60, 1, 9370, 1174),
        (Model(16, 1, 5120, 8192, "llama-4-scout", weights_on_input=True), 48, 1, 9060, 1034),
        (Model(8, 2, 4096, 14336, "mixtral-8x7b"), 32, 0, 1343, 131),
        (Model(128, 6, 2688, 1856, "nemotron-3-nano", activation="relu2"), 23, 1, 0, 0),
        (Model(128, 8, 2048, 768, "qwen3-30b-a3b"), 48, 0, 919, 311),
        (Model(128, 8, 4096, 1536, "qwen3-235b-a22b"), 94, 0, 6750, 622),
        (Model(512, 10, 2048, 512, "qwen3-next-80b-a3b"), 48, 1, 0, 0),
    )
}
_SETTINGS = ("limit", "up_limit", "alpha")
# A shape may have these too, each read in its own way.
_FURTHER: dict[str, Callable[[str], object]] = {
    "activation": str,
    **dict.fromkeys(_SETTINGS, float),
    **dict.fromkeys(
        ("biases", "weights_on_input"), lambda text: {"true": True, "false": False}.get(text.lower(), text)
    ),
}


def parse_model(spec: str, folder: Path = Path(), layer: int | None = None) -> Model:
    """Paths are relative to `folder`. The layer matters only where a config's layers differ."""
    spec = spec.strip()
    if preset := PRESETS.get(spec.lower()):
        return preset
    # Path would raise on a name that is too long.
    if "/" in spec or spec.endswith((".json", ".gguf")) or (spec and os.path.exists(folder / spec)):  # noqa: PTH110
        model = read_config((files := ModelFiles.at(spec, folder)).config(), layer)
        return replace(model, facts=replace(model.facts, title=files.title))
    if "=" not in spec:
        raise BadInput(
            f"unknown model {spec!r}; give a preset ({', '.join(PRESETS)}), a config.json, a model's folder, "
            f"a GGUF file, a hub id, or a shape like {EXAMPLE}"
        )
    return _parse_shape(spec)


def _parse_shape(spec: str) -> Model:
    shape: dict[str, Any] = {}
    for part in filter(str.strip, spec.split(",")):
        field, _, value = (piece.strip() for piece in part.partition("="))
        if field not in LIMITS and field not in _FURTHER:
            raise BadInput(f"unknown field {field!r}; a shape looks like {EXAMPLE}, and may have {', '.join(_FURTHER)}")
        if field in shape:
            raise BadInput(f"{field} is given twice in {spec!r}")
        shape[field] = value
        # Text that is no number stays as it is, and the model then names it as the mistake.
        with suppress(ValueError):
            shape[field] = _FURTHER.get(field, int)(value[:40])
    if missing := [field for field in LIMITS if field not in shape]:
        raise BadInput(f"{spec!r} lacks {' and '.join(missing)}; a shape looks like {EXAMPLE}")
    model = Model(**shape)
    settings = ACTIVATION_SETTINGS[model.activation]
    if unused := [name for name in _SETTINGS if name in shape and name not in settings]:
        raise BadInput(f"the activation {model.activation} has no {unused[0]}; name one that does with activation=")
    if settings == ("limit",) and not model.limit:
        raise BadInput(f"{model.activation} needs a limit, such as limit=10")
    return model
