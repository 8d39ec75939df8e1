"""The ways in which a model's experts can be stored: a format, one of llama.cpp's file types, or a real file."""

import math
from collections import Counter
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from pathlib import Path

from ..core.errors import BadInput, one_of
from ..formats import FORMATS, MATRICES, mix_of, parts_of
from ..formats.gguf import GGUF, RARER_GGUF
from ..kernels.base import Kernel
from ..models.gguf_file import PART, read_gguf
from ..models.model import Model

# For each of llama-quantize's usual types, the formats that it gives the experts, in equal shares of the layers.
FILE_TYPES = {
    "Q3_K_M": ("q3_k+q3_k+q4_k",),
    "IQ4_XS": ("iq4_xs",),
    "MXFP4_MOE": ("gguf_mxfp4",),
    "Q4_0": ("q4_0",),
    "Q4_K_M": ("q4_k", "q4_k+q4_k+q6_k"),
    "Q5_K_M": ("q5_k", "q5_k+q5_k+q6_k"),
    "Q6_K": ("q6_k",),
    "Q8_0": ("q8_0",),
}
# Where a width is no multiple of 256, it takes these instead.
FALLBACKS = {"q3_k": "q4_0", "q4_k": "q5_0", "q5_k": "q5_1", "q6_k": "q8_0", "iq4_xs": "iq4_nl"}
GGUF_NAMES = {stored.type_id: stored.name for stored in (*GGUF, *RARER_GGUF)}


@dataclass(frozen=True)
class Storage:
    name: str
    layers: Mapping[str, float]
    """For each format, the layers that have it."""
    other_weights: int | None = None
    """Those that every token meets besides the routed experts and the output matrix, if they are known."""
    other_bytes: int | None = None
    """For a real file, the bytes of those and of the output matrix."""
    path: Path | None = None
    """For a real file, where a server finds it. That is the folder, if it has several parts."""


def storage_named(name: str, model: Model) -> Storage:
    if name not in FORMATS and "+" not in name:
        name = one_of(
            "format or file type", name.upper() if name.upper() in FILE_TYPES else name, [*FILE_TYPES, *FORMATS]
        )
    formats = [_at_widths(mix, model) for mix in FILE_TYPES.get(name, ())] or [mix_of(parts_of(name))]
    return Storage(
        name, dict.fromkeys(formats, (model.facts.moe_layers or 1) / len(formats)), model.facts.other_weights
    )


def _at_widths(mix: str, model: Model) -> str:
    parts = zip(parts_of(mix), (model.hidden, model.hidden, model.intermediate), strict=True)
    return mix_of([FALLBACKS.get(name, name) if columns % 256 else name for name, columns in parts])


def usual_storages(adapter: type[Kernel], model: Model) -> Iterator[Storage]:
    """GGUF is published in file types. Nobody serves fp32 or fp16 where bf16 will do."""
    types = {name: formats for name, formats in FILE_TYPES.items() if all(map(adapter.takes_format, formats))}
    covered = {name for formats in types.values() for name in formats}
    covered |= {"fp32", "fp16"} if "bf16" in adapter.formats else set()
    yield from (storage_named(name, model) for name in (*types, *adapter.formats) if name not in covered)


def storage_of_file(path: Path) -> Storage | None:
    """Returns None for a file whose experts are not quantized."""
    head = read_gguf(path)
    tensors, blocks, experts = head.tensors, head.by_main_block(), head.main_experts()
    absent = [block for block in range(head.main_blocks or 0) if block not in blocks]
    if absent:
        raise BadInput(f"{path} is not a whole model: it has no tensor of layer {absent[0]}, of {head.main_blocks}")
    if all(tensor.type_name in ("F32", "F16", "BF16") for matrices in experts.values() for tensor in matrices.values()):
        return None
    layers: Counter[str] = Counter()
    for layer, matrices in experts.items():
        # Gate and up may share a tensor, and experts without a gate have up's format named in its place.
        parts = [matrices.get(name) or matrices.get("gate_up") or matrices["up"] for name in MATRICES]
        if unknown := [tensor.type_name for tensor in parts if tensor.type_id not in GGUF_NAMES]:
            raise BadInput(f"{path}: layer {layer} has experts in {unknown[0]}, which no kernel here takes as stored")
        layers[mix_of([GGUF_NAMES[tensor.type_id] for tensor in parts])] += 1
    others = [tensor for block in blocks.values() for name, tensor in block.items() if "_exps." not in name]
    # A model without an output matrix uses its embeddings for that.
    output = tensors.get("output.weight") or tensors.get("token_embd.weight")
    storage = Storage(
        str(path), dict(layers), path=path.absolute().parent if PART.fullmatch(path.name) else path.absolute()
    )
    if not output:
        return storage
    weights = sum(math.prod(tensor.shape) for tensor in others)
    size = sum(tensor.size for tensor in others) + output.size
    return replace(storage, other_weights=weights, other_bytes=size)
