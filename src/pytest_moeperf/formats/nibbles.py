"""Four-bit codes, two to a byte, the even column low. Read as little-endian int32 that is eight, lowest first."""

import torch
from torch import Tensor


def pack(nibbles: Tensor) -> Tensor:
    """Takes codes from 0 to 15 in [..., K], and returns uint8 [..., K / 2]."""
    pairs = nibbles.to(torch.uint8).contiguous().view(torch.int16)
    return (pairs | (pairs >> 4)).to(torch.uint8)


def unpack(data: Tensor) -> Tensor:
    """Takes packed codes in any integer dtype, and returns uint8 with one code from 0 to 15 in each element."""
    pairs = data.contiguous().view(torch.uint8).to(torch.int16)
    return ((pairs | (pairs << 4)) & 0x0F0F).view(torch.uint8)
