"""`assert_routing_close`, for a router's output on the user's own logits."""

from dataclasses import replace

import torch
from torch import Tensor

from ..core.arithmetic import Arithmetic
from ..core.errors import BadInput
from ..models.router import Router
from ..ops.rounding import DTYPE_NAMES
from ..ops.router import RouterBatch, TopK, judge_routing
from .arguments import FLOATS, INTEGERS, described, tensor_of, with_shape
from .inputs import layer_dtype
from .judging import assertion


@assertion
def assert_routing_close(
    topk_weights: Tensor,
    topk_ids: Tensor,
    logits: Tensor,
    *,
    scoring: str = "softmax",
    renormalize: bool = True,
    bias: Tensor | None = None,
    scale: float | None = 1.0,
    num_expert_group: int | None = None,
    topk_group: int | None = None,
    arithmetic: Arithmetic | None = None,
) -> float:
    """Raise an `AssertionError` unless these are the experts and weights that the logits give, but for rounding.

        topk_weights, topk_ids = fused_topk(logits, top_k)
        assert_routing_close(topk_weights, topk_ids, logits)

    A token's experts may come in any order, and any choice among those that tie within rounding is correct. A repeated
    or out-of-range id never is. `scoring` is softmax, sigmoid, sqrtsoftplus or softmax_of_chosen. `bias` [experts] is
    added to the scores for the selection only, which keeps to the best `topk_group` of `num_expert_group` groups.
    The scores may be rounded to the dtype of the logits, unless `arithmetic` is `Arithmetic(intermediates="fp32")`.
    It returns the relative error of the weights.
    """
    __tracebackhide__ = True
    logits = _by_token(tensor_of("logits", logits, (*FLOATS, torch.float64)), "logits")
    if isinstance(topk_ids, Tensor) and topk_ids.is_floating_point():
        raise BadInput(f"topk_ids is {described(topk_ids)}; the arguments are topk_weights, topk_ids and logits")
    ids = _by_token(tensor_of("topk_ids", topk_ids, INTEGERS), "topk_ids")
    weights = _by_token(tensor_of("topk_weights", topk_weights, (*FLOATS, torch.float64)), "topk_weights")
    experts, top_k = logits.shape[1], ids.shape[1]
    if len(logits) != len(ids) == experts:
        raise BadInput(
            f"logits is {[*logits.shape]}, and must have a row for each of the {len(ids)} tokens; transpose it"
        )
    if top_k > experts:
        raise BadInput(f"topk_ids has {top_k} experts for each token, and logits only {experts}")
    if bias is not None:
        bias = tensor_of("bias", bias, (*FLOATS, torch.float64)).cpu().flatten()
        if not with_shape("bias", bias, [experts], "one number for each expert").isfinite().all():
            raise BadInput("bias holds NaN or infinity")
    if bool(topk_group) != bool(num_expert_group) and (topk_group or num_expert_group) != 1:
        raise BadInput("give num_expert_group and topk_group together")
    if not isinstance(arithmetic, Arithmetic | None):
        raise BadInput(
            f"arithmetic must be an Arithmetic, such as Arithmetic(intermediates='fp32'), not {arithmetic!r}"
        )
    router = Router(
        scoring=scoring,
        renormalize=renormalize,
        bias=bias is not None,
        num_expert_group=num_expert_group or 1,
        topk_group=topk_group or 1,
        scale=1 if scale is None else scale,
    )
    if reason := router.why_not_for(experts, top_k):
        raise BadInput(reason)
    arithmetic = arithmetic or Arithmetic(intermediates=DTYPE_NAMES[layer_dtype(logits, weights)])
    if weights.dtype in (torch.bfloat16, torch.float16) and not arithmetic.routing_weights:
        arithmetic = replace(arithmetic, routing_weights=DTYPE_NAMES[weights.dtype])
    output = TopK(weights, ids)
    verdict = judge_routing(RouterBatch(logits, bias, top_k, router, output), output, arithmetic)
    return verdict.enforce(arithmetic).rel_error


def _by_token(tensor: Tensor, name: str) -> Tensor:
    """Batch and sequence become one dimension."""
    if not (tensor.dim() and tensor.shape[-1]):
        raise BadInput(f"{name} is {described(tensor)}, and must have a row for each token")
    return tensor.cpu().reshape(-1, tensor.shape[-1])
