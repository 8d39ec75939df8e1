"""The head of a GGUF file, or of a split one: its settings, and where its tensors lie."""

import math
import re
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Any

from ..core.errors import BadInput, whole_number
from .activation import LIMITS_BEFORE_SILU
from .section import NOT_UNDERSTOOD

EXPERTS = re.compile(r"blk\.(\d+)\.ffn_(gate|up|gate_up|down)_exps\.weight")
BLOCK = re.compile(r"blk\.(\d+)\.")
PART = re.compile(r"(.*)-\d{5}-of-(\d{5})\.gguf")
# Only a tokenizer has longer lists.
LONGEST_LIST = 4096
# GGUF's names for what a config.json has, without the architecture in front.
FIELDS = {
    "expert_count": "num_experts",
    "expert_used_count": "num_experts_per_tok",
    "embedding_length": "hidden_size",
    "moe_latent_size": "moe_latent_size",
    "expert_latent_length": "moe_hidden_size",
    "feed_forward_length": "intermediate_size",
    "expert_feed_forward_length": "moe_intermediate_size",
    "expert_shared_count": "n_shared_experts",
    "expert_shared_feed_forward_length": "shared_expert_intermediate_size",
    "expert_group_count": "n_group",
    "expert_group_used_count": "topk_group",
    "expert_weights_scale": "routed_scaling_factor",
    "expert_weights_norm": "norm_topk_prob",
    "swiglu_clamp_exp": "swiglu_limits",
    "hidden_activation": "hidden_act",
    "activation.situ_beta": "mlp_gate_softcap",
    "activation.situ_linear_beta": "mlp_up_softcap",
}
FAMILIES = {"gpt-oss": "gpt_oss", "llama4": "llama4_text", "nemotron_h_moe": "nemotron_h", "deepseek2": "deepseek_v2"}
FAMILIES |= {"qwen2moe": "qwen2_moe", "lfm2moe": "lfm2_moe", "ernie4_5-moe": "ernie4_5_moe"}
# llama.cpp has these in its code for each architecture, so that no file says them.
IN_CODE: dict[str, Mapping[str, object]] = {
    **{family: {"hidden_act": "gelu_tanh"} for family in ("gemma4", "grok", "nomic-bert-moe")},
    "smallthinker": {"hidden_act": "gated_relu"},
    "minimax-m3": {"swiglu_alpha": 1.702, "swiglu_limit": 7},
    **{family: {"norm_topk_prob": False} for family in ("deepseek", "llada-moe", "zaya1")},
    **{family: {"scoring_func": "sigmoid"} for family in ("inkling2", "mimo2", "nemotron_h_moe")},
    **{family: {"scoring_func": "softmax_of_chosen"} for family in ("metis16", "zonos3")},
}
CLAMP_BEFORE_SILU = ("deepseek4", "deepseek41", "dflash", "glm5-next", "hy_v4", "maple")
SCORINGS = {"1": "softmax", "2": "sigmoid", "3": "softmax_of_chosen", "4": "sqrtsoftplus"}
OF_EXPERTS = re.compile(r"expert|moe|glu|^activation\.")
# These concern the router, which layers have experts, or experts other than the routed ones.
HARMLESS = re.compile(r"gating_func|shexp|shared|chunk|group|every_n_layers|layer_step|^attention\.")
FOLDED = "prism.hadamard.weight_names"


@dataclass(frozen=True)
class GgufTensor:
    file: Path
    offset: int
    size: int
    shape: tuple[int, ...]
    """The outermost dimension is first, as in torch."""
    type_id: int
    type_name: str


@dataclass(frozen=True)
class GgufHead:
    settings: Mapping[str, object]
    tensors: Mapping[str, GgufTensor]

    @property
    def main_blocks(self) -> int | None:
        """The count of blocks that every token passes. The NextN blocks after them only draft for speculation."""
        start = f"{self.settings.get('general.architecture')}."
        if start + "block_count" not in self.settings:
            return None
        blocks = whole_number("block_count", self.settings[start + "block_count"], 0, LONGEST_LIST)
        drafting = self.settings.get(start + "nextn_predict_layers", 0)
        return blocks - whole_number("nextn_predict_layers", drafting, 0, blocks)

    def by_main_block(self) -> dict[int, dict[str, GgufTensor]]:
        blocks: dict[int, dict[str, GgufTensor]] = {}
        count = self.main_blocks
        for name, tensor in self.tensors.items():
            match = BLOCK.match(name)
            if match and (count is None or int(match[1]) < count):
                blocks.setdefault(int(match[1]), {})[name] = tensor
        return blocks

    def experts(self) -> dict[int, dict[str, GgufTensor]]:
        """For each block with experts, their matrices: gate, up, gate_up or down."""
        blocks: dict[int, dict[str, GgufTensor]] = {}
        for match in filter(None, map(EXPERTS.fullmatch, self.tensors)):
            blocks.setdefault(int(match[1]), {})[match[2]] = self.tensors[match[0]]
        return blocks

    def main_experts(self) -> dict[int, dict[str, GgufTensor]]:
        main = self.by_main_block()
        return {block: matrices for block, matrices in self.experts().items() if block in main}

    @property
    def has_gate(self) -> bool:
        return any("gate" in matrices or "gate_up" in matrices for matrices in self.experts().values())


def is_gguf(path: Path | str) -> bool:
    return isinstance(path, Path) and path.suffix.lower() == ".gguf"


def read_gguf(path: Path) -> GgufHead:
    """Any part of a split file stands for the whole."""
    files = [path]
    if split := PART.fullmatch(path.name):
        files = [path.with_name(f"{split[1]}-{n + 1:05}-of-{split[2]}.gguf") for n in range(max(int(split[2]), 1))]
    if missing := [file for file in files if not file.is_file()]:
        if not split:
            raise BadInput(f"there is no file {path}")
        raise BadInput(f"{path} is one of {len(files)} parts, and {missing[0].name} is missing")
    heads = [_head(file, file.stat().st_mtime_ns) for file in files]
    whole = GgufHead(heads[0].settings, {name: tensor for head in heads for name, tensor in head.tensors.items()})
    _refuse_missing_parts(path, whole, len(files))
    _refuse_missing_matrices(path, whole)
    return whole


def _refuse_missing_parts(path: Path, head: GgufHead, files: int) -> None:
    # A file that was merged from its parts has a count of 0.
    parts = head.settings.get("split.count") or 1
    if parts != 1 and parts != files:
        raise BadInput(
            f"{path} is one of {parts} parts of a split file. "
            f"Put them all in one folder, named like NAME-00001-of-{parts!s:0>5}.gguf"
        )
    tensors = head.settings.get("split.tensors.count", len(head.tensors))
    if parts != 1 and tensors != len(head.tensors):
        raise BadInput(
            f"the parts of {path} hold {len(head.tensors)} tensors and not {tensors}; "
            "one is a copy of another, or is of another file"
        )


def _refuse_missing_matrices(path: Path, head: GgufHead) -> None:
    separate = ("gate", "up", "down") if head.has_gate else ("up", "down")
    for block, matrices in head.experts().items():
        needed = ("down",) if "gate_up" in matrices else separate
        missing = [f"blk.{block}.ffn_{matrix}_exps.weight" for matrix in needed if matrix not in matrices]
        if missing:
            raise BadInput(f"{path} is incomplete: layer {block} has experts, but no {' and no '.join(missing)}")


def gguf_config(path: Path) -> Mapping[str, object]:
    """The settings, under the names that a config.json would give them."""
    head = read_gguf(path)
    family = str(head.settings.get("general.architecture"))
    start = f"{family}."
    own = {name.removeprefix(start): value for name, value in head.settings.items() if name.startswith(start)}
    experts = head.main_experts()
    config = {FIELDS[name]: value for name, value in own.items() if name in FIELDS}
    config["model_type"] = FAMILIES.get(family, family)
    if gating := own.get("expert_gating_func"):
        config["scoring_func"] = SCORINGS.get(str(gating), f"gating function {gating}")
    config["moe_layers"] = sorted(experts)
    config["gated_linear_unit"] = head.has_gate if head.experts() else None
    if limits := config.pop("swiglu_limits", None):
        layers = min(max(head.experts(), default=0) + 1, LONGEST_LIST)
        by_layer = limits if isinstance(limits, list) else [limits] * layers
        config[LIMITS_BEFORE_SILU if family in CLAMP_BEFORE_SILU else "swiglu_limits"] = by_layer
    unknown = [start + key for key in own.keys() - FIELDS if OF_EXPERTS.search(key) and not HARMLESS.search(key)]
    # Such weights are correct only for inputs that have been through a Hadamard transform.
    if "prism.hadamard.version" in head.settings and "_exps" in str(head.settings.get(FOLDED, "_exps")):
        unknown.append(FOLDED)
    config[NOT_UNDERSTOOD] = sorted(unknown) or None
    config["expert_biases"] = any(name.endswith("_exps.bias") for name in head.tensors)
    types = {tensor.type_name for matrices in experts.values() for tensor in matrices.values()}
    config["quantization_config"] = {"quant_method": " ".join(["GGUF", *sorted(types)])}
    return {**IN_CODE.get(family, {}), **config}


@cache
def _head(path: Path, _modified: int) -> GgufHead:
    import gguf

    tensors = {}

    class Reader(gguf.GGUFReader):
        """The library would take seconds and half a gigabyte over a tokenizer, and name no tensor in a cut file."""

        def _get_field_parts(self, orig_offs: int, raw_type: int) -> Any:
            if raw_type != gguf.GGUFValueType.ARRAY or (count := number(orig_offs + 4, 8)) <= LONGEST_LIST:
                return super()._get_field_parts(orig_offs, raw_type)
            end, kind = orig_offs + 12, gguf.GGUFValueType(number(orig_offs, 4))
            if kind != gguf.GGUFValueType.STRING:
                return 12 + count * self.gguf_scalar_to_np[kind]().itemsize, [], [], []
            for _ in range(count):
                end += 8 + number(end, 8)
            return end - orig_offs, [], [], []

        def _build_tensors(self, start_offs: int, fields: list[Any]) -> None:
            for field in fields:
                *_, dimensions, (type_id,), (offset,) = field.parts
                kind, shape = gguf.GGMLQuantizationType(type_id), tuple(map(int, reversed(dimensions)))
                block, block_bytes = gguf.GGML_QUANT_SIZES[kind]
                place = (int(start_offs) + int(offset), math.prod(shape) // block * block_bytes)
                tensors[field.name] = GgufTensor(path, *place, shape, int(kind), kind.name)

    def number(offset: int, size: int) -> int:
        file.seek(offset)
        if len(content := file.read(size)) < size:
            raise ValueError("it ends inside its head")
        return int.from_bytes(content, "little")

    try:
        with path.open("rb") as file:
            reader = Reader(path)
        if reader.byte_order != "I":
            raise ValueError("it is for a machine with the other byte order")
        return GgufHead({name: field.contents() for name, field in reader.fields.items() if field.types}, tensors)
    except (OSError, ValueError, LookupError, OverflowError) as error:
        raise BadInput(f"{path} is not a GGUF file, or is damaged or not downloaded whole: {error}") from error
