"""Marlin's order of weights and scales, and its blocks of slots."""

import torch
from torch import Tensor

from pytest_moeperf import Matrices, nibbles

# A tile of 16 x 64 codes has k = 8a + 2b + c and n = 16d + 8e + f. Its axes are (a, b, c, d, e, f), and Marlin stores
# them in the order that its threads load them. These are the places in the tile of the stored codes, by their bits.
_TILE = torch.arange(16 * 64).view(2, 4, 2, 4, 2, 8)
_PLACES = {4: _TILE.permute(5, 1, 3, 2, 4, 0).flatten(), 8: _TILE.permute(5, 1, 3, 4, 2, 0).flatten()}


def pack_codes(codes: Tensor, bits: int) -> Tensor:
    """uint8 [K, N] to int32 [K / 16, N * bits / 2]"""
    k, n = codes.shape
    tiles = codes.reshape(k // 16, 16, n // 64, 64).transpose(1, 2).flatten(2)
    ordered = tiles.gather(2, _PLACES[bits].to(codes.device).expand_as(tiles)).flatten(1)
    return (nibbles.pack(ordered) if bits == 4 else ordered).view(torch.int32)


def unpack_codes(packed: Tensor, bits: int) -> Tensor:
    k, n = 16 * len(packed), packed.shape[1] * 2 // bits
    ordered = (nibbles.unpack(packed) if bits == 4 else packed.view(torch.uint8)).view(k // 16, n // 64, 16 * 64)
    tiles = torch.empty_like(ordered).scatter_(2, _PLACES[bits].to(packed.device).expand_as(ordered), ordered)
    return tiles.view(k // 16, n // 64, 16, 64).transpose(1, 2).reshape(k, n)


def permute_scales(scales: Tensor) -> Tensor:
    """[K / group, N], either way: the permutation is its own inverse."""
    runs = scales.reshape(-1, 8, 8, 1) if len(scales) > 1 else scales.reshape(-1, 4, 4, 2)
    return runs.transpose(1, 2).reshape(scales.shape)


def code_bits(matrices: Matrices) -> int:
    return 8 if matrices.data.dtype == torch.int8 else 4


def repack(matrices: Matrices, expert: int) -> tuple[Tensor, Tensor]:
    """One expert's codes, as uint4b8 or uint8b128, and scales."""
    assert matrices.scales is not None
    data, bits = matrices.data[expert], code_bits(matrices)
    codes = nibbles.unpack(data) if bits == 4 else data.view(torch.uint8) ^ 0x80
    return pack_codes(codes.T, bits), permute_scales(matrices.scales[expert].T)


def align_blocks(ids: Tensor, experts: int, block: int) -> tuple[Tensor, Tensor, Tensor]:
    """Slots by expert, each expert padded to whole blocks with the slot count; each block's expert; the padded length.

    The shapes do not depend on the values, so nothing here waits for the device.
    """
    count, device = ids.numel(), ids.device
    by_expert, slots = ids.flatten().long().sort(stable=True)
    edges = torch.searchsorted(by_expert, torch.arange(experts + 1, device=device))
    padded = (edges.diff() + block - 1) // block * block
    ends = padded.cumsum(0)
    length = -(-(count + min(experts, count) * (block - 1)) // block) * block
    sorted_slots = torch.full((length,), count, dtype=torch.int32, device=device)
    sorted_slots[torch.arange(count, device=device) + (ends - padded - edges[:-1])[by_expert]] = slots.int()
    owners = torch.searchsorted(ends, torch.arange(0, length, block, device=device), right=True, out_int32=True)
    return sorted_slots, owners.clamp_(max=experts - 1), ends[-1:].int()


def align_with_skipped(ids: Tensor, experts: int, block: int) -> tuple[Tensor, Tensor, Tensor]:
    """Slots with an id of -1 come first, in blocks whose expert is -1."""
    slots, owners, length = align_blocks(ids + 1, experts + 1, block)
    return slots, owners - 1, length


def empty_blocks(ids: Tensor, experts: int, block: int) -> list[Tensor]:
    """Room for the three results of `align_blocks`, and then the scratch that SGLang's kernel for that job needs."""
    most = -(-(ids.numel() + min(experts + 1, ids.numel()) * (block - 1)) // block)
    return [torch.zeros(size, dtype=torch.int32, device=ids.device) for size in (most * block, most, 1, experts + 2)]
