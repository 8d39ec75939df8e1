"""What a config says that an expert computes between its matmuls."""

import re
from dataclasses import replace

from ..core.errors import BadInput, size_up_to
from ..core.text import first_few, grouped, printable
from .facts import layers_with_experts
from .model import ACTIVATION_SYNONYMS, MAX_LIMIT, Model
from .section import NOT_UNDERSTOOD, Section

NAMES = (
    *("mlp_hidden_act", "hidden_act", "hidden_activation"),
    *("activation_function", "activation_func", "ffn_act_fn", "dense_act_fn"),
)
# GGUF's reader gives this. No config.json has it.
LIMITS_BEFORE_SILU = "limits before SiLU"
# A config.json with a limit for each layer clamps after SiLU, and the others before it.
LIMITS_BY_LAYER = ("expert_swiglu_limit_list", "swiglu_limits", LIMITS_BEFORE_SILU)
NUMBERS = (
    ("swiglu_limit",),
    ("swiglu_alpha",),
    ("mlp_gate_softcap", "activation_situ_beta"),
    ("mlp_up_softcap", "activation_situ_linear_beta"),
)
BIASES, ON_INPUT = ("expert_biases", "mlp_bias", "add_bias_linear"), "moe_apply_router_weight_on_input"
SUSPICIOUS = re.compile(r"glu|clamp|(mlp|moe|expert|ffn).*(limit|clip|softcap|_cap$|_act|alpha|beta|bias|norm|multipl)")
# These concern the router, shared experts, training, or what comes before and after the layer.
HARMLESS = re.compile(
    r"share|shexp|router|topk|gating|gate_logits|use_expert_bias|norm_min|normalize|dropout|loss|active"
    r"|latent|_eps|^mlp_(alpha|beta)_factor"
)


def with_activation(model: Model, section: Section, layer: int | None) -> Model:
    named = section.value(*NAMES)
    name = re.sub(r"\W", "_", str(named.get("name", "silu") if isinstance(named, dict) else named or "silu").lower())
    name, notes = ACTIVATION_SYNONYMS.get(name, name[:40]), list(model.facts.notes)
    limit, alpha, gate_cap, up_cap = (
        size_up_to(key, value or 0, MAX_LIMIT) for key, value in (section.find(*keys) for keys in NUMBERS)
    )
    name = "silu" if name == "situ" and gate_cap else name
    if section.value("gated_linear_unit") is False and name != "relu2":
        name = f"ungated_{name}"
    own_limit = _limit_of_layer(section, layer, notes)
    model = replace(model, biases=bool(section.value(*BIASES)), weights_on_input=bool(section.value(ON_INPUT)))
    if name not in ("silu", "swiglu_oai") and (limit or own_limit or alpha or gate_cap or up_cap):
        name = f"clamped {name}"
    elif (gate_cap or up_cap) and (limit or own_limit or alpha):
        name = "clamped soft_caps"
    if name == "swiglu_oai" or (name == "silu" and alpha):
        model = replace(model, activation="swiglu_oai", alpha=alpha or model.alpha, limit=own_limit or limit)
    elif name == "silu" and (gate_cap or up_cap):
        model = replace(model, activation="soft_caps", limit=gate_cap, up_limit=up_cap)
    elif name == "silu" and (own_limit or limit):
        is_after = own_limit and not section.value(LIMITS_BEFORE_SILU)
        model = replace(model, activation="silu_then_clamp" if is_after else "clamped_silu", limit=own_limit or limit)
    else:
        model = replace(model, activation=name)
    if not named:
        notes.append("the config names no activation, so SiLU is assumed")
    understood = {*NAMES, *BIASES, ON_INPUT, *LIMITS_BY_LAYER, *(key for keys in NUMBERS for key in keys)}
    unknown = [key for key, value in section.fields.items() if value and _is_suspicious(key) and key not in understood]
    if isinstance(listed := section.value(NOT_UNDERSTOOD), list):
        unknown += map(str, listed)
    if unknown:
        keys = printable(first_few([key[:60] for key in unknown], 8))
        raise BadInput(f"not understood, though it may change what the experts compute: {keys}. {model.shape_alone()}")
    return replace(model, facts=replace(model.facts, notes=tuple(notes)))


def _is_suspicious(key: str) -> bool:
    return bool(SUSPICIOUS.search(key)) and not HARMLESS.search(key)


def _limit_of_layer(section: Section, layer: int | None, notes: list[str]) -> float:
    key, given = section.find(*LIMITS_BY_LAYER)
    if not given:
        return 0
    if not isinstance(given, list):
        raise BadInput(f"{key} must be a list with a number for each layer")
    limits = dict(enumerate(size_up_to(key, limit or 0, MAX_LIMIT) for limit in given))
    layer = next(iter(layers_with_experts(section)), 0) if layer is None else layer
    if layer not in limits:
        raise BadInput(f"there is no layer {layer}: {key} lists {len(limits)}")
    if len(set(limits.values())) > 1:
        clamped = grouped(filter(limits.get, limits), limits.__getitem__).items()
        said = (
            f"layer {first} is clamped at {limit:g}"
            if not more
            else f"layers {first_few([*map(str, (first, *more))])} are clamped at {limit:g}"
            for limit, (first, *more) in clamped
        )
        notes.append(f"{first_few([*said])}; this is layer {layer}, and --moe-layer chooses another")
    return limits.get(layer, 0)
