"""vLLM's own layer for CPUs."""

import platform

import torch

from pytest_moeperf import Call, Case, LayerBatch, LayerWeights, gate_and_up

from .library import FEATURES, VllmOperator, layer_call, operators, why_not_this_layer


class VllmCpu(VllmOperator):
    name, operator = "vllm.cpu", "cpu_fused_moe"
    runtime = "vLLM's CPU backend, without zentorch"
    formats = ("fp32", "fp16", "bf16")
    features = FEATURES

    def unsupported(self, case: Case) -> str | None:
        return super().unsupported(case) or why_not_this_layer(case)

    def isa(self, case: Case, call: Call) -> str:
        return "amx" if self._method == "amx" else self.vector_isa

    def load(self, weights: LayerWeights) -> None:
        on_tiles = weights.gate.data.dtype == torch.bfloat16 and self.build() == "amx"
        self._method = "amx" if on_tiles else "neon" if platform.machine() == "aarch64" else "vec"
        inward, self._layer = gate_and_up(weights, weights.layer.activation == "swiglu_oai"), weights.layer
        plain, self._biases = (inward.data, weights.down.data), (inward.bias, weights.down.bias)
        self._packed = [torch.empty(tensor.shape, dtype=tensor.dtype) for tensor in plain]
        for source, target in zip(plain, self._packed, strict=True):
            operators().prepack_moe_weight(source, target, self._method)

    def bound(self, batch: LayerBatch) -> Call:
        weights = (*self._packed, *self._biases)
        return layer_call(operators().cpu_fused_moe.default, batch, self._layer, weights, self._method)
