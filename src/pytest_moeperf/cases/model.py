"""The shape of one MoE layer."""

from dataclasses import dataclass

from ..errors import BadInput, whole_number

LIMITS = {"experts": 1 << 16, "top_k": 1 << 10, "hidden": 1 << 20, "intermediate": 1 << 20}
EXAMPLE = "experts=8,top_k=2,hidden=1024,intermediate=512"


@dataclass(frozen=True)
class Model:
    experts: int
    top_k: int
    hidden: int
    intermediate: int
    name: str = ""

    def __post_init__(self) -> None:
        for field, limit in LIMITS.items():
            whole_number(field, getattr(self, field), 1, limit)
        if self.top_k > self.experts:
            raise BadInput(f"top_k ({self.top_k}) cannot exceed experts ({self.experts})")

    def __str__(self) -> str:
        return self.name or f"e{self.experts}k{self.top_k}h{self.hidden}i{self.intermediate}"


PRESETS = {
    model.name: model
    for model in (
        Model(256, 8, 7168, 2048, "deepseek-v3"),
        Model(384, 8, 7168, 2048, "kimi-k2"),
    )
}


def parse_model(spec: str) -> Model:
    """A preset's name, or an explicit shape."""
    if preset := PRESETS.get(spec.strip().lower()):
        return preset
    if "=" not in spec:
        raise BadInput(f"unknown model {spec!r}; give a preset ({', '.join(PRESETS)}) or a shape like {EXAMPLE}")
    shape: dict[str, int] = {}
    for part in filter(str.strip, spec.split(",")):
        field, _, value = (piece.strip() for piece in part.partition("="))
        if field not in LIMITS:
            raise BadInput(f"unknown field {field!r}; a shape looks like {EXAMPLE}")
        if field in shape:
            raise BadInput(f"{field} is given twice in {spec!r}")
        shape[field] = whole_number(field, int(value) if value[:20].isdecimal() else value, 1, LIMITS[field])
    if missing := [field for field in LIMITS if field not in shape]:
        raise BadInput(f"{spec!r} lacks {' and '.join(missing)}; a shape looks like {EXAMPLE}")
    return Model(shape["experts"], shape["top_k"], shape["hidden"], shape["intermediate"])
