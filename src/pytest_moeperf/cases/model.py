"""The shape of one MoE layer."""

from dataclasses import dataclass, field, replace

from ..errors import BadInput, whole_number

LIMITS = {"experts": 1 << 16, "top_k": 1 << 10, "hidden": 1 << 20, "intermediate": 1 << 20}


@dataclass(frozen=True)
class Model:
    experts: int
    top_k: int
    hidden: int
    intermediate: int
    name: str = ""
    activation: str = field(default="silu", kw_only=True, compare=False)
    """The model's own. The suite always runs SiLU."""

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
    name = model.name and model.name + f"_tp{tp}" * (tp > 1) + f"_ep{ep}" * (ep > 1)
    experts = model.experts // ep
    return replace(
        model, experts=experts, top_k=min(model.top_k, experts), intermediate=model.intermediate // tp, name=name
    )


def activation_note(model: Model) -> str | None:
    return (
        None
        if model.activation == "silu"
        else f"{model} uses {model.activation}, but the suite runs its shape with SiLU"
    )
