"""Whole layers in plain torch: the baselines."""

from collections.abc import Callable
from dataclasses import replace
from functools import lru_cache
from typing import ClassVar

import torch
from torch import Tensor
from torch.nn.functional import silu

from ..arithmetic import Arithmetic
from ..formats import nibbles
from ..formats.matrices import Matrices
from ..hardware import Needs
from ..memory import Memory
from ..ops.case import Case
from ..ops.layer import LayerBatch
from ..ops.weights import LayerWeights
from .base import Call
from .spec import KernelSpec
from .torch_base import ANY_LAYOUT, TorchKernel, on_cuda

FLOATS = ("fp32", "fp16", "bf16")
TILES_IF_ANY = Needs("amx", fallback=True)


def _rows(values: Tensor, tokens: Tensor) -> Tensor:
    """Indexing would keep a transposed layout, which some of torch's products refuse."""
    return values.index_select(0, tokens)


class _Layer(TorchKernel):
    features: ClassVar[tuple[str, ...]] = ("expert_map", *ANY_LAYOUT)

    def load(self, weights: LayerWeights) -> None:
        parts = (weights.gate, weights.up, weights.down)
        gate, up, down = (replace(matrices, data=matrices.data.to(self.device)) for matrices in parts)
        self.weights = replace(weights, gate=gate, up=up, down=down, expert_map=weights.expert_map.to(self.device))


class _Loop(_Layer):
    """Sorts the tokens by expert, and runs the experts one by one."""

    features = (*_Layer.features, "skipped_ids")

    def loop(self, batch: LayerBatch, expert: Callable[[int, Tensor], Tensor]) -> Call:
        """`expert` takes an expert's place in the weights and the numbers of its tokens."""
        places = dict(enumerate(self.weights.expert_map.tolist()))
        top_k = self.weights.top_k
        total = torch.empty_like(batch.out, dtype=torch.float32)

        def call() -> None:
            total.zero_()
            (by_expert, slots), mix = batch.ids.reshape(-1).sort(), batch.routing_weights.reshape(-1, 1)
            used, counts = by_expert.unique_consecutive(return_counts=True)
            for expert_id, chosen in zip(used.tolist(), slots.split(counts.tolist()), strict=True):
                if expert_id in places:
                    tokens = chosen // top_k
                    total.index_add_(0, tokens, expert(places[expert_id], tokens) * mix[chosen])
            batch.out.copy_(total)

        return call


class Expert(_Loop):
    name = "torch.expert"
    formats = FLOATS
    baseline = "bf16"

    @classmethod
    def hardware_for(cls, case: Case) -> Needs | None:
        return cls.hardware or (TILES_IF_ANY if case.format == "bf16" else None)

    def bind(self, batch: LayerBatch) -> Call:
        gate, up, down = self.weights.gate.data, self.weights.up.data, self.weights.down.data

        def expert(place: int, tokens: Tensor) -> Tensor:
            x = _rows(batch.x, tokens)
            return (silu(x @ gate[place].T) * (x @ up[place].T)) @ down[place].T

        return self.loop(batch, expert)


class Int8(_Loop):
    """Symmetric int8 activations with a scale per row, and int32 sums."""

    name = "torch.int8"
    formats = ("int8",)
    arithmetic = Arithmetic(activations="int8", intermediates="fp32")
    hardware = TILES_IF_ANY

    def bind(self, batch: LayerBatch) -> Call:
        return self.loop(batch, lambda place, tokens: self.expert(place, *quantize_rows(_rows(batch.x, tokens))))

    def expert(self, place: int, codes: Tensor, scales: Tensor) -> Tensor:
        gate, up = (_int8_product(codes, scales, part, place) for part in (self.weights.gate, self.weights.up))
        return _int8_product(*quantize_rows(silu(gate) * up), self.weights.down, place)


class Int8Prequantized(Int8):
    """The same, with the input quantized outside the timed call."""

    name = "torch.int8_prequantized"
    twin = Int8.name

    def bind(self, batch: LayerBatch) -> Call:
        codes, scales = quantize_rows(batch.x)
        return self.loop(batch, lambda place, tokens: self.expert(place, _rows(codes, tokens), scales[tokens]))


def quantize_rows(values: Tensor) -> tuple[Tensor, Tensor]:
    values = values.float()
    scales = values.abs().amax(1, keepdim=True) / 127
    return (values / scales).nan_to_num_(0).round_().to(torch.int8), scales


def _int8_product(codes: Tensor, scales: Tensor, matrices: Matrices, place: int) -> Tensor:
    assert matrices.scales is not None
    return torch._int_mm(codes, matrices.data[place].T) * scales * matrices.scales[place].T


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
        self.packed = [
            [_repack_int4(matrices, place) for matrices in (weights.gate, weights.up, weights.down)]
            for place in range(weights.experts)
        ]

    def bind(self, batch: LayerBatch) -> Call:
        product, group = torch.ops.aten._weight_int4pack_mm_for_cpu, self.weights.gate.format.group

        def expert(place: int, tokens: Tensor) -> Tensor:
            (gate, gate_scales), (up, up_scales), (down, down_scales) = self.packed[place]
            x = _rows(batch.x, tokens)
            hidden = silu(product(x, gate, group, gate_scales)) * product(x, up, group, up_scales)
            result: Tensor = product(hidden, down, group, down_scales)
            return result

        return self.loop(batch, expert)


def _repack_int4(matrices: Matrices, place: int) -> tuple[Tensor, Tensor]:
    assert matrices.scales is not None
    scales = matrices.scales[place].T
    packed = torch.ops.aten._convert_weight_to_int4pack_for_cpu(nibbles.unpack(matrices.data[place]).int(), 1)
    return packed, torch.stack([scales, torch.zeros_like(scales)], 2)


@lru_cache(maxsize=1)
def _scratch(size: int, dtype: torch.dtype, device: torch.device) -> Tensor:
    """Shared by every layer in a rotation."""
    return torch.empty(size, dtype=dtype, device=device)


class _Gathered(_Layer):
    """Copies out a matrix for every token and expert, as naive implementations do."""

    formats = FLOATS

    @classmethod
    def memory(cls, case: Case, weight_bytes: int) -> Memory:
        gathered = case.tokens * case.top_k * weight_bytes // (3 * case.experts)
        return Memory(scratch=super().memory(case, weight_bytes).scratch + gathered)

    def product(self, values: Tensor, gathered: Tensor) -> Tensor:
        """[tokens, top_k, K] by [tokens, top_k, N, K]"""
        raise NotImplementedError

    def bind(self, batch: LayerBatch) -> Call:
        weights = self.weights
        x = batch.x[:, None].expand(-1, weights.top_k, -1)
        scratch = _scratch(batch.ids.numel() * weights.hidden * weights.intermediate, x.dtype, x.device)

        def call() -> None:
            places = weights.expert_map[batch.ids]

            def project(values: Tensor, matrices: Matrices) -> Tensor:
                gathered = scratch.view(-1, matrices.rows, matrices.columns) if len(x) else matrices.data[:0]
                torch.index_select(matrices.data, 0, places.reshape(-1), out=gathered)
                return self.product(values, gathered.unflatten(0, places.shape))

            hidden = silu(project(x, weights.gate)) * project(x, weights.up)
            batch.out.copy_((project(hidden, weights.down) * batch.routing_weights[..., None]).sum(1))

        return call


class Bmm(_Gathered):
    name = "torch.bmm"

    def product(self, values: Tensor, gathered: Tensor) -> Tensor:
        products = torch.bmm(values.flatten(0, 1)[:, None], gathered.flatten(0, 1).mT)
        return products.view(gathered.shape[:3])


class Einsum(_Gathered):
    name = "torch.einsum"

    def product(self, values: Tensor, gathered: Tensor) -> Tensor:
        return torch.einsum("tjk,tjnk->tjn", values, gathered)


class GroupedMm(_Layer):
    name = "torch.grouped_mm"
    formats = FLOATS

    def unsupported(self, case: Case) -> str | None:
        return "torch needs rows in multiples of 16 bytes" if case.hidden % 8 or case.intermediate % 8 else None

    def bind(self, batch: LayerBatch) -> Call:
        weights = self.weights
        gate, up, down = weights.gate.data.mT, weights.up.data.mT, weights.down.data.mT
        total = torch.empty_like(batch.out, dtype=torch.float32)
        experts = torch.arange(weights.experts, device=batch.ids.device)

        def call() -> None:
            ids, mix = batch.ids.reshape(-1), batch.routing_weights.reshape(-1, 1)
            places, slots = weights.expert_map[ids].sort()
            ends = torch.searchsorted(places, experts, right=True, out_int32=True)
            tokens = slots // weights.top_k
            x = _rows(batch.x, tokens)
            hidden = silu(torch._grouped_mm(x, gate, ends)) * torch._grouped_mm(x, up, ends)
            batch.out.copy_(total.zero_().index_add_(0, tokens, torch._grouped_mm(hidden, down, ends) * mix[slots]))

        return call


KERNELS = [*map(KernelSpec, (Expert, Bmm, Einsum, GroupedMm, Int8, Int8Prequantized, Int4))]
KERNELS += map(on_cuda, [Expert, Bmm, Einsum, GroupedMm])
