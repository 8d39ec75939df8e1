"""Whole layers in plain torch: the baselines."""

from collections.abc import Callable
from functools import lru_cache, partial
from typing import ClassVar

import torch
from torch import Tensor

from pytest_moeperf import (
    LAYER_FEATURES,
    Arithmetic,
    Call,
    Case,
    LayerBatch,
    LayerWeights,
    Matrices,
    Memory,
    Needs,
    nibbles,
)

from .common import ANY_LAYOUT, OnlyTorch, why_not_grouped

FLOATS = ("fp32", "fp16", "bf16")
TILES_IF_ANY = Needs("amx", fallback=True)


def _rows(values: Tensor, tokens: Tensor) -> Tensor:
    """Indexing would keep a transposed layout, which some of torch's matmuls refuse."""
    return values.index_select(0, tokens)


Matmul = Callable[[Tensor, str], Tensor]
"""It multiplies some values by the named matrix."""


class _Layer(OnlyTorch):
    features: ClassVar[tuple[str, ...]] = ("expert_map", *ANY_LAYOUT, *LAYER_FEATURES)

    def load(self, weights: LayerWeights) -> None:
        self.weights, self.expert_map = weights, weights.expert_map.to(self.device)
        parts = {"gate": weights.gate, "up": weights.up, "down": weights.down}
        self.matrices = {name: part for name, part in parts.items() if part.rows}
        self.data = {name: part.data.to(self.device) for name, part in self.matrices.items()}
        self.biases = {name: part.bias.to(self.device) for name, part in self.matrices.items() if part.bias is not None}

    def forward(self, x: Tensor, mix: Tensor, places: int | Tensor, matmul: Matmul) -> Tensor:
        """The outputs of the experts at these places, times their routing weights."""
        layer = self.weights.layer

        def biased(values: Tensor, name: str) -> Tensor:
            return matmul(values, name) + self.biases[name][places] if self.biases else matmul(values, name)

        if layer.weights_on_input:
            x = (x * mix).to(x.dtype)
        up = biased(x, "up")
        down = biased(layer.activate(biased(x, "gate") if layer.gated else up, up), "down")
        return down.float() if layer.weights_on_input else down * mix


class _Loop(_Layer):
    """Sorts the tokens by expert, and runs the experts one by one."""

    features = (*_Layer.features, "skipped_ids", "expert_parallel")

    def matmul(self, values: Tensor, name: str, place: int) -> Tensor:
        raise NotImplementedError

    def bind(self, batch: LayerBatch) -> Call:
        def expert(place: int, tokens: Tensor, mix: Tensor) -> Tensor:
            return self.forward(_rows(batch.x, tokens), mix, place, partial(self.matmul, place=place))

        return self.loop(batch, expert)

    def loop(self, batch: LayerBatch, expert: Callable[[int, Tensor, Tensor], Tensor]) -> Call:
        """`expert` takes an expert's place in the weights, the numbers of its tokens, and their routing weights."""
        places = {expert_id: place for expert_id, place in enumerate(self.weights.expert_map.tolist()) if place >= 0}
        top_k = self.weights.top_k
        total = torch.empty_like(batch.out, dtype=torch.float32)

        def call() -> None:
            total.zero_()
            (by_expert, slots), mix = batch.ids.reshape(-1).sort(), batch.routing_weights.reshape(-1, 1)
            used, counts = by_expert.unique_consecutive(return_counts=True)
            for expert_id, chosen in zip(used.tolist(), slots.split(counts.tolist()), strict=True):
                if expert_id in places:
                    tokens = chosen // top_k
                    total.index_add_(0, tokens, expert(places[expert_id], tokens, mix[chosen]))
            batch.out.copy_(total)

        return call


class Expert(_Loop):
    name = "torch.expert"
    formats = FLOATS
    baseline = "bf16"

    @classmethod
    def hardware_for(cls, case: Case) -> Needs | None:
        return cls.hardware or (TILES_IF_ANY if case.format == "bf16" else None)

    def matmul(self, values: Tensor, name: str, place: int) -> Tensor:
        return values @ self.data[name][place].T


class Int8(_Loop):
    """Symmetric int8 activations with a scale per row, and int32 sums."""

    name = "torch.int8"
    formats = ("int8",)
    arithmetic = Arithmetic(activations="int8", intermediates="fp32")
    hardware = TILES_IF_ANY

    def bind(self, batch: LayerBatch) -> Call:
        return self.loop(
            batch, lambda place, tokens, mix: self.expert(place, mix, *quantize_rows(_rows(batch.x, tokens)))
        )

    def expert(self, place: int, mix: Tensor, codes: Tensor, scales: Tensor) -> Tensor:
        def matmul(values: Tensor, name: str) -> Tensor:
            left, row_scales = quantize_rows(values) if name == "down" else (codes, values)
            sums, own_scales = torch._int_mm(left, self.data[name][place].T), self.matrices[name].scales
            assert own_scales is not None
            return sums * row_scales * own_scales[place].T

        # To weight the input is to weight its scales, so they stand for it.
        return self.forward(scales, mix, place, matmul)


class Int8Prequantized(Int8):
    """The same, with the input quantized outside the timed call."""

    name, served = "torch.int8_prequantized", False
    twin = Int8.name

    def bind(self, batch: LayerBatch) -> Call:
        codes, scales = quantize_rows(batch.x)
        return self.loop(
            batch, lambda place, tokens, mix: self.expert(place, mix, _rows(codes, tokens), scales[tokens])
        )


def quantize_rows(values: Tensor) -> tuple[Tensor, Tensor]:
    values = values.float()
    scales = values.abs().amax(1, keepdim=True) / 127
    return (values / scales).nan_to_num_(0).round_().to(torch.int8), scales


class Int4(_Loop):
    name = "torch.int4"
    formats = ("int4",)
    groups = (64, 128)

    @classmethod
    def memory(cls, case: Case, weight_bytes: int) -> Memory:
        # It stores a zero point beside each scale, and repacks each matrix from int32 codes.
        scratch = super().memory(case, weight_bytes).scratch + 8 * case.hidden * case.intermediate
        return Memory(copy=weight_bytes * 10 // 9, scratch=scratch)

    def load(self, weights: LayerWeights) -> None:
        super().load(weights)
        self.packed = {
            name: [_repack_int4(matrices, place) for place in range(weights.experts)]
            for name, matrices in self.matrices.items()
        }

    def matmul(self, values: Tensor, name: str, place: int) -> Tensor:
        (codes, scales), group = self.packed[name][place], self.weights.up.format.group
        result: Tensor = torch.ops.aten._weight_int4pack_mm_for_cpu(values, codes, group, scales)
        return result


def _repack_int4(matrices: Matrices, place: int) -> tuple[Tensor, Tensor]:
    assert matrices.scales is not None
    scales = matrices.scales[place].T
    packed = torch.ops.aten._convert_weight_to_int4pack_for_cpu(nibbles.unpack(matrices.data[place]).int(), 1)
    return packed, torch.stack([scales, torch.zeros_like(scales)], 2)


class Nvfp4(_Loop):
    """Decodes a matrix to bf16 for each matmul, as kernels do on hardware without FP4."""

    name, served = "torch.nvfp4", False
    formats = ("nvfp4",)
    arithmetic = Arithmetic(weights="bf16")
    hardware = TILES_IF_ANY

    @classmethod
    def memory(cls, case: Case, weight_bytes: int) -> Memory:
        return Memory(scratch=super().memory(case, weight_bytes).scratch + 12 * case.hidden * case.intermediate)

    def load(self, weights: LayerWeights) -> None:
        super().load(weights)
        magnitudes = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6])
        self.levels = torch.cat([magnitudes, -magnitudes])

    def matmul(self, values: Tensor, name: str, place: int) -> Tensor:
        matrices = self.matrices[name]
        assert matrices.scales is not None
        assert matrices.global_scales is not None
        scales = matrices.scales[place].float() * matrices.global_scales[place]
        levels = self.levels.index_select(0, nibbles.unpack(self.data[name][place]).flatten().int())
        return values @ levels.view(*scales.shape, -1).mul_(scales[..., None]).flatten(1).bfloat16().T


@lru_cache(maxsize=1)
def _scratch(size: int, dtype: torch.dtype, device: torch.device) -> Tensor:
    """Shared by every layer in a rotation."""
    return torch.empty(size, dtype=dtype, device=device)


class _Gathered(_Layer):
    """Copies out a matrix for every token and expert, as naive implementations do."""

    formats = FLOATS

    @classmethod
    def memory(cls, case: Case, weight_bytes: int) -> Memory:
        gathered = case.tokens * case.top_k * weight_bytes // ((2 + case.description.gated) * case.experts)
        return Memory(scratch=super().memory(case, weight_bytes).scratch + gathered)

    def matmul(self, values: Tensor, gathered: Tensor) -> Tensor:
        """[tokens, top_k, K] by [tokens, top_k, N, K]"""
        raise NotImplementedError

    def bind(self, batch: LayerBatch) -> Call:
        weights = self.weights
        x = batch.x[:, None].expand(-1, weights.top_k, -1)
        scratch = _scratch(batch.ids.numel() * weights.hidden * weights.intermediate, x.dtype, x.device)

        def call() -> None:
            places = self.expert_map[batch.ids]

            def project(values: Tensor, name: str) -> Tensor:
                gathered = scratch.view(-1, *self.data[name].shape[1:]) if len(x) else self.data[name][:0]
                torch.index_select(self.data[name], 0, places.reshape(-1), out=gathered)
                return self.matmul(values, gathered.unflatten(0, places.shape))

            batch.out.copy_(self.forward(x, batch.routing_weights[..., None], places, project).sum(1))

        return call


class Bmm(_Gathered):
    name, served = "torch.bmm", False

    def matmul(self, values: Tensor, gathered: Tensor) -> Tensor:
        outputs = torch.bmm(values.flatten(0, 1)[:, None], gathered.flatten(0, 1).mT)
        return outputs.view(gathered.shape[:3])


class Einsum(_Gathered):
    name, served = "torch.einsum", False

    def matmul(self, values: Tensor, gathered: Tensor) -> Tensor:
        return torch.einsum("tjk,tjnk->tjn", values, gathered)


class GroupedMm(_Layer):
    name = "torch.grouped_mm"
    formats = FLOATS

    def unsupported(self, case: Case) -> str | None:
        return why_not_grouped(case, self.device)

    def bind(self, batch: LayerBatch) -> Call:
        weights = self.weights
        total = torch.empty_like(batch.out, dtype=torch.float32)
        experts = torch.arange(weights.experts, device=batch.ids.device)

        def call() -> None:
            ids, mix = batch.ids.reshape(-1), batch.routing_weights.reshape(-1, 1)
            places, slots = self.expert_map[ids].sort()
            ends = torch.searchsorted(places, experts, right=True, out_int32=True)
            tokens = slots // weights.top_k

            def matmul(values: Tensor, name: str) -> Tensor:
                return torch._grouped_mm(values, self.data[name].mT, ends)

            outputs = self.forward(_rows(batch.x, tokens), mix[slots], places, matmul)
            batch.out.copy_(total.zero_().index_add_(0, tokens, outputs))

        return call
