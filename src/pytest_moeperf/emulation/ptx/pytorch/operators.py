"""The operators for which torch's CPU code does not take all that a GPU's does."""

import warnings
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import scaled_dot_product_attention
from torch.utils._pytree import tree_map_only


def replace_operators() -> None:
    # torch warns when an operator that has a kernel is given another.
    with warnings.catch_warnings(action="ignore"):
        torch.library.impl("aten::histc", "CUDA", _histogram)
        for name in ("_softmax", "_log_softmax"):
            forward, backward = getattr(torch, name), getattr(torch, f"{name}_backward_data")
            torch.library.impl(f"aten::{name}", "CUDA", partial(_softmax, forward))
            torch.library.impl(f"aten::{name}_backward_data", "CUDA", partial(_softmax_gradient, backward))
        for key in ("CUDA", "AutogradCUDA"):
            torch.library.impl("aten::scaled_dot_product_attention", key, _attention)


def _histogram(values: Tensor, *arguments: float) -> Tensor:
    """MoE layers count their ids with `histc`, which takes integers only on a GPU."""
    return torch.histc(values.cpu().double(), *arguments).to(values)  # type: ignore[arg-type]


def _softmax(forward: Callable[..., Tensor], values: Tensor, dim: int, half_to_float: bool) -> Tensor:
    """Routers ask for the softmax of fp16 logits in fp32."""
    return forward(values.cpu().float() if half_to_float else values.cpu(), dim, False).cuda()


def _softmax_gradient(
    backward: Callable[..., Tensor], gradient: Tensor, output: Tensor, dim: int, input_dtype: torch.dtype
) -> Tensor:
    return backward(gradient.cpu(), output.cpu(), dim, gradient.dtype).to("cuda", input_dtype)


def _attention(*arguments: Any, **options: Any) -> Tensor:
    """A CUDA build of torch would ask cuDNN and the driver which kernel to use."""
    arguments, options = tree_map_only(Tensor, Tensor.cpu, (arguments, options))
    return scaled_dot_product_attention(*arguments, **options).cuda()
