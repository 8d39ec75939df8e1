"""What the Triton kernels of vLLM and SGLang share. The second descends from the first, and takes the same tensors."""

from collections.abc import Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from importlib.metadata import version
from importlib.util import find_spec
from typing import Any, ClassVar

import torch
from torch import Tensor

from ..arithmetic import Arithmetic
from ..formats.matrices import Matrices
from ..hardware import Needs, why_unusable
from ..memory import Memory
from ..ops.case import Case
from ..ops.forward import LayerDescription
from ..ops.layer import LayerBatch
from ..ops.routed_gemm import RoutedBatch
from ..ops.weights import GemmWeights, LayerWeights
from .base import Call, Kernel
from .marlin_layout import align_blocks
from .stacking import gate_and_up, why_not_interleaved
from .triton_interpreter import start_interpreter

# The interpreter's time goes by the number of blocks, and hardly by their size.
INTERPRETER_BLOCKS = (32, 256, 128)
USUAL_BLOCKS = (16, 64, 64)


@dataclass(frozen=True)
class Stacked:
    """A matrix for each expert, as both libraries take them."""

    codes: Tensor
    scales: Tensor | None
    bias: Tensor | None
    group: int

    @property
    def is_fp8(self) -> bool:
        return self.codes.dtype == torch.float8_e4m3fn

    @property
    def is_int4(self) -> bool:
        return self.codes.dtype == torch.uint8

    @property
    def block_shape(self) -> list[int] | None:
        return [self.group if self.is_fp8 else 0, self.group] if self.group else None

    @property
    def flags(self) -> Mapping[str, object]:
        unused = dict.fromkeys(("use_int8_w8a8", "use_int8_w8a16", "per_channel_quant"), False)
        return unused | {"use_fp8_w8a8": self.is_fp8, "use_int4_w4a16": self.is_int4, "block_shape": self.block_shape}


class Triton(Kernel):
    formats: ClassVar[tuple[str, ...]] = ("fp16", "bf16", "fp8_block", "int4")
    input_dtypes: ClassVar = {"ids": torch.int32}
    compiles = optional = True
    package: ClassVar[str]
    tunables: ClassVar = {"block_m": (16, 32, 64), "block_n": (64, 128), "block_k": (64, 128)}
    # These are the sides of a block of work. 0 leaves the choice to the library.
    block_m: ClassVar[int] = 0
    block_n: ClassVar[int] = 0
    block_k: ClassVar[int] = 0

    def library(self) -> Any:
        """The library's module of MoE functions, made ready to run outside a server."""
        raise NotImplementedError

    def overriding(self, config: dict[str, int]) -> AbstractContextManager[object]:
        raise NotImplementedError

    def chosen_config(self, matrices: Stacked, x: Tensor, top_k: int) -> dict[str, int]:
        """The block sizes that the library would take."""
        raise NotImplementedError

    def product(
        self, matrices: Stacked, batch: RoutedBatch, blocks: Sequence[Tensor], config: dict[str, int], dtype: object
    ) -> None:
        raise NotImplementedError

    @classmethod
    def interpreted(cls) -> bool:
        return why_unusable("cuda") is not None

    @classmethod
    def hardware_for(cls, case: Case) -> Needs | None:
        return None if cls.interpreted() else Needs("cuda")

    @classmethod
    def arithmetic_for(cls, case: Case) -> Arithmetic:
        if case.format == "fp8_block":
            return Arithmetic(activations="fp8", group=128)
        return Arithmetic(weights="bf16" if case.format == "int4" else None)

    @classmethod
    def memory(cls, case: Case, weight_bytes: int) -> Memory:
        activations = 8 * case.tokens * case.top_k * (case.hidden + case.intermediate)
        return Memory(copy=weight_bytes, scratch=activations, keeps_source=False)

    def why_missing(self) -> str | None:
        if absent := [name for name in (self.package, "triton") if not find_spec(name)]:
            return f"{absent[0]} is not installed"
        if self.interpreted():
            start_interpreter()
        try:
            self.library()
        except ModuleNotFoundError as error:
            return f"the Triton kernels of {self.package} need {error.name}"
        return None

    def library_files(self) -> tuple[str, ...]:
        return (self.library().__file__,)

    def version(self) -> str:
        return version(self.package)

    def build(self) -> str:
        return "interpreted" if self.interpreted() else super().build()

    def unsupported(self, case: Case) -> str | None:
        if not case.tokens:
            return "its callers leave out an empty batch"
        if case.format == "fp8_block" and self.device == "cuda" and torch.cuda.get_device_capability() < (8, 9):
            return "Triton has e4m3 only from SM89 on"
        return None

    def placed(self, matrices: Matrices) -> Stacked:
        codes = matrices.data.view(torch.uint8) if matrices.data.dtype == torch.int32 else matrices.data
        scales, bias = (
            each if each is None else each.to(self.device, copy=True) for each in (matrices.scales, matrices.bias)
        )
        return Stacked(codes.to(self.device, copy=True), scales, bias, matrices.format.group)

    def own_config(self) -> dict[str, int] | None:
        """The block sizes that replace the library's, if any do."""
        given = (self.block_m, self.block_n, self.block_k)
        if not any(given) and not self.interpreted():
            return None
        sizes = zip("MNK", given, INTERPRETER_BLOCKS if self.interpreted() else USUAL_BLOCKS, strict=True)
        return {f"BLOCK_SIZE_{side}": size or usual for side, size, usual in sizes} | {"GROUP_SIZE_M": 1}

    def configured(self) -> AbstractContextManager[object]:
        return self.overriding(config) if (config := self.own_config()) else nullcontext()


class TritonGemm(Triton):
    operation = "routed_gemm"

    def load(self, weights: GemmWeights) -> None:
        self.matrices = self.placed(weights.matrices)

    def bind(self, batch: RoutedBatch) -> Call:
        import triton.language as tl

        with self.configured():
            config = dict(self.chosen_config(self.matrices, batch.x, batch.ids.shape[1]))
        blocks = align_blocks(batch.ids, len(self.matrices.codes), config["BLOCK_SIZE_M"])
        dtype = tl.bfloat16 if batch.x.dtype == torch.bfloat16 else tl.float16
        return lambda: self.product(self.matrices, batch, blocks, config, dtype)


class TritonLayer(Triton):
    def layer_arguments(self, layer: LayerDescription) -> Mapping[str, object]:
        """The activation and the biases, in the library's words."""
        raise NotImplementedError

    def unsupported(self, case: Case) -> str | None:
        if case.description.biases and case.format == "int4":
            return "its int4 kernel takes no biases"
        return why_not_interleaved(case) or super().unsupported(case)

    def load(self, weights: LayerWeights) -> None:
        inward = gate_and_up(weights, interleaved=weights.layer.activation == "swiglu_oai")
        self.inward, self.down = self.placed(inward), self.placed(weights.down)
        self.arguments = {
            **self.down.flags,
            **self.layer_arguments(weights.layer),
            "w1_scale": self.inward.scales,
            "w2_scale": self.down.scales,
            "apply_router_weight_on_input": weights.layer.weights_on_input,
        }

    def bind(self, batch: LayerBatch) -> Call:
        layer, matrices = self.library().fused_experts_impl, (self.inward.codes, self.down.codes)

        def call() -> object:
            # A dense tensor is its own `contiguous`, so only a caller with other ones pays for this.
            x, mix, ids = batch.x.contiguous(), batch.routing_weights.contiguous(), batch.ids.contiguous()
            with self.configured():
                return layer(x, *matrices, mix, ids, **self.arguments)

        return call


def aligned_by_torch(ids: Tensor, block: int, experts: int, *_: object, **__: object) -> tuple[Tensor, Tensor, Tensor]:
    """Both libraries align the slots in a CUDA kernel, which the interpreter cannot run."""
    return align_blocks(ids, experts, block)
