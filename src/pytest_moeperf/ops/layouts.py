"""Inputs that lie in memory as a framework may leave them. The values stay the same."""

import torch
from torch import Tensor

from .case import Case


def laid_out(case: Case, x: Tensor, ids: Tensor, routing_weights: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    return _in_layout(x, case.layout), _in_layout(ids, case.layout), _in_layout(routing_weights, case.layout)


def _in_layout(tensor: Tensor, layout: str) -> Tensor:
    rows, columns = tensor.shape
    match layout:
        case "sliced":
            # The gaps hold valid values, so that a kernel that reads them is wrong and does not just crash.
            return torch.cat([tensor, tensor.flip(0, 1)], 1)[:, :columns]
        case "transposed":
            return tensor.T.contiguous().T
        case "unaligned":
            return torch.cat([tensor.new_zeros(1), tensor.flatten()])[1:].view(rows, columns)
    return tensor
