"""ggml's `mul_mat_id`: alone, and in the graph that llama.cpp builds for a layer of experts."""

import platform
import weakref
from collections.abc import Callable
from functools import lru_cache, partial
from typing import Any, ClassVar

import torch
from torch import Tensor

from pytest_moeperf import (
    GGUF,
    LAYER_FEATURES,
    RARER_GGUF,
    Arithmetic,
    Call,
    Case,
    GemmWeights,
    LayerBatch,
    LayerWeights,
    Matrices,
    Memory,
    RoutedBatch,
    bind_dense,
    formats_of,
)

from .activations import activation_steps
from .base import GgmlKernel
from .router import Argsort

FORMATS = {format.name: format for format in (*GGUF, *RARER_GGUF)}
REPACKED = ("q4_0", "q4_k", "gguf_mxfp4", *(("q8_0", "q5_k", "q6_k") if platform.machine() == "aarch64" else ()))


def gguf_arithmetic(case: Case) -> Arithmetic:
    """Activations get blocks as long as the weights' own: Q8_0 with its fp16 scale, or Q8_K with an fp32 one."""
    used = [FORMATS[format.name] for format in formats_of(case)]
    # In a mix, each kind of rounding is declared at its coarsest.
    return Arithmetic(
        activations="int8",
        group=max(format.block for format in used),
        activation_scales="fp16" if any(format.block == 32 for format in used) else None,
        intermediates="fp32",
    )


@lru_cache(maxsize=8)
def _scratch(purpose: str, *shape: int) -> Tensor:
    """All layers and batches of one size use the same memory between their steps, as in llama.cpp."""
    return torch.empty(shape)


class _Ggml(GgmlKernel):
    formats = tuple(format.name for format in GGUF)
    mixed_formats = tuple(FORMATS)
    features: ClassVar[tuple[str, ...]] = ("skipped_ids",)
    skipped_id = "negative"
    input_dtypes: ClassVar = {"x": torch.float32, "ids": torch.int32, "out": torch.float32}
    buffer_type: ClassVar[str] = ""
    """ggml's name for the memory in which it rearranges weights. Without one, it reads ours, as from a mapped file."""

    def __init__(self) -> None:
        self._kept: list[object] = []

    def unsupported(self, case: Case) -> str | None:
        if ("skipped_ids" in case.features or case.ep > 1) and self.version().startswith("0."):
            return f"ggml {self.version()} is not known to skip ids of -1; 1.0.0 is"
        if not self.buffer_type:
            return None
        if not self.ggml.extra_buffer_type(self.buffer_type):
            return f"this build of ggml has no {self.buffer_type}"
        inward, down = (case.intermediate, case.hidden), (case.hidden, case.intermediate)
        # A file's layers have several mixes, and llama.cpp runs them all, whatever it can repack of each.
        for rows, columns in () if "+" in case.format else (inward, down) if case.op == "layer" else (inward,):
            if not self._can_rearrange(case.format, min(case.experts, 2), rows, columns):
                return f"ggml's {self.build()} build does not repack {case.format} weights of this shape"
        return None

    @classmethod
    def arithmetic_for(cls, case: Case) -> Arithmetic:
        return gguf_arithmetic(case)

    @classmethod
    def memory(cls, case: Case, weight_bytes: int) -> Memory:
        # Its table of rows has room for every slot under every expert.
        scratch = case.tokens * case.top_k * (10 * (case.hidden + case.intermediate) + 8 * case.experts)
        return Memory(copy=weight_bytes if cls.buffer_type else 0, scratch=scratch, keeps_source=not cls.buffer_type)

    def load_matrices(self, matrices: Matrices) -> int:
        """As in llama.cpp, a matrix that cannot be rearranged is used as it is."""
        ggml, name, (experts, rows) = self.ggml, matrices.format.name, (len(matrices.data), matrices.rows)
        rearranges = self.buffer_type and self._can_rearrange(name, min(experts, 2), rows, matrices.columns)
        with ggml.context(1, self._kept) as context:
            tensor = int(ggml.new_tensor_3d(context, FORMATS[name].type_id, matrices.columns, rows, experts))
            if not rearranges:
                # The suite gives each layer a source of its own only if the kernel keeps all of it.
                self._kept.append(data := matrices.data.clone() if self.buffer_type else matrices.data)
                return ggml.placed(tensor, data)
            weakref.finalize(self, ggml.backend_buffer_free, self._allocate(context))
        ggml.backend_tensor_set(tensor, matrices.data.data_ptr(), 0, matrices.data.nbytes)
        return tensor

    def bind(self, batch: Any) -> Call:
        return bind_dense(batch, self._graph_call)

    def result(self, context: int, batch: Any, scratch: Callable[..., Tensor]) -> int:
        """Make the steps that fill `batch.out`, and return the last."""
        raise NotImplementedError

    def _graph_call(self, batch: Any) -> Call:
        ggml, room = self.ggml, 2 * batch.ids.shape[1] + 40
        kept: list[object] = [self, batch]

        def scratch(purpose: str, *shape: int) -> Tensor:
            kept.append(tensor := _scratch(purpose, *shape))
            return tensor

        with ggml.context(room, kept) as context:
            graph = ggml.new_graph_custom(context, room, False)
            ggml.build_forward_expand(graph, self.result(context, batch, scratch))
        return self.call_of(graph, kept)

    def _allocate(self, context: int) -> int:
        kind = self.ggml.extra_buffer_type(self.buffer_type)
        if not (buffer := self.ggml.backend_alloc_ctx_tensors_from_buft(context, kind)):
            raise MemoryError("ggml could not allocate the weights")
        return int(buffer)

    def _can_rearrange(self, name: str, experts: int, rows: int, columns: int) -> bool:
        """ggml answers only for a matmul whose weights are allocated, and crashes on those that it would refuse."""
        ggml = self.ggml
        kept: list[object] = []
        with ggml.context(4, kept) as context:
            weights = ggml.new_tensor_3d(context, FORMATS[name].type_id, columns, rows, experts)
            buffer = self._allocate(context)
            inputs = (torch.empty(1, 1, columns), torch.empty(1, 1, 1, dtype=torch.int32))
            output = ggml.mul_mat_id(context, weights, *(ggml.wrapped(context, tensor) for tensor in inputs))
            supported = ggml.backend_dev_supports_op(ggml.device, output)
            ggml.backend_buffer_free(buffer)
        return bool(supported)


class _Layer(_Ggml):
    features = (*_Ggml.features, *LAYER_FEATURES)

    def load(self, weights: LayerWeights) -> None:
        self.intermediate, self.layer = weights.intermediate, weights.layer
        parts = {name: matrices for name in ("gate", "up", "down") if (matrices := getattr(weights, name)).rows}
        self.matrices = {name: self.load_matrices(matrices) for name, matrices in parts.items()}
        self.biases = {
            name: matrices.bias.float()[None] for name, matrices in parts.items() if matrices.bias is not None
        }

    def result(self, context: int, batch: LayerBatch, scratch: Callable[..., Tensor]) -> int:
        ggml, (tokens, top_k), hidden = self.ggml, batch.ids.shape, batch.x.shape[1]
        wrapped = partial(ggml.wrapped, context)
        x, ids, mix = map(wrapped, (batch.x[:, None], batch.ids[None], batch.routing_weights[..., None]))
        gates, ups = (scratch(purpose, tokens, top_k, self.intermediate) for purpose in ("gate", "up"))
        slots = scratch("down", tokens, top_k, hidden) if top_k > 1 else batch.out[:, None]

        def step(memory: Tensor, name: str, *arguments: object) -> int:
            return ggml.placed(getattr(ggml, name)(context, *arguments), memory)

        def matmul(memory: Tensor, name: str, values: int) -> int:
            plain = step(memory, "mul_mat_id", self.matrices[name], values, ids)
            return step(memory, "add_id", plain, wrapped(self.biases[name]), ids) if self.biases else plain

        if self.layer.weights_on_input:
            x = step(slots, "mul", step(slots, "repeat", x, wrapped(slots)), mix)
        gate, up = matmul(gates, "gate", x) if self.layer.gated else 0, matmul(ups, "up", x)
        spare = partial(scratch, "spare", *ups.shape)
        down = matmul(slots, "down", activation_steps(self.layer, step, (gate, gates), (up, ups), spare))
        mixed = down if self.layer.weights_on_input else step(slots, "mul", down, mix)
        row = hidden * slots.itemsize
        total, *others = (ggml.view_2d(context, mixed, hidden, tokens, top_k * row, n * row) for n in range(top_k))
        for other in others:
            total = ggml.placed(ggml.add(context, total, other), batch.out)
        return int(total)


class _Gemm(_Ggml):
    operation = "routed_gemm"

    def load(self, weights: GemmWeights) -> None:
        self.matrices = self.load_matrices(weights.matrices)

    def result(self, context: int, batch: RoutedBatch, scratch: Callable[..., Tensor]) -> int:
        ggml, wrapped = self.ggml, partial(self.ggml.wrapped, context)
        x, ids = wrapped(batch.x[:, None]), wrapped(batch.ids[None])
        output = ggml.placed(ggml.mul_mat_id(context, self.matrices, x, ids), batch.out)
        if not batch.multiply:
            return output
        return ggml.placed(ggml.mul(context, output, wrapped(batch.routing_weights[..., None])), batch.out)


_PLAIN = {"name": "ggml.mul_mat_id", "runtime": "llama.cpp with --no-repack (in llama-bench, --repack 0)"}
_REPACKING = {"name": "ggml.repack", "buffer_type": "CPU_REPACK", "formats": REPACKED, "runtime": "llama.cpp"}
KERNELS = [*((base, attributes) for base in (_Layer, _Gemm) for attributes in (_PLAIN, _REPACKING)), Argsort]
