"""What a config says of the model around its experts: the layers, shared experts and the router."""

from dataclasses import replace

from ..core.errors import size_up_to
from ..core.text import counted, printable
from .model import Facts
from .quantization import quant_method_of, quantization_of
from .router import MAX_SCALE, SCORINGS, Router
from .section import Section

FIRST_LAYER = (
    "first_k_dense_replace",
    "num_dense_layers",
    "n_dense_layers",
    "moe_layer_start_index",
    "expert_layer_offset",
)
SHARED_WIDTHS = ("shared_expert_intermediate_size", "moe_shared_expert_intermediate_size", "shared_intermediate_size")


def facts_of(section: Section) -> Facts:
    shared = section.count("n_shared_experts", "num_shared_experts", "moe_num_shared_experts")
    notes = []
    if weightless := section.count("zero_expert_num"):
        notes.append(
            f"top-k also picks among {counted(weightless, 'expert')} without weights, so the real load is lighter"
        )
    scoring = printable(str(section.value("scoring_func", "score_function", "score_func") or ""))[:40]
    if scoring not in ("", *SCORINGS):
        notes.append(f"the router's scoring, {scoring}, is not understood, so its routing is approximate")
    layers = layers_with_experts(section)
    quantization, exact_formats = quantization_of(section, layers)
    facts = Facts(
        moe_layers=len(layers) or None,
        shared_experts=shared or int(bool(section.value(*SHARED_WIDTHS))),
        quantization=quantization,
        quant_method=quant_method_of(section),
        exact_formats=exact_formats,
        router=_router(section, scoring if scoring in SCORINGS else "softmax"),
        guesses_scoring=scoring not in SCORINGS,
        notes=tuple(notes),
    )
    return replace(facts, router=facts.router_with(bias=_has_selection_bias(section)))


def layers_with_experts(section: Section) -> list[int]:
    """The list is empty if the config gives no count of layers."""
    for key, sparse in (("mlp_layer_types", "sparse"), ("layers_block_type", "moe"), ("hybrid_override_pattern", "E")):
        if isinstance(kinds := section.value(key), list | str) and sparse in kinds:
            return [number for number, kind in enumerate(kinds) if kind == sparse]
    if isinstance(listed := section.value("moe_layers"), list):
        return [number for number in listed if isinstance(number, int)]
    if isinstance(marks := section.value("moe_layer_freq"), list):
        return [number for number, mark in enumerate(marks) if mark]
    first = section.count(*FIRST_LAYER)
    # These count from one, so that a step of 2 leaves the first layer dense.
    step = section.count("decoder_sparse_step", "interleave_moe_layer_step")
    # ZAYA's older configs list no types of layers, and count attention and experts as a layer each.
    if section.family == "zaya" and not section.value("layer_types"):
        step = 2
    period = step or section.count("expert_layer_period", "moe_layer_interval") or 1
    count, dense = section.count("num_hidden_layers", "n_layers", "num_layers"), section.value("mlp_only_layers")
    every = section.count("moe_layer_freq") or 1
    numbers = [number for number in range(max(first, step - 1), count, period) if not number % every]
    return [number for number in numbers if not (isinstance(dense, list) and number in dense)]


def _router(section: Section, scoring: str) -> Router:
    is_greedy = section.value("topk_method") == "greedy"
    groups = 1 if is_greedy else section.count("n_group", "num_expert_groups", "n_expert_groups") or 1
    name, scale = section.find("routed_scaling_factor", "moe_routed_scaling_factor", "route_scale", "routed_scale")
    return Router(
        scoring=scoring,
        renormalize=section.value("norm_topk_prob", "route_norm") is not False,
        num_expert_group=groups,
        topk_group=min(section.count("topk_group", "num_expert_groups_per_tok", "n_limited_groups") or groups, groups),
        scale=size_up_to(name, scale or 1, MAX_SCALE),
    )


def _has_selection_bias(section: Section) -> bool:
    """Since DeepSeek-V3, a config that counts groups of experts has one, unless it names another method."""
    if (given := section.value("use_expert_bias", "moe_router_enable_expert_bias", "use_routing_bias")) is not None:
        return bool(given)
    if method := section.value("topk_method"):
        return method == "noaux_tc"
    return bool(section.value("n_group")) and section.value("scoring_func") != "softmax"
