"""What people write for a model: a preset, a shape, a config.json, a folder or a hub id."""

import os
from pathlib import Path

from ..errors import BadInput, whole_number
from .config import read_config
from .files import ModelFiles
from .model import LIMITS, Model

EXAMPLE = "experts=8,top_k=2,hidden=1024,intermediate=512"
# docs/models.md gives the source of each.
PRESETS = {
    model.name: model
    for model in (
        Model(256, 8, 7168, 2048, "deepseek-v3"),
        Model(64, 6, 2048, 1408, "deepseek-v2-lite"),
        Model(128, 8, 4096, 1408, "glm-4.5-air"),
        Model(32, 4, 2880, 2880, "gpt-oss-20b", activation="a clamped SwiGLU"),
        Model(384, 8, 7168, 2048, "kimi-k2"),
        Model(8, 2, 4096, 14336, "mixtral-8x7b"),
        Model(128, 8, 2048, 768, "qwen3-30b-a3b"),
        Model(128, 8, 4096, 1536, "qwen3-235b-a22b"),
    )
}


def parse_model(spec: str, folder: Path = Path()) -> Model:
    """Paths are relative to `folder`."""
    spec = spec.strip()
    if preset := PRESETS.get(spec.lower()):
        return preset
    # Path would raise on a name that is too long.
    if "/" in spec or spec.endswith(".json") or (spec and os.path.exists(folder / spec)):  # noqa: PTH110
        return read_config(ModelFiles.at(spec, folder).config())
    if "=" not in spec:
        raise BadInput(
            f"unknown model {spec!r}; give a preset ({', '.join(PRESETS)}), a config.json, a model's folder, "
            f"a hub id, or a shape like {EXAMPLE}"
        )
    return _parse_shape(spec)


def _parse_shape(spec: str) -> Model:
    shape: dict[str, int] = {}
    for part in filter(str.strip, spec.split(",")):
        field, _, value = (piece.strip() for piece in part.partition("="))
        if field not in LIMITS:
            raise BadInput(f"unknown field {field!r}; a shape looks like {EXAMPLE}")
        if field in shape:
            raise BadInput(f"{field} is given twice in {spec!r}")
        shape[field] = whole_number(
            field, int(value) if value.isdecimal() and len(value) < 20 else value, 1, LIMITS[field]
        )
    if missing := [field for field in LIMITS if field not in shape]:
        raise BadInput(f"{spec!r} lacks {' and '.join(missing)}; a shape looks like {EXAMPLE}")
    return Model(shape["experts"], shape["top_k"], shape["hidden"], shape["intermediate"])
