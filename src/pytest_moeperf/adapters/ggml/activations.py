"""Each activation as steps of a ggml graph."""

import math
from collections.abc import Callable

from torch import Tensor

from pytest_moeperf import LayerDescription

Node = tuple[int, Tensor]
"""A tensor of ggml's, and the memory in which it lies."""
FUSED = {"silu": "swiglu_split", "gelu": "geglu_erf_split", "gelu_tanh": "geglu_split", "clamped_silu": "swiglu_split"}


def activation_steps(
    layer: LayerDescription, step: Callable[..., int], gate_node: Node, up_node: Node, spare: Callable[[], Tensor]
) -> int:
    """`step` takes the memory for a result, the name of an operation, and its arguments."""
    (gate, gates), (up, ups), name, limit = gate_node, up_node, layer.activation, layer.limit or math.inf

    def capped(memory: Tensor, values: int, cap: float) -> int:
        return (
            step(memory, "scale", step(memory, "tanh", step(memory, "scale", values, 1 / cap)), cap) if cap else values
        )

    if not layer.gated:
        return step(ups, "sqr", step(ups, "relu", up)) if name == "relu2" else step(ups, "gelu_erf", up)
    if name == "swiglu_oai":
        return step(gates, name, gate, up, layer.alpha, limit)
    if name == "soft_caps":
        # The gate is needed twice, so neither use may overwrite it.
        both = step(ups, "mul", capped(ups, up, layer.up_limit), capped(spare(), gate, layer.limit))
        return step(ups, "mul", both, step(spare(), "sigmoid", gate))
    if name in ("clamped_silu", "silu_then_clamp"):
        gate = step(gates, "clamp", step(gates, "silu", gate) if name == "silu_then_clamp" else gate, -math.inf, limit)
        up = step(ups, "clamp", up, -limit, limit)
    return step(gates, FUSED.get(name, "mul"), gate, up)
