"""The shape of one MoE layer."""

from dataclasses import dataclass, field, replace

from ..errors import BadInput, whole_number

LIMITS = {"experts": 1 << 16, "top_k": 1 << 10, "hidden": 1 << 20, "intermediate": 1 << 20}
MAX_RANKS = 1 << 10


@dataclass(frozen=True)
class Model:
    """One MoE layer: each token goes to `top_k` of the `experts`, which widen `hidden` values to `intermediate`."""

    experts: int
    top_k: int
    hidden: int
    intermediate: int
    name: str = ""
    activation: str = field(default="silu", kw_only=True)
    """The model's own. Where the suite does not have it, the shape runs with SiLU and the header says so."""

    def __post_init__(self) -> None:
        for name, limit in LIMITS.items():
            whole_number(name, getattr(self, name), 1, limit)
        if self.top_k > self.experts:
            raise BadInput(f"top_k ({self.top_k}) cannot exceed experts ({self.experts})")

    def __str__(self) -> str:
        return self.name or f"e{self.experts}k{self.top_k}h{self.hidden}i{self.intermediate}"


def rank_share(model: Model, tp: int, ep: int) -> Model:
    """Tensor parallelism divides each expert's width, and expert parallelism the experts."""
    if model.intermediate % tp:
        raise BadInput(f"{tp} tensor-parallel ranks cannot share {model}'s expert width of {model.intermediate}")
    if model.experts % ep:
        raise BadInput(f"{ep} expert-parallel ranks cannot share {model}'s {model.experts} experts")
    shares = [f"{kind}{ranks}" for kind, ranks in (("tp", tp), ("ep", ep)) if ranks > 1]
    name = "_".join([model.name, *shares]) if model.name else ""
    experts = model.experts // ep
    return replace(
        model, experts=experts, top_k=min(model.top_k, experts), intermediate=model.intermediate // tp, name=name
    )
