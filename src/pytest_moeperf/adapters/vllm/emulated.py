"""The steps around vLLM's Triton GEMMs are compiled CUDA kernels, so on the emulator torch replaces them."""

from collections.abc import Mapping
from importlib import import_module
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor

from pytest_moeperf import LayerDescription, ptx

from ..shared.emulated import scaled_fp8_quant
from ..shared.marlin_layout import align_blocks


def _aligned(ids: Tensor, block: int, experts: int, expert_map: Tensor | None, **_: object) -> tuple[Tensor, ...]:
    """The layer asks for the slots of other ranks to be left out. Here they come last, past the padded length."""
    if expert_map is None:
        return align_blocks(ids, experts, block)
    slots, owners, _length = align_blocks(expert_map[ids] % (experts + 1), experts + 1, block)
    return slots, owners, ((owners < experts).sum() * block).int()[None]


def replace_cuda_steps(module: Any, activations: Mapping[str, str]) -> None:
    """`activations` has vLLM's name for each of ours."""

    def activate(activation: Any, out: Tensor, both: Tensor) -> None:
        layer = LayerDescription(next(ours for ours, its in activations.items() if its == activation.value), limit=7)
        halves = (both[:, ::2], both[:, 1::2]) if layer.activation == "swiglu_oai" else both.chunk(1 + layer.gated, 1)
        out.copy_(layer.activate(halves[0], halves[-1]))

    module.get_device_name_as_file_name = lambda: ptx.L40S.name.replace(" ", "_")
    module.moe_align_block_size, module.apply_moe_activation = _aligned, activate
    operators: Any = import_module("vllm._custom_ops")
    operators.scaled_fp8_quant = scaled_fp8_quant
    module.ops = SimpleNamespace(moe_sum=lambda slots, out: torch.sum(slots, 1, out=out))
