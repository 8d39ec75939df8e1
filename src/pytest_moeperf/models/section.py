"""One section of a config, and the ways in which families spell a layer's shape there."""

import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass

from ..core.errors import BadInput, whole_number
from .model import LIMITS

# For each number, tiers of spellings. A later tier counts only if no earlier one is given.
SPELLINGS = {
    "experts": [("n_routed_experts", "num_routed_experts"), ("num_local_experts", "num_experts", "moe_num_experts")],
    "top_k": [
        ("num_experts_per_tok", "num_experts_per_token", "experts_per_token", "num_selected_experts"),
        ("moe_topk", "moe_top_k", "moe_k", "top_k_experts", "moe_router_topk", "router_top_k"),
        ("n_activated_experts",),
    ],
    # Some families project tokens to a narrower space before the experts.
    "hidden": [
        ("moe_latent_size", "moe_hidden_size", "routed_expert_hidden_size"),
        ("hidden_size",),
        ("d_model", "n_embd", "dim"),
    ],
    "intermediate": [
        ("moe_intermediate_size", "expert_intermediate_size", "expert_ffn_hidden_size", "moe_ffn_hidden_size"),
        ("expert_hidden_dim", "moe_inter_dim"),
        ("intermediate_size",),
        ("ffn_hidden_size", "ffn_dim", "d_ff", "hidden_dim"),
    ],
}
# In these families, `ffn_hidden_size` is the width of so many matrices: of up alone, or of gate and up together.
MATRICES_IN_FFN_HIDDEN_SIZE = {"dbrx": 1, "zaya": 2}
NOT_LANGUAGE = re.compile(r"vision|visual|audio|talker|speech|image|quantization")
# Real configs nest their experts at most three sections deep.
MAX_DEPTH = 6
# No config has this field. It lists what a file or a family has that the suite cannot compute.
NOT_UNDERSTOOD = "keys not understood"
_GPT_OSS = {"swiglu_alpha": 1.702, "swiglu_limit": 7, "expert_biases": True}
_BIASED = {"use_expert_bias": True}
_BIASED_FAMILIES = (
    *("afmoe", "axk2", "bailing_hybrid", "deepseek_v3", "deepseek_v4", "hy_v3", "inkling2", "inkling2_loop"),
    *("kimi_linear", "laguna", "minimax_m2", "minimax_m3_vl", "step3p7"),
)
_UNSCALED = {"norm_topk_prob": False}
# Some families have in their code what others put in a config. A field that is given wins over these.
IMPLIED: dict[str, Mapping[str, object]] = {
    "gpt_oss": _GPT_OSS,
    "llama4_text": {"moe_apply_router_weight_on_input": True, "scoring_func": "sigmoid", "n_shared_experts": 1}
    | _UNSCALED,
    **{family: {NOT_UNDERSTOOD: ["post_expert_norm"]} for family in ("ergo", "muse_spark_text", "muse-spark")},
    "nemotron_h": {"mlp_hidden_act": "relu2"} | _BIASED,
    **dict.fromkeys(_BIASED_FAMILIES, _BIASED),
    **{family: {"use_expert_bias": False} for family in ("mistral4", "mistral_large4")},
    **{family: {"scoring_func": "sigmoid_of_chosen"} for family in ("kolibri1", "kolibri1_1")},
    "flint": {"scoring_func": "sigmoid"},
    "zaya": {"zero_expert_num": 1},
    "lfm2_moe": {"scoring_func": "sigmoid"},
    "ernie4_5_moe": {"scoring_func": "softmax"} | _BIASED,
    "longcat_flash": {"scoring_func": "softmax"} | _UNSCALED | _BIASED,
    **dict.fromkeys(("jamba", "olmoe", "qwen2_moe", "qwen3_moe", "deepseek_v2"), _UNSCALED),
}


@dataclass(frozen=True)
class Section:
    path: str
    fields: Mapping[str, object]
    parent: "Section | None" = None

    @property
    def family(self) -> str:
        return str(self.fields.get("model_type") or (self.parent.family if self.parent else ""))

    def number(self, what: str) -> int | None:
        for tier in SPELLINGS[what]:
            given = {name: self._one(name, what) for name in tier if self.fields.get(name) not in (None, 0)}
            if len(set(given.values())) > 1:
                raise BadInput(f"it is ambiguous: {' but '.join(f'{self.path}{n} is {v}' for n, v in given.items())}")
            if given:
                name, number = given.popitem()
                return self._width_of_up(name, number) if what == "intermediate" else number
        # DBRX and Mistral keep widths outside their experts' section.
        outside = what == "hidden" or (what == "intermediate" and self.path.endswith("moe."))
        return self.parent.number(what) if self.parent and outside else None

    def find(self, *names: str) -> tuple[str, object]:
        """The first of these fields that is given, here or further out, with its value. Else they are "" and None."""
        for fields in (self.fields, IMPLIED.get(str(self.fields.get("model_type")), {})):
            if name := next((name for name in names if fields.get(name) is not None), ""):
                return name, fields[name]
        return self.parent.find(*names) if self.parent else ("", None)

    def value(self, *names: str) -> object:
        return self.find(*names)[1]

    def count(self, *names: str) -> int:
        """0 if none of the fields is given."""
        name, value = self.find(*names)
        return whole_number(name, value, 0, 1 << 20) if name else 0

    def with_inner(self, depth: int = 0) -> Iterator["Section"]:
        yield self
        for name, value in self.fields.items():
            if isinstance(value, dict) and depth < MAX_DEPTH and not NOT_LANGUAGE.search(name):
                yield from Section(f"{self.path}{name}.", value, self).with_inner(depth + 1)

    def _width_of_up(self, name: str, width: int) -> int:
        """Two of the spellings mean one thing in some families and another in others."""
        advice = "Give the shape instead, or add the width of one matrix to the config as moe_intermediate_size"
        if name == "hidden_dim" and "dim" not in self.fields:
            raise BadInput(f"it is ambiguous: {self.path}{name} may be the width of a token or of an expert. {advice}")
        # Such a family may repeat its number as `intermediate_size`.
        if name not in ("ffn_hidden_size", "intermediate_size") or self.fields.get("ffn_hidden_size") != width:
            return width
        if self.value("gated_linear_unit") is False:
            return width
        if self.family not in MATRICES_IN_FFN_HIDDEN_SIZE:
            raise BadInput(
                f"it is ambiguous: some families count gate and up together in {self.path}ffn_hidden_size, and this "
                f"one is not known, so an expert is either {width} or {width // 2} wide. {advice}"
            )
        return width // MATRICES_IN_FFN_HIDDEN_SIZE[self.family]

    def _one(self, name: str, what: str) -> int:
        value = self.fields[name]
        if isinstance(value, list) and value:
            if any(item != value[0] for item in value):
                raise BadInput(f"it is ambiguous: {self.path}{name} lists different values; give the shape instead")
            value = value[0]
        whole = int(value) if isinstance(value, float) and value.is_integer() else value
        return whole_number(self.path + name, whole, 1, LIMITS[what])
