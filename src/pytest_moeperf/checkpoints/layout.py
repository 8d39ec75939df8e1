"""Where a layer's experts and router lie among a checkpoint's tensors."""

import re
from collections import defaultdict
from dataclasses import dataclass

from ..errors import BadInput
from ..models.model import Model
from .tensors import Tensors

_EXPERT = re.compile(
    r"(?P<prefix>(?:.*\.)?(?:layers|blocks|h)\.(?P<layer>\d+)\.(?:.*\.)?)"
    r"(?:experts\.(?:\d+\.)?(?:down_proj|w2)|output_linear)(?:[._].*)?"
)
_NOT_LANGUAGE = re.compile(r"vision|visual|audio|talker|mtp|shared")
_ROUTERS = ("gate", "router", "router.layer", "router.proj", "router.gate", "gate.wg")
# The spellings of gate, up and down. `{}` is an expert's number, and one name twice is gate's rows and then up's.
_NAMINGS = (
    ("experts.{}.gate_proj", "experts.{}.up_proj", "experts.{}.down_proj"),
    ("experts.{}.w1", "experts.{}.w3", "experts.{}.w2"),
    ("experts.{}.gate_up_proj", "experts.{}.gate_up_proj", "experts.{}.down_proj"),
    ("experts.gate_up_proj", "experts.gate_up_proj", "experts.down_proj"),
    ("experts.gate_proj", "experts.up_proj", "experts.down_proj"),
    ("input_linear", "input_linear", "output_linear"),
)
PACKED = ".weight_packed"
_FLOATS = ("BF16", "F16", "F32")
_READS = "only bf16, fp16 and fp32 weights and compressed-tensors' symmetric int4 are read"


@dataclass(frozen=True)
class Place:
    """Of one of the three matrices, for every expert."""

    tensor: str
    first_row: int
    transposed: bool


@dataclass(frozen=True)
class Layout:
    layer: int
    places: dict[str, Place]
    router: str | None


def find_layout(tensors: Tensors, model: Model, layer: int | None) -> Layout:
    """Of the first layer with experts, unless one is named."""
    prefixes = defaultdict(set)
    for name in tensors.shards:
        if (match := _EXPERT.fullmatch(name)) and not _NOT_LANGUAGE.search(name):
            prefixes[int(match["layer"])].add(match["prefix"])
    if not prefixes:
        raise BadInput("no tensor is named like an expert's, such as layers.0.mlp.experts.0.down_proj.weight")
    layer = min(prefixes) if layer is None else layer
    if layer not in prefixes:
        raise BadInput(f"layer {layer} has no experts; those that do run from {min(prefixes)} to {max(prefixes)}")
    prefix, *others = sorted(prefixes[layer])
    if others:
        raise BadInput(f"layer {layer} is ambiguous: it has experts under both {prefix} and {others[0]}")
    layout = Layout(layer, _places(tensors, prefix, model), _router(tensors, prefix, model))
    for name, place in layout.places.items():
        _check(tensors, place, _stored_shape(name, layout, model), model.experts)
    return layout


def _places(tensors: Tensors, prefix: str, model: Model) -> dict[str, Place]:
    own = [name.removeprefix(prefix) for name in tensors.shards if name.startswith(prefix)]
    unusual = r"experts\..*(bias|zero_point|g_idx|qweight|scale_inv|global_scale|_blocks)"
    if found := next((name for name in own if re.fullmatch(unusual, name)), None):
        raise BadInput(f"it has {prefix}{found}; {_READS}, without biases")
    for naming in _NAMINGS:
        for suffix in (".weight", PACKED, ""):
            if all(name.format(0) + suffix in own for name in naming):
                gate, up, down = (prefix + name + suffix for name in naming)
                # Some fused checkpoints hold [E, K, N]. Where down is square, gate and up together are not.
                square = model.hidden == model.intermediate
                last = tensors[(gate if square else down).format(0)].get_shape()[-1]
                transposed = "{}" not in down and last != (model.hidden if square else model.intermediate)
                rows = (0, model.intermediate * (gate == up), 0)
                return {
                    n: Place(t, r, transposed)
                    for n, t, r in zip(("gate", "up", "down"), (gate, up, down), rows, strict=True)
                }
    raise BadInput(f"the experts under {prefix} have no gate, up and down matrices by any known name")


def _router(tensors: Tensors, prefix: str, model: Model) -> str | None:
    names = (f"{prefix}{name}.weight" for name in _ROUTERS)
    fitting = (n for n in names if n in tensors.shards and tensors[n].get_shape() == [model.experts, model.hidden])
    return next(fitting, None)


def _stored_shape(name: str, layout: Layout, model: Model) -> list[int]:
    place = layout.places[name]
    rows, columns = model.intermediate * (2 if layout.places["up"].first_row else 1), model.hidden
    if name == "down":
        rows, columns = model.hidden, model.intermediate
    shape = [rows, columns // 8 if place.tensor.endswith(PACKED) else columns]
    return [model.experts] * ("{}" not in place.tensor) + (shape[::-1] if place.transposed else shape)


def _check(tensors: Tensors, place: Place, shape: list[int], experts: int) -> None:
    if missing := [name for name in map(place.tensor.format, range(experts)) if name not in tensors.shards]:
        raise BadInput(f"the config has {experts} experts, but there is no {missing[0]}")
    name = place.tensor.format(0)
    stored = tensors[name]
    if stored.get_dtype() not in (("I32",) if name.endswith(PACKED) else _FLOATS):
        raise BadInput(f"{name} is {stored.get_dtype()}; {_READS}")
    if stored.get_shape() != shape:
        bits = " of four-bit codes" * name.endswith(PACKED)
        raise BadInput(f"{name} is {stored.get_shape()}, but the config makes it {shape}{bits}")
