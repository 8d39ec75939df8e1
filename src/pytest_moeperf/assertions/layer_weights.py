"""A user's `w13`, `w2` and expert map, as the suite holds a layer's weights."""

from dataclasses import replace

import torch
from torch import Tensor

from ..core.errors import BadInput
from ..formats import parts_of
from ..formats.matrices import Matrices
from .arguments import FLOATS, described, expert_ids, factors_of, tensor_of, with_shape
from .inputs import static_scales
from .matrices import Given, Reading, read_together


def read_weights(gate_up: Given, down: Given, hidden: int, format: str | None) -> list[Reading]:
    formats = [None, None] if format is None else [*parts_of(str(format))[1:]]

    def shapes(w13: Given, w2: Given) -> list[list[list[int]]]:
        """Those that each may have, if the rows of `w13` are right."""
        experts, width = len(w13.data), w13.data.shape[1] // w13.parts
        return [
            [[experts, w13.parts * width, columns] for columns in w13.widths(hidden, formats[0])],
            [[experts, hidden, columns] for columns in w2.widths(width, formats[1])],
        ]

    def fit(*pair: Given) -> bool:
        return all([*given.data.shape] in fitting for given, fitting in zip(pair, shapes(*pair), strict=True))

    for pair in ((gate_up, down), (gate_up.transposed, down.transposed)):
        if fit(*pair):
            return read_together(pair, [hidden, pair[0].data.shape[1] // gate_up.parts], formats)
    for name, pair in (("w13", (gate_up.transposed, down)), ("w2", (gate_up, down.transposed))):
        if fit(*pair):
            raise BadInput(f"w13 is {described(gate_up.data)} and w2 is {described(down.data)}; give {name}.mT")
    first, second = (" or ".join(map(str, fitting)) or "of another width" for fitting in shapes(gate_up, down))
    rows = "2I" if gate_up.parts > 1 else "I"
    raise BadInput(
        f"w13 is {described(gate_up.data)} and w2 is {described(down.data)}, and the hidden size is {hidden}."
        f" They are [E, {rows}, H] and [E, H, I], so w13 would be {first}, and w2 {second}."
        + ("" if gate_up.data.dtype in FLOATS else " Give the codes as they are before a kernel's own repacking.")
    )


def split(
    reading: Reading, order: str, global_scale: object, bias: object, has_biases: bool, static: tuple[str, object]
) -> list[Matrices]:
    """Gate and up, or the single matrix."""
    name, parts, (experts, rows, _) = reading.given.name, reading.given.parts, reading.given.data.shape
    halves = (
        [slice(0, None, 2), slice(1, None, 2)] if order == "interleaved" else [slice(rows // 2), slice(rows // 2, None)]
    )
    factors = None if global_scale is None else factors_of(f"{name}_global_scale", global_scale, experts, parts)
    biases = torch.zeros(experts, rows) if bias is None else tensor_of(f"{name}_bias", bias, FLOATS).cpu()
    with_shape(f"{name}_bias", biases, (experts, rows), "one for each row of each expert")
    matrices = [
        replace(
            reading.matrices(own),
            bias=biases[:, own] if has_biases else None,
            global_scales=None if factors is None else factors[:, part],
            input_scales=static_scales(*static, experts, parts),
        )
        for part, own in enumerate(halves if parts > 1 else [slice(None)])
    ]
    return matrices[::-1] if order == "up_gate" else matrices


def expert_places(expert_map: object, experts: int) -> Tensor:
    if expert_map is None:
        return torch.arange(experts)
    places = expert_ids("expert_map", expert_map, experts, " in the weights")
    if places.dim() != 1 or not len(places):
        raise BadInput(f"expert_map is {[*places.shape]}, and must have one entry for each expert of all the ranks")
    return places.masked_fill(places == experts, -1)
