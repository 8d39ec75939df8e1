"""vLLM's own layer for CPUs."""

import platform

import torch

from ..ops.case import Case
from ..ops.layer import LayerBatch
from ..ops.weights import LayerWeights
from .base import Call
from .spec import KernelSpec
from .vllm_library import VllmOperator, operators


class VllmCpu(VllmOperator):
    name, operator = "vllm.cpu", "cpu_fused_moe"
    formats = ("fp32", "fp16", "bf16")

    def isa(self, case: Case, call: Call) -> str:
        return "amx" if self._method == "amx" else self.vector_isa

    def load(self, weights: LayerWeights) -> None:
        on_tiles = weights.gate.data.dtype == torch.bfloat16 and self.build() == "amx"
        self._method = "amx" if on_tiles else "neon" if platform.machine() == "aarch64" else "vec"
        plain = (torch.cat([weights.gate.data, weights.up.data], 1), weights.down.data)
        self._packed = [torch.empty(each.shape, dtype=each.dtype) for each in plain]
        for source, target in zip(plain, self._packed, strict=True):
            operators().prepack_moe_weight(source, target, self._method)

    def bound(self, batch: LayerBatch) -> Call:
        layer, routing = operators().cpu_fused_moe.default, (batch.routing_weights, batch.ids)
        return lambda: layer(batch.out, batch.x, *self._packed, None, None, *routing, False, "silu", self._method)


KERNELS = [KernelSpec(VllmCpu)]
