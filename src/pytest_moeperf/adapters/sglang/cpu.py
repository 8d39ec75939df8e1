"""SGLang's layer for CPUs, `fused_experts_cpu`, in the copy that vLLM's CPU wheel has of it."""

import math

import torch
from torch import Tensor

from pytest_moeperf import UNKNOWN, Arithmetic, Call, Case, LayerBatch, LayerWeights, Matrices, cpu_flags, gate_and_up

from ..vllm.library import VllmOperator, operators

METHODS = {"bf16": 0, "int8": 1, "fp8_block": 2, "int4": 3, "mxfp4": 4}
GPTQ = 1
# GPTQ stores one less than the zero point, which for symmetric codes is 8.
SYMMETRIC_ZEROS = 0x77777777


class SglangCpu(VllmOperator):
    name, operator = "sglang.cpu", "fused_experts_cpu"
    # SGLang and vLLM choose it only where there is AMX.
    runtime, served = "SGLang's CPU backend", "amx_tile" in cpu_flags()
    formats = tuple(METHODS)
    groups = (64, 128)
    features = ("swiglu_oai", "biases")
    cpu_flags = ("avx512_bf16", "avx512_vnni")

    def unsupported(self, case: Case) -> str | None:
        if case.group and case.format != "int4":
            return "it takes other group sizes only for int4"
        if case.description.features and case.format not in ("bf16", "mxfp4"):
            return "it has swiglu_oai and biases only for bf16 and MXFP4"
        return super().unsupported(case)

    def isa(self, case: Case, call: Call) -> str:
        # It gives an expert with enough tokens to oneDNN, which does not say whether it then uses tiles.
        return UNKNOWN if self.build() == "amx" else self.vector_isa

    @classmethod
    def arithmetic_for(cls, case: Case) -> Arithmetic:
        if case.format == "fp8_block":
            # For an expert with enough tokens, it scales the weights and rounds them before the matmul.
            return Arithmetic(weights="bf16")
        return Arithmetic(activations="int8" if case.format in ("int8", "int4") else None)

    def load(self, weights: LayerWeights) -> None:
        name, layer, clamps = weights.up.format.name, weights.layer, weights.layer.activation == "swiglu_oai"
        parts = (gate_and_up(weights, interleaved=clamps), weights.down)
        (self._inward, *first), (self._down, *second) = map(_packed, parts)
        biases = (None if part.bias is None else part.bias.float() for part in parts)
        self._activation = (*biases, *((layer.alpha, layer.limit or math.inf) if clamps else (None, None)))
        scales_and_zeros = (tensor for pair in zip(first, second, strict=True) for tensor in pair)
        self._quantization = (METHODS[name], *scales_and_zeros, None, [128, 128] if name == "fp8_block" else None)

    def bound(self, batch: LayerBatch) -> Call:
        layer, tensors = operators().fused_experts_cpu.default, (batch.out, batch.x, self._inward, self._down)
        rest = (batch.routing_weights, batch.ids, *self._quantization, *self._activation, True)
        return lambda: layer(*tensors, *rest)


def _packed(matrices: Matrices) -> tuple[Tensor, Tensor | None, Tensor | None]:
    """Its codes, scales and zero points."""
    name, codes, scales = matrices.format.name, matrices.data, matrices.scales
    if scales is None:
        return operators().convert_weight_packed(codes), None, None
    if name == "int4":
        codes, scales = codes.mT.contiguous(), scales.mT.contiguous()
        zeros = torch.full((*scales.shape[:2], scales.shape[2] // 8), SYMMETRIC_ZEROS, dtype=torch.int32)
        codes, zeros, scales = operators().convert_weight_packed_scale_zp(codes, zeros, scales, GPTQ)
        return codes, scales, zeros
    if name == "mxfp4":
        scales = operators().convert_scale_packed(scales.to(torch.float8_e8m0fnu).view(torch.uint8))
    return operators().convert_weight_packed(codes), (scales[..., 0] if name == "int8" else scales).clone(), None
