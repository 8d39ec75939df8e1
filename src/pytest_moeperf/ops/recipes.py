"""The arithmetics that serving kernels have, and the one that goes with each weight format."""

import torch

from ..core.arithmetic import FLOOR, POWER_OF_TWO, TF32, Arithmetic
from ..formats.base import Format
from ..formats.gguf import Gguf
from .rounding import DTYPE_NAMES

RECIPES = (
    *(Arithmetic(activations=kind, group=group) for kind in ("fp8", "int8") for group in (None, 128, 64, 32)),
    Arithmetic(activations="fp8", group=128, activation_scales=POWER_OF_TWO),
    *(Arithmetic(activations=kind) for kind in ("mxfp8", "nvfp4", "mxfp4", "bf16", "fp16", TF32)),
    *(Arithmetic(activations=kind, activation_scales=FLOOR) for kind in ("mxfp8", "mxfp4")),
    *(Arithmetic(activations=kind, per_tensor=True) for kind in ("fp8", "int8", "nvfp4")),
    *(Arithmetic(activations=kind, static_scales=True) for kind in ("fp8", "int8", "nvfp4")),
)
"""Those that a failure is tried against."""
# SGLang's Marlin and vLLM's int4 kernel for decode add parts of K in the layer's dtype, of 64 columns at the least.
# A tolerance has room for four times the parts that it is derived from, and Marlin on K = 7168 fits that for 16.
COLUMNS_IN_A_SUM, MOST_SUMS = 256, 16


def usual_arithmetic(
    weight_format: Format, dtype: torch.dtype, static_scales: bool = False, depth: int | None = None
) -> Arithmetic:
    """As in vLLM, SGLang and ggml. `dtype` is the layer's, and `static_scales` says whether the kernel gets those.

    `depth` is the longest K of its matmuls. Without it, any K is allowed for.
    """
    if isinstance(weight_format, Gguf):
        return Arithmetic(activations="int8", group=weight_format.block)
    match weight_format.name:
        case "fp8_block":
            return Arithmetic(activations="fp8", group=weight_format.group)
        case "fp8_tensor" if not static_scales:
            return Arithmetic(activations="fp8", per_tensor=True)
        case "fp8_channel" | "fp8_tensor":
            return Arithmetic(activations="fp8", static_scales=static_scales)
        case "int8":
            return Arithmetic(activations="int8", static_scales=static_scales)
        case "mxfp8":
            return Arithmetic(activations="mxfp8")
        case "nvfp4" if static_scales:
            return Arithmetic(activations="nvfp4", static_scales=True)
        case "bf16" | "fp16" | "fp32":
            return Arithmetic()
        case "int4" | "int4_fp16" | "gptq" | "int8_k" | "int8_k_fp16" | "nvfp4":
            sums = min(-(-depth // COLUMNS_IN_A_SUM), MOST_SUMS) if depth else MOST_SUMS
            return Arithmetic(weights=DTYPE_NAMES[dtype], partial_sums=sums)
    return Arithmetic(weights=DTYPE_NAMES[dtype])
