"""Calling a function with Marlin's signature, as one routed GEMM or as a whole layer."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, ClassVar

import torch
from torch import Tensor

from pytest_moeperf import (
    LAYER_FEATURES,
    MAX_PARTIAL_SUMS,
    WHOLE_ROW,
    Arithmetic,
    Call,
    Case,
    GemmWeights,
    Kernel,
    LayerBatch,
    LayerWeights,
    Matrices,
    Memory,
    RoutedBatch,
    format_of,
    production_block,
)

from .marlin_layout import align_blocks, align_with_skipped, code_bits, empty_blocks, permute_scales, repack

# The ids of SGLang's scalar types uint4b8 and uint8b128.
TYPE_IDS = {4: 1125899907892224, 8: 1125899923621888}
# Marlin starts up to four on each multiprocessor, and no GPU has more than 192 of those.
MOST_THREAD_BLOCKS = 4 * 192


def partial_sums(k: int, n: int) -> int:
    """The most blocks of threads that can share a column, each of which adds its part of K in the activation dtype.

    Marlin cuts the GEMM into tiles of at least 64 of K and at most 256 of N, and deals them out evenly, in order.
    """
    columns = max(n // 256, 1)
    return max(min(k // 64, -(-MOST_THREAD_BLOCKS // columns) + 1, MAX_PARTIAL_SUMS), 1)


def _gemm_sizes(case: Case) -> list[tuple[int, int]]:
    """K and N of each call."""
    if case.op == "routed_gemm":
        return [(case.hidden, case.intermediate)]
    return [(case.hidden, (1 + case.description.gated) * case.intermediate), (case.intermediate, case.hidden)]


@dataclass(frozen=True)
class WeightType:
    id: int


@dataclass(frozen=True)
class _Packed:
    codes: Tensor
    scales: Tensor
    bits: int
    bias: Tensor | None


class Marlin(Kernel):
    formats: ClassVar[tuple[str, ...]] = ("int4", "int4_fp16", "int8_k", "int8_k_fp16")
    groups: ClassVar[tuple[int, ...]] = (32, 64, 128, WHOLE_ROW)
    skipped_id = "negative"

    def gemm(self) -> Callable[..., object]:
        raise NotImplementedError

    def align(self, ids: Tensor, experts: int, block: int, blocks: Sequence[Tensor]) -> None:
        """Fill the tensors of `empty_blocks`. This takes 21 launches, so a library's own kernel should replace it."""
        for target, source in zip(blocks, align_blocks(ids, experts, block), strict=False):
            target[: len(source)] = source

    def weight_type(self, bits: int) -> object:
        return WeightType(TYPE_IDS[bits])

    def unsupported(self, case: Case) -> str | None:
        ragged = any(n % 128 or k % 64 for k, n in _gemm_sizes(case))
        return "Marlin needs N in multiples of 128 and K in multiples of 64" if ragged else None

    @classmethod
    def arithmetic_for(cls, case: Case) -> Arithmetic:
        parts = 1 if case.reduce == "fp32" else max(partial_sums(k, n) for k, n in _gemm_sizes(case))
        # It scales the weights, and applies the routing weights, in the activation dtype.
        dtype = "fp16" if format_of(case).activation_dtype == torch.float16 else "bf16"
        return Arithmetic(weights=dtype, partial_sums=parts, routing_weights=dtype)

    @classmethod
    def memory(cls, case: Case, weight_bytes: int) -> Memory:
        activations = 8 * case.plan.draws * case.tokens * case.top_k * (case.hidden + case.intermediate)
        return Memory(copy=weight_bytes, scratch=24 * case.hidden * case.intermediate + activations, keeps_source=False)

    def pack(self, stacked: Sequence[Matrices], places: Sequence[int]) -> _Packed:
        """Several matrices with one K become one with their Ns side by side."""
        k, n, bits = stacked[0].columns, sum(matrices.rows for matrices in stacked), code_bits(stacked[0])
        source_scales = stacked[0].scales
        assert source_scales is not None
        codes = torch.empty(len(places), k // 16, n * bits // 2, dtype=torch.int32, device=self.device)
        scales = torch.empty(len(places), source_scales.shape[2], n, dtype=source_scales.dtype, device=self.device)
        for expert, place in enumerate(places):
            parts = [repack(matrices, place) for matrices in stacked]
            codes[expert], scales[expert] = (torch.cat(pieces, 1) for pieces in zip(*parts, strict=True))
        self.workspace = torch.zeros(MOST_THREAD_BLOCKS, dtype=torch.int32, device=self.device)
        biases = [matrices.bias[list(places)] for matrices in stacked if matrices.bias is not None]
        # Biases are ordered like the scales of a whole row.
        bias = permute_scales(torch.cat(biases, 1).view(1, -1)).view(-1, n).to(self.device) if biases else None
        return _Packed(codes, scales, bits, bias)

    def matmul(
        self, a: Tensor, packed: _Packed, c: Tensor, blocks: Sequence[Tensor], mix: Tensor, block: int, **how: Any
    ) -> Call:
        """`how` holds top_k, multiply and reduce, and `skips` if a block's expert may be -1."""
        tensors = (a, c, packed.codes, None, packed.scales, None, None, None, None, self.workspace, *blocks, mix)
        routing = (block, how["top_k"], how["multiply"], how.get("skips", False))
        shape = (self.weight_type(packed.bits), len(a), c.shape[1], a.shape[1])
        flags = (True, how["reduce"] == "atomic", how["reduce"] == "fp32", False)
        return partial(self.gemm(), *tensors, *routing, *shape, *flags)


class MarlinGemm(Marlin):
    operation = "routed_gemm"

    def load(self, weights: GemmWeights) -> None:
        self.packed = self.pack([weights.matrices], range(weights.experts))

    def bind(self, batch: RoutedBatch) -> Call:
        skips = bool((batch.ids < 0).any())
        blocks = (align_with_skipped if skips else align_blocks)(batch.ids, len(self.packed.codes), batch.block)
        how = {"top_k": batch.ids.shape[1], "multiply": batch.multiply, "reduce": batch.reduce, "skips": skips}
        return self.matmul(batch.x, self.packed, batch.out, blocks, batch.routing_weights, batch.block, **how)


class MarlinLayer(Marlin):
    """The slots are aligned to blocks, as serving must do for each call. Gate and up take one GEMM, and down one."""

    formats = ("int4",)
    groups = (128,)
    features = ("expert_map", *(name for name in LAYER_FEATURES if name != "biases"))
    input_dtypes: ClassVar = {"ids": torch.int32}

    def load(self, weights: LayerWeights) -> None:
        places = weights.expert_map[weights.expert_map >= 0].tolist()
        self.layer, inward = weights.layer, [part for part in (weights.gate, weights.up) if part.rows]
        self.gate_up, self.down = self.pack(inward, places), self.pack([weights.down], places)

    def bind(self, batch: LayerBatch) -> Call:
        (tokens, top_k), experts, mix = batch.ids.shape, len(self.down.codes), batch.routing_weights
        block = production_block(tokens, top_k, experts)
        first, second = (
            batch.x.new_empty(tokens * top_k, packed.scales.shape[2]) for packed in (self.gate_up, self.down)
        )
        (gate, up), early = first.chunk(2, 1) if self.layer.gated else (first, first), self.layer.weights_on_input
        *blocks, scratch = empty_blocks(batch.ids, experts, block)
        # Before SM90 a GPU has no fast atomic addition of bf16, and SGLang adds the parts in fp32.
        reduce = "fp32" if self.device == "cuda" and torch.cuda.get_device_capability() < (9, 0) else "atomic"
        matmul = partial(self.matmul, blocks=blocks, mix=mix, block=block, reduce=reduce)

        def call() -> None:
            if tokens:
                self.align(batch.ids, experts, block, [*blocks, scratch])
            matmul(batch.x, self.gate_up, first, top_k=top_k, multiply=early)()
            matmul(self.layer.activate(gate, up), self.down, second, top_k=1, multiply=not early)()
            torch.sum(second.unflatten(0, (tokens, top_k)), 1, out=batch.out)

        return call
