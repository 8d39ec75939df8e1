"""Why some rows are NaN or infinite. A reason is named only if it holds for all those rows, and for no other."""

import math
from collections.abc import Callable

import torch
from torch import Tensor

from ...core.arithmetic import Arithmetic
from .evidence import Evidence

EXP_LIMIT, FP16_LIMIT = math.log(torch.finfo(torch.float32).max), torch.finfo(torch.float16).max
# Within this share of a limit, rounding and the order of the steps decide: gate * exp(gate) overflows at 84.
MARGIN = 0.06
# With fewer rows of either kind, a reason may hold by chance.
LEAST_ROWS = 3


def overflow_cause(evidence: Evidence, arithmetic: Arithmetic) -> str | None:
    correct, judged = evidence.correct, evidence.expected.isfinite().all(1).nonzero()[:, 0][: evidence.most_rows]
    rows, is_nan = evidence.rows[judged], ~evidence.got[judged].isfinite().all(1)
    if min(int(is_nan.sum()), int((~is_nan).sum())) < LEAST_ROWS:
        return None

    def has_zero_group(place: int, x: Tensor) -> Tensor:
        groups = x.split(arithmetic.group_size or 32, 1)
        return torch.stack([~group.any(1) for group in groups], 1) * 2.0

    def is_zero(place: int, x: Tensor) -> Tensor:
        return ~x.any(1, keepdim=True) * 2.0

    def gate(place: int, x: Tensor) -> Tensor:
        return correct.matmul(correct.names[0], place, x) + correct.bias(correct.names[0], place)

    # Each gives values of which one over 1 spoils the row.
    reasons: dict[str, Callable[[int, Tensor], Tensor]] = {
        "a token that is all zero gives NaN, as by a division by its scale": is_zero,
        "a group of activations that are all zero gives NaN, as by a division by its scale": has_zero_group,
        "the output overflows fp16": lambda place, x: correct.expert(place, x).abs() / FP16_LIMIT,
    }
    if len(correct.names) > 1:
        reasons |= {
            f"exp overflows where gate is over {EXP_LIMIT:.1f}": lambda place, x: gate(place, x) / EXP_LIMIT,
            f"exp overflows where gate is under -{EXP_LIMIT:.1f}": lambda place, x: -gate(place, x) / EXP_LIMIT,
            "the input of down overflows fp16": lambda place, x: correct.last_input(place, x).abs() / FP16_LIMIT,
        }
    holding = []
    for cause, values in reasons.items():
        peaks = torch.zeros(rows.places.shape)
        for place in rows.places[rows.places >= 0].unique().tolist():
            slots = rows.places == place
            peaks[slots] = values(place, rows.x[rows.tokens[slots]].float()).amax(1)
        if (peaks.amax(1)[is_nan] > 1 - MARGIN).all() and (peaks.amax(1)[~is_nan] < 1 + MARGIN).all():
            holding.append(cause)
    return ", or ".join(holding) or None
