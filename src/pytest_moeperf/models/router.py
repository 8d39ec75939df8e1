"""The settings of a router. checkpoints/router.py has its formulas."""

from dataclasses import dataclass

from ..core.errors import BadInput, one_of, size_up_to, true_or_false, whole_number

SCORINGS = ("softmax", "sigmoid", "sqrtsoftplus", "softmax_of_chosen")
ROUTER_FEATURES = (*SCORINGS[1:], "selection_bias", "expert_groups", "routed_scale")
# These are far above any real model's.
MAX_SCALE, MAX_GROUPS = 1e4, 256


@dataclass(frozen=True, kw_only=True)
class Router:
    """How logits become ids and routing weights. The default is a softmax whose top-k is renormalized."""

    scoring: str = "softmax"
    """softmax, sigmoid, sqrtsoftplus, or softmax_of_chosen, which ranks the logits themselves."""
    renormalize: bool = True
    bias: bool = False
    """Each expert has a number that is added to its score for the selection, and not for its weight."""
    num_expert_group: int = 1
    topk_group: int = 1
    """A token's experts all come from this many of the groups."""
    scale: float = 1
    """The last step multiplies the weights by this."""

    def __post_init__(self) -> None:
        one_of("scoring", self.scoring, SCORINGS)
        true_or_false("renormalize", self.renormalize)
        true_or_false("bias", self.bias)
        whole_number("num_expert_group", self.num_expert_group, 1, MAX_GROUPS)
        whole_number("topk_group", self.topk_group, 1, self.num_expert_group)
        if not size_up_to("scale", self.scale, MAX_SCALE):
            raise BadInput("scale must be above 0")

    @property
    def has_groups(self) -> bool:
        return self.topk_group < self.num_expert_group

    @property
    def features(self) -> list[str]:
        """What a kernel must declare to be given this router."""
        used = {
            self.scoring: self.scoring != "softmax",
            "selection_bias": self.bias,
            "expert_groups": self.has_groups,
            "routed_scale": self.scale != 1,
        }
        return [name for name, applies in used.items() if applies]

    def why_not_for(self, experts: int, top_k: int) -> str | None:
        if self.has_groups and experts % self.num_expert_group:
            return f"{experts} experts do not divide into {self.num_expert_group} groups"
        if self.has_groups and experts // self.num_expert_group * self.topk_group < top_k:
            return (
                f"{self.topk_group} of {self.num_expert_group} groups have fewer than {top_k} of the {experts} experts"
            )
        return None
