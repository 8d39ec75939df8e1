"""What the Triton kernels of vLLM and SGLang share. The second descends from the first, and takes the same tensors."""

from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from importlib import import_module
from importlib.metadata import version
from importlib.util import find_spec
from typing import Any, ClassVar

import torch
from torch import Tensor

from pytest_moeperf import (
    Arithmetic,
    Call,
    Case,
    GemmWeights,
    Kernel,
    LayerBatch,
    LayerDescription,
    LayerWeights,
    Matrices,
    Memory,
    Needs,
    RoutedBatch,
    format_of,
    gate_and_up,
    ptx,
)

from .gpt_oss import why_not_interleaved
from .marlin_layout import align_blocks, align_with_skipped

# These fill in the block sizes that a tuning leaves unset. Each is the smallest value that is tried.
USUAL_BLOCKS = (16, 64, 64)
# By package, since its settings are those of the whole process.
_switch_that_is_on: dict[str, str] = {}


@dataclass(frozen=True)
class Stacked:
    """A matrix for each expert, as both libraries take them."""

    codes: Tensor
    scales: Tensor | None
    bias: Tensor | None
    group: int

    @classmethod
    def shaped(cls, case: Case, rows: int, columns: int) -> "Stacked":
        """It has no values, and is enough to look a config up."""
        dtype = format_of(case).data_dtype
        shape, dtype = ((rows, columns // 2), torch.uint8) if case.format == "int4" else ((rows, columns), dtype)
        return cls(torch.empty(case.experts, *shape, dtype=dtype, device="meta"), None, None, format_of(case).group)

    @property
    def is_fp8(self) -> bool:
        return self.codes.dtype == torch.float8_e4m3fn

    @property
    def is_int4(self) -> bool:
        return self.codes.dtype == torch.uint8

    @property
    def block_shape(self) -> list[int] | None:
        return [128 if self.is_fp8 else 0, self.group] if self.group else None

    @property
    def flags(self) -> Mapping[str, object]:
        unused = dict.fromkeys(("use_int8_w8a8", "use_int8_w8a16", "per_channel_quant"), False)
        return unused | {"use_fp8_w8a8": self.is_fp8, "use_int4_w4a16": self.is_int4, "block_shape": self.block_shape}


class Triton(Kernel):
    formats: ClassVar[tuple[str, ...]] = ("fp16", "bf16", "fp8_block", "fp8_tensor", "int4")
    groups = (64, 128)
    input_dtypes: ClassVar = {"ids": torch.int32}
    skipped_id = "negative"
    hardware = Needs("cuda", fallback=True)
    # With this it is emulated unasked where there is no GPU.
    emulated_card = ptx.H100
    compiles = True
    package: ClassVar[str]
    config_module: ClassVar[str]
    """The module that has `override_config`."""
    name_of_dtypes: ClassVar[str]
    """The library's function that names a GEMM's dtypes, by which its configs are filed."""
    config_extras: ClassVar[Mapping[str, int]] = {}
    """What the library needs in a config besides the block sizes."""
    tunables: ClassVar = {"block_m": (16, 32, 64), "block_n": (64, 128), "block_k": (64, 128)}
    # These are the dimensions of a block of work. 0 leaves the choice to the library.
    block_m: ClassVar[int] = 0
    block_n: ClassVar[int] = 0
    block_k: ClassVar[int] = 0

    def library(self) -> Any:
        """The library's module of MoE functions, made ready to run outside a server."""
        raise NotImplementedError

    def apply_switch(self) -> None:
        """Set the library's settings to what `self.switch` says."""
        raise NotImplementedError

    @classmethod
    def arithmetic_for(cls, case: Case) -> Arithmetic:
        if case.format == "fp8_block":
            return Arithmetic(activations="fp8", group=format_of(case).group)
        if case.format == "fp8_tensor":
            return Arithmetic(activations="fp8", per_tensor=True, static_scales=case.op == "layer")
        return Arithmetic(weights="bf16" if case.format == "int4" else None)

    @classmethod
    def memory(cls, case: Case, weight_bytes: int) -> Memory:
        activations = 8 * case.tokens * case.top_k * (case.hidden + case.intermediate)
        return Memory(copy=weight_bytes, scratch=activations, keeps_source=False)

    def why_missing(self) -> str | None:
        if absent := [name for name in (self.package, "triton") if not find_spec(name)]:
            return f"{absent[0]} is not installed"
        try:
            self.library()
        except ModuleNotFoundError as error:
            return f"the Triton kernels of {self.package} need {error.name}"
        return None

    def library_files(self) -> tuple[str, ...]:
        return (self.library().__file__,)

    def version(self) -> str:
        return version(self.package)

    def unsupported(self, case: Case) -> str | None:
        if not case.tokens:
            return "its callers leave out an empty batch"
        if case.format.startswith("fp8") and torch.cuda.get_device_capability() < (8, 9):
            return "Triton has e4m3 only from SM89 on"
        return None

    def config_for(
        self, inward: Stacked, down: Sequence[int], dtype: torch.dtype, top_k: int, tokens: int, **more: bool
    ) -> Any:
        """What the library chooses for a layer with this first matrix, and a second of this shape."""
        library = self.library()
        kind = getattr(library, self.name_of_dtypes)(dtype, use_fp8_w8a8=inward.is_fp8, use_int4_w4a16=inward.is_int4)
        sizes = (inward.codes.shape, down, top_k, kind, tokens)
        with self.configured():
            return library.try_get_optimal_moe_config(*sizes, block_shape=inward.block_shape, **more)

    def placed(self, matrices: Matrices) -> Stacked:
        codes = matrices.data.view(torch.uint8) if matrices.data.dtype == torch.int32 else matrices.data
        scales = matrices.scales
        if scales is not None and matrices.format.name == "fp8_tensor":
            scales = scales[:, 0, 0].contiguous()
        scales, bias = (
            tensor if tensor is None else tensor.to(self.device, copy=True) for tensor in (scales, matrices.bias)
        )
        return Stacked(codes.to(self.device, copy=True), scales, bias, matrices.format.group)

    def configured(self) -> AbstractContextManager[object]:
        """Within it the switch is on, and the tuned block sizes replace the library's, if any are set."""
        if _switch_that_is_on.get(self.package, "") != self.switch:
            _switch_that_is_on[self.package] = self.switch
            self.apply_switch()
            # The library remembers which table it found, and a switch can rule the tables out.
            import_module(self.library().try_get_optimal_moe_config.__module__).get_moe_configs.cache_clear()
        if not any(given := (self.block_m, self.block_n, self.block_k)):
            return nullcontext()
        dimensions = zip("MNK", given, USUAL_BLOCKS, strict=True)
        sizes = {f"BLOCK_SIZE_{dimension}": size or usual for dimension, size, usual in dimensions}
        override: Callable[..., AbstractContextManager[object]] = import_module(self.config_module).override_config
        return override({**sizes, "GROUP_SIZE_M": 1, **self.config_extras})


class TritonGemm(Triton):
    operation = "routed_gemm"
    features = ("skipped_ids", "short_blocks")
    layer_only_keys: ClassVar[tuple[str, ...]] = ()
    """The keys of a config that the library's layer takes out, since its kernel has no such arguments."""

    def matmul(self, batch: RoutedBatch, blocks: Sequence[Tensor], config: dict[str, int], dtype: object) -> None:
        raise NotImplementedError

    def load(self, weights: GemmWeights) -> None:
        self.matrices = self.placed(weights.matrices)

    def bind(self, batch: RoutedBatch) -> Call:
        import triton.language as tl

        config = self._chosen_config(self.matrices, batch.x.dtype, batch.ids.shape[1], len(batch.x))
        align = align_with_skipped if (batch.ids < 0).any() else align_blocks
        blocks = align(batch.ids, len(self.matrices.codes), config["BLOCK_SIZE_M"])
        dtype = tl.bfloat16 if batch.x.dtype == torch.bfloat16 else tl.float16
        return lambda: self.matmul(batch, blocks, config, dtype)

    def tuned_config(self, case: Case, tokens: int) -> object:
        matrices = Stacked.shaped(case, case.intermediate, case.hidden)
        return self._chosen_config(matrices, format_of(case).activation_dtype, case.top_k, tokens)

    def _chosen_config(self, matrices: Stacked, dtype: torch.dtype, top_k: int, tokens: int) -> dict[str, int]:
        (experts, rows, columns), packed = matrices.codes.shape, 2 if matrices.is_int4 else 1
        # It looks a layer up, so the GEMM is given as that of gate and up.
        config = self.config_for(matrices, (experts, columns * packed, rows // 2 // packed), dtype, top_k, tokens)
        return {name: value for name, value in config.items() if name not in self.layer_only_keys}


class TritonLayer(Triton):
    lookup_extras: ClassVar[Mapping[str, bool]] = {}
    """What else its layer gives the function that looks a config up."""

    def layer_arguments(self, layer: LayerDescription) -> Mapping[str, object]:
        """The activation and the biases, in the library's words."""
        raise NotImplementedError

    def unsupported(self, case: Case) -> str | None:
        if case.description.biases and case.format == "int4":
            return "its int4 kernel takes no biases"
        return why_not_interleaved(case) or super().unsupported(case)

    def tuned_config(self, case: Case, tokens: int) -> object:
        inward = Stacked.shaped(case, case.intermediate * (2 if case.description.gated else 1), case.hidden)
        down = Stacked.shaped(case, case.hidden, case.intermediate).codes.shape
        return self.config_for(inward, down, format_of(case).activation_dtype, case.top_k, tokens, **self.lookup_extras)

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
        for name, matrices in (("a1_scale", weights.up), ("a2_scale", weights.down)):
            if matrices.input_scales is not None:
                # Both libraries take the largest of a checkpoint's static scales for all the experts.
                self.arguments[name] = matrices.input_scales.max().to(self.device)

    def bind(self, batch: LayerBatch) -> Call:
        layer, matrices = self.library().fused_experts_impl, (self.inward.codes, self.down.codes)

        def call() -> object:
            # A dense tensor is its own `contiguous`, so only a caller with other ones pays for this.
            x, mix, ids = batch.x.contiguous(), batch.routing_weights.contiguous(), batch.ids.contiguous()
            with self.configured():
                return layer(x.clone() if self.arguments.get("inplace") else x, *matrices, mix, ids, **self.arguments)

        return call
