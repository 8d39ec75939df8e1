"""Recorded routing: vLLM's .npy of expert ids, or our own record, which also has inputs and routing weights."""

import hashlib
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cache
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from ..core.errors import BadInput
from ..core.text import first_few
from ..models.files import Trace
from ..models.model import Model

VERSION = {"moeperf_trace": "1"}
# A server's record may be gigabytes. This many tokens show its load, and their ids take 16 MiB at top 8.
MAX_TOKENS = 1 << 18
KINDS = "give the .npy of expert ids that vLLM returns, or a file from `moeperf record`; pickles are never opened"


@dataclass(frozen=True, eq=False)
class Recorded:
    ids: Tensor
    """int64 [tokens, top_k]"""
    routing_weights: Tensor | None = None
    inputs: Tensor | None = None
    """[tokens, hidden]"""

    def of_tokens(self, tokens: Tensor) -> "Recorded":
        return Recorded(**{name: tensor[tokens] for name, tensor in vars(self).items() if tensor is not None})


def record_bytes(layers: Mapping[int, Recorded], model: str) -> bytes:
    from safetensors.torch import save

    tensors = {f"layers.{n}.{name}": t.contiguous() for n, layer in layers.items() for name, t in vars(layer).items()}
    return save(tensors, VERSION | {"model": model})


def open_trace(path: Path, model: Model, layer: int | None, moe_layers: Sequence[int] = ()) -> Trace:
    """`moe_layers` are a checkpoint's layers with experts, for a .npy that leaves out the dense ones."""
    layer, recorded = _read(path, layer, moe_layers)
    ids, hidden = recorded.ids, 0 if recorded.inputs is None else recorded.inputs.shape[1]
    if ids.shape[1] != model.top_k:
        raise BadInput(f"{path} has {ids.shape[1]} experts for each token, but {model} has {model.top_k}")
    if ids.max() >= model.experts:
        raise BadInput(f"{path} names expert {int(ids.max())}, but {model} has only {model.experts}")
    if hidden not in (0, model.hidden):
        raise BadInput(f"{path} has inputs that are {hidden} wide, but those of {model} are {model.hidden}")
    digest = hashlib.sha256()
    for tensor in (value for value in vars(recorded).values() if value is not None):
        digest.update(tensor.contiguous().view(torch.uint8).numpy())
    return Trace(path.absolute(), layer, model.experts, model.top_k, digest.hexdigest()[:12], hidden)


@cache
def recorded_layer(trace: Trace) -> Recorded:
    return _read(trace.path, trace.layer, ())[1]


def _read(path: Path, layer: int | None, moe_layers: Sequence[int]) -> tuple[int, Recorded]:
    try:
        with path.open("rb") as file:
            is_array = file.read(6) == np.lib.format.MAGIC_PREFIX
        layer, recorded = _from_array(path, layer, moe_layers) if is_array else _from_record(path, layer)
    except OSError as error:
        raise BadInput(f"cannot read {path}: {error.strerror or error}") from error
    # Servers fill the places of dense layers, padding and cached tokens with zeros or with -1.
    in_order = recorded.ids.sort(1).values
    if not (routed := (in_order[:, 0] >= 0) & (in_order.diff(dim=1) > 0).all(1)).any():
        raise BadInput(
            f"no token of layer {layer} in {path} has distinct experts; is it a dense layer? See --moe-layer"
        )
    return layer, recorded.of_tokens(routed)


def _from_array(path: Path, layer: int | None, moe_layers: Sequence[int]) -> tuple[int, Recorded]:
    try:
        array = np.load(path, mmap_mode="r", allow_pickle=False)
    except (ValueError, EOFError) as error:
        raise BadInput(f"cannot read {path}: {error}; {KINDS}") from error
    if array.ndim != 3 or array.dtype.kind not in "iu" or not array.size:
        raise BadInput(f"{path} is {array.dtype} {[*array.shape]}, not whole numbers as [tokens, layers, top_k]")
    place = moe_layers.index(layer) if len(moe_layers) == array.shape[1] and layer in moe_layers else layer or 0
    if place >= array.shape[1]:
        raise BadInput(f"{path} has layers 0 to {array.shape[1] - 1}, and no layer {place}")
    return place, Recorded(torch.from_numpy(array[:MAX_TOKENS, place].astype(np.int64)))


def _from_record(path: Path, layer: int | None) -> tuple[int, Recorded]:
    from safetensors import SafetensorError, safe_open

    try:
        with safe_open(path, "pt") as file:
            if not VERSION.items() <= (file.metadata() or {}).items():
                raise BadInput(f"{path} is not a trace that this release knows; {KINDS}")
            names = file.keys()
            layers = sorted(int(match[1]) for name in names if (match := re.fullmatch(r"layers\.(\d+)\.ids", name)))
            layer = min(layers, default=0) if layer is None else layer
            if layer not in layers:
                raise BadInput(f"{path} has no layer {layer}; it has {first_few([*map(str, layers)], 6) or 'none'}")
            ids, weights, inputs = (
                file.get_tensor(f"layers.{layer}.{n}") for n in ("ids", "routing_weights", "inputs")
            )
    except SafetensorError as error:
        raise BadInput(f"cannot read {path}: {error}; {KINDS}") from error
    if ids.dim() != 2 or not ids.numel() or weights.shape != ids.shape or inputs.shape[:-1] != ids.shape[:1]:
        raise BadInput(f"{path}: the ids, routing_weights and inputs of layers.{layer} do not have the same tokens")
    if not (weights.isfinite().all() and inputs.isfinite().all()):
        raise BadInput(f"{path}: the routing_weights or the inputs of layers.{layer} hold NaN or infinity")
    if not (weights.any() and inputs.any()):
        raise BadInput(f"{path}: the routing_weights or the inputs of layers.{layer} are all zeros")
    return layer, Recorded(ids.long(), weights, inputs)
