"""The shape of one MoE layer."""

from dataclasses import dataclass, field, replace

from ..core.errors import BadInput, size_up_to, true_or_false, whole_number
from ..core.limits import MAX_RANKS
from .router import Router

# These are far above any real model. They turn a typing mistake or a broken config into a message.
LIMITS = {"experts": 1 << 16, "top_k": 1 << 10, "hidden": 1 << 20, "intermediate": 1 << 20}
MAX_LIMIT = 1e4
# The suite's activations, with the fields of a model that each one reads. ops/forward.py has their formulas.
ACTIVATION_SETTINGS: dict[str, tuple[str, ...]] = {
    **dict.fromkeys(("silu", "gelu", "gelu_tanh", "relu2", "ungated_gelu"), ()),
    **dict.fromkeys(("clamped_silu", "silu_then_clamp"), ("limit",)),
    "swiglu_oai": ("limit", "alpha"),
    "soft_caps": ("limit", "up_limit"),
}
# These are their names in vLLM, and then all the other names that they have there and in configs.
VLLM_ACTIVATIONS = {"swiglu_oai": "swigluoai", "relu2": "relu2_no_mul", "ungated_gelu": "gelu_no_mul"}
ACTIVATION_SYNONYMS = {other: name for name, other in VLLM_ACTIVATIONS.items()}
ACTIVATION_SYNONYMS |= dict.fromkeys(("swish", "swiglu"), "silu") | {"geglu": "gelu", "squared_relu": "relu2"}
ACTIVATION_SYNONYMS |= dict.fromkeys(("gelu_pytorch_tanh", "gelu_new", "gelu_fast"), "gelu_tanh")


@dataclass(frozen=True, kw_only=True)
class Facts:
    """What is known of the model around a layer. Only a router kernel computes any of it."""

    title: str = ""
    """The name of its file, folder or repository. It is for readers, and ids go by the shape."""
    moe_layers: int | None = None
    shared_experts: int = 0
    other_weights: int | None = None
    """Those that every token meets besides the routed experts and the output matrix: attention, mostly."""
    output_weights: int = 0
    quantization: str | None = None
    quant_method: str | None = None
    """The tool whose layout its tensors have, as its config names it."""
    exact_formats: tuple[str, ...] = ()
    """The formats that hold its published experts without loss, if those are quantized."""
    router: Router = field(default_factory=Router)
    guesses_scoring: bool = False
    """No config says how the router scores, so that is sigmoid with a bias, and softmax without."""
    notes: tuple[str, ...] = ()
    """What was assumed, left out or not understood."""

    def router_with(self, bias: bool) -> Router:
        """A checkpoint's tensors know better than its config whether there is a bias."""
        guess = "sigmoid" if bias else "softmax"
        return replace(self.router, bias=bias, scoring=guess if self.guesses_scoring else self.router.scoring)


@dataclass(frozen=True)
class Model:
    """One MoE layer: each token goes to `top_k` of the `experts`, which widen `hidden` values to `intermediate`."""

    experts: int
    top_k: int
    hidden: int
    intermediate: int
    name: str = ""
    activation: str = field(default="silu", kw_only=True)
    limit: float = field(default=0, kw_only=True)
    """Where an activation clamps, or its soft cap on the gate."""
    up_limit: float = field(default=0, kw_only=True)
    """The soft cap on up."""
    alpha: float = field(default=1.702, kw_only=True)
    """The slope of the sigmoid in `swiglu_oai`."""
    biases: bool = field(default=False, kw_only=True)
    weights_on_input: bool = field(default=False, kw_only=True)
    """Routing weights scale an expert's input, and not its output."""
    ep: int = field(default=1, kw_only=True)
    """The ranks of expert parallelism. Each holds `experts`, and a token chooses among those of them all."""
    facts: Facts = field(default=Facts(), kw_only=True, compare=False, repr=False)

    def __post_init__(self) -> None:
        for name, limit in LIMITS.items():
            whole_number(name, getattr(self, name), 1, limit)
        for name in ("limit", "up_limit", "alpha"):
            size_up_to(name, getattr(self, name), MAX_LIMIT)
        for name in ("biases", "weights_on_input"):
            true_or_false(name, getattr(self, name))
        if self.top_k > self.experts * whole_number("ep", self.ep, 1, MAX_RANKS):
            raise BadInput(f"top_k ({self.top_k}) cannot exceed experts ({self.experts * self.ep})")
        if self.activation not in ACTIVATION_SETTINGS:
            has = ", ".join(ACTIVATION_SETTINGS)
            raise BadInput(f"the suite lacks the activation {self.activation!r}, and has {has}. {self.shape_alone()}")

    def shape_alone(self) -> str:
        """The advice that ends the refusal of a layer."""
        shape = ",".join(f"{name}={getattr(self, name)}" for name in LIMITS)
        return f"To run the shape alone, with SiLU, give the model as {shape}"

    @property
    def title(self) -> str | None:
        """What readers know it by, if it has no name and its ids give only the shape."""
        return None if self.name else self.facts.title or None

    def __str__(self) -> str:
        ranks = f"_ep{self.ep}" if self.ep > 1 else ""
        return self.name or f"e{self.experts}k{self.top_k}h{self.hidden}i{self.intermediate}{ranks}"


def rank_share(model: Model, tp: int, ep: int) -> Model:
    """Tensor parallelism divides each expert's width, and expert parallelism the experts."""
    if model.intermediate % tp:
        raise BadInput(f"{tp} tensor-parallel ranks cannot share {model}'s expert width of {model.intermediate}")
    if model.experts % ep:
        raise BadInput(f"{ep} expert-parallel ranks cannot share {model}'s {model.experts} experts")
    shares = [f"{kind}{ranks}" for kind, ranks in (("tp", tp), ("ep", ep)) if ranks > 1]
    name = "_".join([model.name, *shares]) if model.name else ""
    facts = replace(model.facts, title="_".join([model.facts.title, *shares])) if model.facts.title else model.facts
    experts, width = model.experts // ep, model.intermediate // tp
    return replace(model, experts=experts, ep=model.ep * ep, intermediate=width, name=name, facts=facts)
