"""`moeperf record`: what the experts of a transformers model are given while it reads a text."""

import codecs
import json
import re
from collections.abc import Callable, Collection
from functools import partial
from pathlib import Path
from typing import Any

import torch

from ..checkpoints.traces import Recorded
from ..errors import BadInput
from ..models.config import read_config
from ..models.files import ModelFiles
from ..text import first_few

EXPERTS = re.compile(r".*\.(\d+)\.(?:\w+\.)?experts")
# No tokenizer makes one token of more bytes than this, on average.
BYTES_PER_TOKEN = 64


def read_text(path: Path, tokens: int) -> str:
    with path.open("rb") as file:
        start = file.read(tokens * BYTES_PER_TOKEN)
    # JSON's rule tells UTF-8, UTF-16 and UTF-32 apart, with or without a byte order mark.
    decoder = codecs.getincrementaldecoder(json.detect_encoding(start))()
    try:
        text = decoder.decode(start).replace("\r\n", "\n").strip()
    except UnicodeDecodeError as error:
        raise BadInput(f"{path} is not text in UTF-8 or UTF-16: {error}") from error
    if not text:
        raise BadInput(f"{path} has no text")
    return text


def record(
    files: ModelFiles, text: str, tokens: int, layers: Collection[int], progress: Callable[[str], None]
) -> dict[int, Recorded]:
    """With no layers named, all that have experts are recorded."""
    read_config(files.config())
    progress("loading the model")
    tokenizer, model = _loaded(str(files.location))
    found = {int(match[1]): module for name, module in model.named_modules() if (match := EXPERTS.fullmatch(name))}
    if unknown := [layer for layer in layers if layer not in found]:
        raise BadInput(f"layer {unknown[0]} has no experts; those that do are {first_few([*map(str, found)], 6)}")
    recorded: dict[int, Recorded] = {}

    def note(layer: int, _module: object, arguments: tuple[Any, ...]) -> None:
        progress(f"recording layer {layer}")
        if len(arguments) == 3:
            x, ids, weights = (each.flatten(0, -2).clone() for each in arguments)
            recorded[layer] = Recorded(ids.int(), weights.float(), x)

    for layer in layers or found:
        found[layer].register_forward_pre_hook(partial(note, layer))
    most = min(tokens, getattr(model.config, "max_position_embeddings", None) or tokens)
    with torch.inference_mode():
        model.base_model(tokenizer(text, return_tensors="pt", truncation=True, max_length=most).input_ids)
    if not recorded:
        raise BadInput(f"transformers does not hand the experts of {files.location} their ids, so none can be recorded")
    return recorded


def _loaded(location: str) -> tuple[Any, Any]:
    try:
        from transformers import AutoModelForCausalLM, AutoTokenizer
    except ImportError:
        raise BadInput("recording needs transformers: pip install 'transformers>=5'") from None
    try:
        tokenizer = AutoTokenizer.from_pretrained(location, trust_remote_code=False)
        return tokenizer, AutoModelForCausalLM.from_pretrained(location, use_safetensors=True, trust_remote_code=False)
    except (OSError, ValueError, ImportError) as error:
        raise BadInput(f"transformers cannot load {location}: {' '.join(str(error).split())}") from error
