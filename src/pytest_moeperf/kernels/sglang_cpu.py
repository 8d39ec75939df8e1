"""SGLang's layer for CPUs, `fused_experts_cpu`, in the copy that vLLM's CPU wheel has of it."""

import torch
from torch import Tensor

from ..arithmetic import Arithmetic
from ..formats.matrices import Matrices
from ..ops.case import Case
from ..ops.layer import LayerBatch
from ..ops.weights import LayerWeights
from .base import UNKNOWN, Call
from .spec import KernelSpec
from .vllm_library import VllmOperator, operators

METHODS = {"bf16": 0, "int8": 1, "fp8_block": 2, "int4": 3, "mxfp4": 4}
GPTQ = 1
# GPTQ stores one less than the zero point, which for symmetric codes is 8.
SYMMETRIC_ZEROS = 0x77777777


class SglangCpu(VllmOperator):
    name, operator = "sglang.cpu", "fused_experts_cpu"
    formats = tuple(METHODS)
    groups = (64, 128)
    cpu_flags = ("avx512_bf16", "avx512_vnni")

    def unsupported(self, case: Case) -> str | None:
        if case.group and case.format != "int4":
            return "it takes other group sizes only for int4"
        return super().unsupported(case)

    def isa(self, case: Case, call: Call) -> str:
        # It gives an expert with enough tokens to oneDNN, which does not say whether it then uses tiles.
        return UNKNOWN if self.build() == "amx" else self.vector_isa

    @classmethod
    def arithmetic_for(cls, case: Case) -> Arithmetic:
        return Arithmetic(activations="int8" if case.format in ("int8", "int4") else None)

    def load(self, weights: LayerWeights) -> None:
        name = weights.up.format.name
        (self._inward, *first), (self._down, *second) = _packed(weights.gate, weights.up), _packed(weights.down)
        scales_and_zeros = (each for pair in zip(first, second, strict=True) for each in pair)
        self._quantization = (METHODS[name], *scales_and_zeros, None, [128, 128] if name == "fp8_block" else None)

    def bound(self, batch: LayerBatch) -> Call:
        layer, tensors = operators().fused_experts_cpu.default, (batch.out, batch.x, self._inward, self._down)
        rest = (batch.routing_weights, batch.ids, *self._quantization, None, None, None, None, True)
        return lambda: layer(*tensors, *rest)


def _packed(*parts: Matrices) -> tuple[Tensor, Tensor | None, Tensor | None]:
    """The codes, scales and zero points of these matrices, one above the other."""
    name, codes = parts[0].format.name, torch.cat([each.data for each in parts], 1)
    if name == "bf16":
        return operators().convert_weight_packed(codes), None, None
    scales = torch.cat([each.scales for each in parts if each.scales is not None], 1)
    if name == "int4":
        codes, scales = codes.mT.contiguous(), scales.mT.contiguous()
        zeros = torch.full((*scales.shape[:2], scales.shape[2] // 8), SYMMETRIC_ZEROS, dtype=torch.int32)
        codes, zeros, scales = operators().convert_weight_packed_scale_zp(codes, zeros, scales, GPTQ)
        return codes, scales, zeros
    if name == "mxfp4":
        scales = operators().convert_scale_packed(scales.to(torch.float8_e8m0fnu).view(torch.uint8))
    return operators().convert_weight_packed(codes), scales[..., 0] if name == "int8" else scales, None


KERNELS = [KernelSpec(SglangCpu)]
