"""How a config says that the experts are stored, which may differ from the rest of the model."""

import re
from collections.abc import Mapping, Sequence
from fnmatch import fnmatchcase

from ..core.text import printable
from .section import Section

# Some tools name a scheme, where compressed-tensors states its type, bits and group. The first match counts.
NAMED_SCHEMES = {
    "nvfp4": ("float", 4, 16),
    "^((gguf )?mx)?fp4$": ("float", 4, 32),
    "mxfp8": ("float", 8, 32),
    "^(fbgemm_)?fp8$": ("float", 8, None),
    "^w4a.*_awq": ("int", 4, None),
    "^w8a(16|8_sq)": ("int", 8, None),
}
ROUTED = re.compile(r"(?<!shared_)experts")
UNQUANTIZED = ("ignore", "exclude_modules", "modules_to_not_convert", "ignored_layers")
# These name a type for the experts alone. Tools that quantize again leave the last as it was, so the first counts.
OF_EXPERTS = ("moe_quant_algo", "routed_experts_quant_method", "store_dtype", "expert_dtype")


def quantization_of(section: Section, layers: Sequence[int]) -> tuple[str | None, tuple[str, ...]]:
    """A description for readers, and the formats that hold the experts without loss."""
    given = section.value("quantization_config", "quantization")
    config = given if isinstance(given, dict) else {}
    if _spares(config, layers):
        return "unquantized experts", ()
    if own := _own_method(config, section):
        return printable(f"{own[:40]} experts"), _exact_formats(own, config)
    if not config:
        # DeepSeek's reference code has only this, and keeps the size of the blocks in its source.
        return "fp8" if section.value("dtype") == "fp8" else None, ()
    method = str(config.get("quant_algo") or config.get("quant_method")).lower()
    return _described(config), _exact_formats(method, config)


def quant_method_of(section: Section) -> str | None:
    config = section.value("quantization_config", "quantization")
    method = config.get("quant_method") if isinstance(config, dict) else None
    return method if isinstance(method, str) else None


def _own_method(config: Mapping[str, object], section: Section) -> str:
    """It is empty if the experts are stored as the rest is."""
    modules = config.get("quantized_layers")
    for name, scheme in modules.items() if isinstance(modules, dict) else ():
        if ROUTED.search(name) and isinstance(scheme, dict):
            return str(scheme.get("quant_algo") or scheme.get("quant_method")).lower()
    methods = [*map(config.get, OF_EXPERTS), section.value("expert_dtype")]
    method = str(next(filter(None, methods), "")).lower()
    # transformers writes this default into every config of 8-bit floats, whatever their scales.
    return "" if method == "fp8" else method


def _scheme_of_weights(config: Mapping[str, object]) -> Mapping[str, object]:
    """In mixed precision, it is the scheme whose targets name the experts."""
    groups = config.get("config_groups")
    schemes = [group for group in groups.values() if isinstance(group, dict)] if isinstance(groups, dict) else []
    scheme = max(schemes, key=lambda group: bool(ROUTED.search(str(group.get("targets")))), default={})
    return scheme["weights"] if isinstance(scheme.get("weights"), dict) else config


def _spares(config: Mapping[str, object], layers: Sequence[int]) -> bool:
    """Whether the experts of the middle layer were left unquantized. A file's regular expression is read as a glob."""
    expert = f"model.layers.{layers[len(layers) // 2] if layers else 0}.mlp.experts.0.down_proj."
    names = (str(name) for listed in map(config.get, UNQUANTIZED) if isinstance(listed, list) for name in listed)
    globs = (name.removeprefix("re:").replace(".*", "*").replace("\\", "").rstrip("$") for name in names)
    return any(fnmatchcase(expert, glob) or fnmatchcase(expert, f"{glob}.*") for glob in globs)


def _exact_formats(method: str, config: Mapping[str, object]) -> tuple[str, ...]:
    weights = _scheme_of_weights(config)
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
        case "float", 8, None if not block:
            is_per_tensor = weights.get("strategy", "tensor" if method == "fp8" else None) == "tensor"
            return ("fp8_tensor", "fp8_channel") if is_per_tensor else ("fp8_channel",)
        case "float", 8, None if block == [128, 128]:
            return ("fp8_block",)
        case "int" | "gptq", 4, _ if is_plain and isinstance(group, int):
            return tuple(name for name, own in (("int4", 32), ("gptq", 128)) if group < 0 or not group % own)
        case "int", 8, None if is_plain:
            return ("int8",)
    return ()


def _described(config: Mapping[str, object]) -> str:
    weights = _scheme_of_weights(config)
    bits, group = weights.get("num_bits") or weights.get("bits"), weights.get("group_size")
    block = config.get("weight_block_size")
    parts = [
        config.get("quant_method") or config.get("qformat_weight") or "unnamed",
        bits and f"{bits} bits",
        group and (f"groups of {group}" if group != -1 else "whole rows"),
        block and f"blocks of {block}",
    ]
    return printable(", ".join(map(str, filter(None, parts))))[:100]
