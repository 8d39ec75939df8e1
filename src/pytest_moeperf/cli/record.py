"""`moeperf record`: what the experts of a transformers model are given while it reads a text."""

import re
from argparse import ArgumentParser, Namespace
from collections.abc import Callable, Collection
from contextlib import closing
from functools import partial
from pathlib import Path
from typing import Any

import torch
import webencodings

from ..checkpoints.tensors import Tensors
from ..checkpoints.traces import Recorded, record_bytes
from ..core.errors import BadInput
from ..core.files import replace_file
from ..core.output_kinds import TRACE
from ..core.progress import ProgressBar
from ..core.report import PASSED
from ..core.text import counted, first_few
from ..models.config import read_shape
from ..models.files import ModelFiles
from .arguments import MAX_PROMPT, add_json, checked, count_from
from .outputs import output_file, write_json

EXPERTS = re.compile(r".*\.(\d+)\.(?:\w+\.)?experts")
# No tokenizer makes one token of more bytes than this, on average.
BYTES_PER_TOKEN = 64


def add_arguments(parser: ArgumentParser) -> None:
    add = parser.add_argument
    add("model", help="a model's folder or hub id")
    add("--text", type=Path, required=True, metavar="FILE", help="what the model reads")
    add("-o", "--output", type=checked(output_file), default="trace.safetensors", metavar="FILE")
    parser.set_defaults(output_kind=TRACE)
    add(
        "--layer",
        type=count_from(0, 1 << 20),
        action="append",
        default=[],
        metavar="N",
        help="(default: all)",
    )
    add("--tokens", type=count_from(1, MAX_PROMPT), default=2048, metavar="N", help="the most to read (default: 2048)")
    add_json(parser)


def run(options: Namespace) -> int:
    files, text = ModelFiles.at(options.model, Path()), read_text(options.text, options.tokens)
    with closing(ProgressBar()) as bar:
        layers = record(files, text, options.tokens, options.layer, bar)
    replace_file(options.output, record_bytes(layers, files.name))
    tokens = len(next(iter(layers.values())).ids)
    print(f"{options.output} has {counted(tokens, 'token')} in {counted(len(layers), 'MoE layer')}.", flush=True)
    write_json({"file": str(options.output), "tokens": tokens, "layers": sorted(layers)}, options.json)
    return PASSED


def read_text(path: Path, tokens: int) -> str:
    """The start of the file. It is UTF-8, unless a byte order mark says UTF-16."""
    with path.open("rb") as file:
        start = file.read(tokens * BYTES_PER_TOKEN)
    try:
        text: str = webencodings.IncrementalDecoder("utf-8", errors="strict").decode(start, final=len(start) < 4)
    except UnicodeDecodeError as error:
        raise BadInput(f"{path} is not text in UTF-8 or UTF-16: {error}") from error
    if "\0" in text or not text.strip():
        raise BadInput(f"{path} has no text, or is UTF-16 without a byte order mark; save it as UTF-8")
    return text.replace("\r\n", "\n").strip()


def record(
    files: ModelFiles, text: str, tokens: int, layers: Collection[int], progress: Callable[[str], None]
) -> dict[int, Recorded]:
    """With no layers named, all that have experts are recorded."""
    read_shape(files.config())
    if isinstance(files.location, Path):
        Tensors(files).check_files()
    progress("loading the model")
    tokenizer, model = _loaded(str(files.location))
    experts = {int(match[1]): module for name, module in model.named_modules() if (match := EXPERTS.fullmatch(name))}
    if unknown := [layer for layer in layers if layer not in experts]:
        raise BadInput(f"layer {unknown[0]} has no experts; those that do are {first_few([*map(str, experts)], 6)}")
    recorded: dict[int, Recorded] = {}

    def note(layer: int, _module: object, arguments: tuple[Any, ...]) -> None:
        progress(f"recording layer {layer}")
        if len(arguments) == 3:
            x, ids, weights = (tensor.flatten(0, -2).clone() for tensor in arguments)
            recorded[layer] = Recorded(ids.int(), weights.float(), x)

    for layer in layers or experts:
        experts[layer].register_forward_pre_hook(partial(note, layer))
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
        model, loading = AutoModelForCausalLM.from_pretrained(
            location, use_safetensors=True, trust_remote_code=False, output_loading_info=True
        )
    except Exception as error:
        # Its readers raise errors of many kinds, some of them the bare base class.
        raise BadInput(f"transformers cannot load {location}: {' '.join(str(error).split())}") from error
    # Only the layers run, so a checkpoint without the head that predicts tokens will do.
    if missing := sorted(name for name in loading["missing_keys"] if not name.startswith("lm_head.")):
        raise BadInput(f"{location} lacks {first_few(missing)}, which transformers would fill with random numbers")
    return tokenizer, model
