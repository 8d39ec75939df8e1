"""What a config says of the model around its experts: the layers, shared experts, the router and the storage."""

import re
from collections.abc import Mapping
from fnmatch import fnmatchcase

from ..core.errors import size_up_to
from ..core.text import printable
from .model import MAX_LIMIT, Facts, Router
from .section import Section

SCORINGS = ("softmax", "sigmoid", "sqrtsoftplus", "softmax_of_chosen")
# Some tools name a scheme, where compressed-tensors states its type, bits and group. The first match counts.
NAMED_SCHEMES = {
    "nvfp4": ("float", 4, 16),
    "^(gguf )?mxfp4$": ("float", 4, 32),
    "mxfp8": ("float", 8, 32),
    "^(fbgemm_)?fp8$": ("float", 8, None),
    "^w4a.*_awq": ("int", 4, None),
    "^w8a(16|8_sq)": ("int", 8, None),
}
ROUTED = re.compile(r"(?<!shared_)experts")
UNQUANTIZED = ("ignore", "exclude_modules", "modules_to_not_convert", "ignored_layers")
SHARED_WIDTHS = ("shared_expert_intermediate_size", "moe_shared_expert_intermediate_size", "shared_intermediate_size")


def facts_of(section: Section) -> Facts:
    shared = section.count("n_shared_experts", "num_shared_experts", "moe_num_shared_experts")
    notes = []
    if weightless := section.count("zero_expert_num"):
        notes.append(f"top-k also picks among {weightless} experts without weights, so the real load is lighter")
    scoring = printable(str(section.value("scoring_func", "score_function", "score_func") or ""))[:40]
    if scoring not in ("", *SCORINGS):
        notes.append(f"the router's scoring, {scoring}, is not understood, so a checkpoint's routing is approximate")
    return Facts(
        moe_layers=len(layers_with_experts(section)) or None,
        shared_experts=shared or int(bool(section.value(*SHARED_WIDTHS))),
        quantization=_quantization(section.value("quantization_config", "quantization")),
        exact_formats=_exact_formats(section),
        router=_router(section, scoring if scoring in SCORINGS else ""),
        notes=tuple(notes),
    )


def layers_with_experts(section: Section) -> list[int]:
    """The list is empty if the config gives no count of layers."""
    for key, sparse in (("mlp_layer_types", "sparse"), ("layers_block_type", "moe"), ("hybrid_override_pattern", "E")):
        if isinstance(kinds := section.value(key), list | str) and sparse in kinds:
            return [number for number, kind in enumerate(kinds) if kind == sparse]
    if isinstance(listed := section.value("moe_layers"), list):
        return [number for number in listed if isinstance(number, int)]
    if isinstance(marks := section.value("moe_layer_freq"), list):
        return [number for number, mark in enumerate(marks) if mark]
    first = section.count("first_k_dense_replace", "num_dense_layers", "moe_layer_start_index", "expert_layer_offset")
    # These count from one, so that a step of 2 leaves the first layer dense.
    step = section.count("decoder_sparse_step", "interleave_moe_layer_step")
    period = step or section.count("expert_layer_period", "moe_layer_interval") or 1
    count, dense = section.count("num_hidden_layers", "n_layers", "num_layers"), section.value("mlp_only_layers")
    every = section.count("moe_layer_freq") or 1
    numbers = [number for number in range(max(first, step - 1), count, period) if not number % every]
    return [number for number in numbers if not (isinstance(dense, list) and number in dense)]


def _router(section: Section, scoring: str) -> Router:
    groups = 1 if section.value("topk_method") == "greedy" else section.count("n_group", "num_expert_groups") or 1
    name, scale = section.find("routed_scaling_factor", "moe_routed_scaling_factor", "route_scale", "routed_scale")
    return Router(
        scoring=scoring,
        renormalizes=section.value("norm_topk_prob", "route_norm") is not False,
        groups=groups,
        chosen_groups=min(section.count("topk_group", "num_expert_groups_per_tok") or groups, groups),
        scale=size_up_to(name, scale or 1, MAX_LIMIT),
    )


def _scheme_of_weights(config: Mapping[str, object]) -> Mapping[str, object]:
    """In mixed precision, it is the scheme whose targets name the experts."""
    groups = config.get("config_groups")
    schemes = [each for each in groups.values() if isinstance(each, dict)] if isinstance(groups, dict) else []
    scheme = max(schemes, key=lambda each: bool(ROUTED.search(str(each.get("targets")))), default={})
    return scheme["weights"] if isinstance(scheme.get("weights"), dict) else config


def _method_of_experts(config: Mapping[str, object]) -> str:
    layers = config.get("quantized_layers")
    own = (each for name, each in layers.items() if ROUTED.search(name)) if isinstance(layers, dict) else ()
    named = next((each for each in own if isinstance(each, dict)), config)
    return str(named.get("quant_algo") or named.get("quant_method")).lower()


def _spares(config: Mapping[str, object], section: Section) -> bool:
    """Whether the experts of the middle layer were left unquantized. A file's regular expression is read as a glob."""
    layers = layers_with_experts(section) or [0]
    expert = f"model.layers.{layers[len(layers) // 2]}.mlp.experts.0.down_proj."
    names = (str(each) for key in UNQUANTIZED if isinstance(listed := config.get(key), list) for each in listed)
    globs = (name.removeprefix("re:").replace(".*", "*").replace("\\", "").rstrip("$") for name in names)
    return any(fnmatchcase(expert, glob) or fnmatchcase(expert, f"{glob}.*") for glob in globs)


def _exact_formats(section: Section) -> tuple[str, ...]:
    if not isinstance(config := section.value("quantization_config", "quantization"), dict) or _spares(config, section):
        return ()
    weights, method = _scheme_of_weights(config), _method_of_experts(config)
    method = "mxfp4" if section.value("expert_dtype") == "fp4" else method
    group, block = weights.get("group_size"), config.get("weight_block_size") or weights.get("block_structure")
    is_plain = weights.get("symmetric", weights.get("sym")) is not False and not config.get("desc_act")
    stated = (weights.get("type") or method, weights.get("num_bits") or weights.get("bits"), group)
    match next((scheme for name, scheme in NAMED_SCHEMES.items() if re.search(name, method)), stated):
        case "float", 4, 16:
            return ("nvfp4",)
        case "float", 4, 32:
            return "mxfp4", "gguf_mxfp4"
        case "float", 8, 32:
            return ("mxfp8",)
        case "float", 8, None:
            return ("fp8_channel",) if not block else ("fp8_block",) * (block == [128, 128])
        case "int" | "gptq", 4, _ if is_plain and isinstance(group, int):
            return tuple(name for name, own in (("int4", 32), ("gptq", 128)) if group < 0 or not group % own)
        case "int", 8, None if is_plain:
            return ("int8",)
    return ()


def _quantization(config: object) -> str | None:
    if not isinstance(config, dict):
        return None
    weights = _scheme_of_weights(config)
    bits, group = weights.get("num_bits") or weights.get("bits"), weights.get("group_size")
    parts = [
        config.get("quant_method") or config.get("qformat_weight") or "unnamed",
        bits and f"{bits} bits",
        group and (f"groups of {group}" if group != -1 else "whole rows"),
        (block := config.get("weight_block_size")) and f"blocks of {block}",
    ]
    return printable(", ".join(map(str, filter(None, parts))))[:100]
