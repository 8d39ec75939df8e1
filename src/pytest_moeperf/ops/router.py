"""The router: from logits to the ids and routing weights of each token's experts."""

import math
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import get_args

import numpy as np
import torch
from torch import Tensor

from ..checkpoints.router import SCORES, by_group, group_scores, route, weights_of
from ..core.arithmetic import Arithmetic
from ..core.errors import BadInput, one_of
from ..core.row import Detail
from ..models.router import Router
from .base import Cost, Reference, format_of, generator
from .case import Case, Logits
from .changes import Changes, Signs
from .rounding import DTYPES
from .verdict import Verdict, unwritten_note
from .weightless import Weightless, without_weights

FP32 = torch.finfo(torch.float32)
# Models add this to the sum that they renormalize by, and kernels may or may not.
RENORMALIZING_EPSILON = 1e-20
# A score may be off by this many units in the last place of fp32. A fast exp loses further ones as its argument grows.
ULPS, ULPS_PER_ARGUMENT = 8, 2
# In a narrower dtype, each of so many steps may round: a sum, exp and a division.
NARROW_STEPS = 3
# In bf16, a logsumexp of usual logits is off by up to this. One of larger logits is too coarse to excuse.
LOGSUMEXP_ERROR = 0.03
ORDER = "the call must return (topk_weights, topk_ids), or fill batch.out"


@dataclass(frozen=True, eq=False)
class TopK:
    """A router's output. A token's experts may come in any order."""

    topk_weights: Tensor
    """float32 [tokens, top_k]"""
    topk_ids: Tensor
    """int32 [tokens, top_k]"""


@dataclass(frozen=True, eq=False)
class RouterBatch:
    """The inputs of one call, and the buffers for its output."""

    logits: Tensor
    """[tokens, experts], in the case's format"""
    bias: Tensor | None
    """float32 [experts], if the router has one"""
    top_k: int
    router: Router
    out: TopK


@dataclass(frozen=True)
class Bounds:
    """Between these lies what a correct kernel computes, however it rounds."""

    low: Tensor
    high: Tensor


class RouterReference(Reference):
    batches: Sequence[RouterBatch]

    def judge(self, outputs: Iterable[TopK], arithmetic: Arithmetic, first: int = 0) -> Verdict:
        verdicts = []
        for call, (batch, output) in enumerate(zip(self.batches[first:], outputs, strict=False), first):
            verdict = judge_routing(batch, output, arithmetic)
            if verdict.problems:
                verdict.problems[0] = f"in call {call}, {verdict.problems[0]}"
                return verdict
            verdicts.append(verdict)
        errors, shares = [v.rel_error for v in verdicts], [v.share_of_limit for v in verdicts]
        return Verdict([], sum(errors) / max(len(errors), 1), max(shares, default=0))

    def first_exact(self) -> TopK:
        batch = self.batches[0]
        weights, ids = route(batch.router, batch.logits.double(), batch.bias, batch.top_k)
        return TopK(weights, ids.int())


def judge_routing(batch: RouterBatch, output: TopK, arithmetic: Arithmetic) -> Verdict:
    """A token whose logits have no softmax, as with a NaN, may have any weights and any distinct experts."""
    if problem := next(_malformed(batch, output), None):
        return Verdict([problem], math.inf, math.inf)
    tokens = batch.logits.double().amax(1).isfinite().nonzero()[:, 0]
    logits, ids = batch.logits[tokens].double(), output.topk_ids.long()[tokens]
    router, dtype = _equivalent(batch.router), DTYPES.get(arithmetic.intermediates or "", batch.logits.dtype)
    choice_scores = _score_bounds(router.scoring, logits, dtype)
    if batch.bias is not None:
        added_in = DTYPES.get(arithmetic.weights or "", torch.promote_types(dtype, batch.bias.dtype))
        rounding = max(torch.finfo(added_in).eps, FP32.eps) * (
            choice_scores.high.abs().nan_to_num(posinf=0) + batch.bias.abs()
        )
        choice_scores = Bounds(choice_scores.low + batch.bias - rounding, choice_scores.high + batch.bias + rounding)
    wrong = (~_is_best_choice(router, choice_scores, ids)).nonzero()[:, 0]
    if len(wrong):
        row = int(wrong[0])
        choice = _wrong_choice(router, logits[row : row + 1], batch.bias, ids[row])
        return Verdict([f"token {tokens[row]} {choice}", _how_many(len(wrong), batch, "experts")], math.inf, math.inf)

    weights, exact = output.topk_weights[tokens].double(), weights_of(router, logits, ids)
    stored = (dtype, DTYPES.get(arithmetic.routing_weights or "", dtype))
    bounds = _weight_bounds(router, logits, ids, dtype, max(stored, key=lambda one: torch.finfo(one).eps))
    return _judge_weights(batch, weights, exact, bounds, tokens, ids)


def _malformed(batch: RouterBatch, output: TopK) -> Iterator[str]:
    weights, (tokens, experts) = output.topk_weights, batch.logits.shape
    if output.topk_ids.is_floating_point() or not weights.is_floating_point():
        yield f"the weights are {weights.dtype}, and the ids {output.topk_ids.dtype}; {ORDER}"
    for name, tensor in vars(output).items():
        if tensor.shape != (tokens, batch.top_k):
            yield f"{name} is {[*tensor.shape]}, and should be {[tokens, batch.top_k]}"
    ids = output.topk_ids.long()
    ordered = ids.sort(1).values
    for what, is_wrong in (
        (f"an id that is none of the {experts} experts", ((ids < 0) | (ids >= experts)).any(1)),
        ("an expert twice", (ordered.diff(dim=1) == 0).any(1)),
    ):
        if is_wrong.any():
            token = int(is_wrong.byte().argmax())
            logits = "" if batch.logits[token].isfinite().all() else ", whose logits are not all finite,"
            unwritten = unwritten_note(output.topk_ids[token])
            yield f"token {token}{logits} has {what}: {ids[token].tolist()}{unwritten}"


def _equivalent(router: Router) -> Router:
    """Without a bias, kernels compute the softmax of the chosen as a softmax that they renormalize."""
    if router.scoring == "softmax_of_chosen" and not router.bias:
        router = replace(router, scoring="softmax", renormalize=True)
    return router if router.has_groups else replace(router, num_expert_group=1, topk_group=1)


def _widened(bounds: Bounds, share: Tensor | float, least: float = 0) -> Bounds:
    low, high = (side.abs().nan_to_num(posinf=0) * share + least for side in (bounds.low, bounds.high))
    return Bounds(bounds.low - low, bounds.high + high)


def _underflow_limit(dtype: torch.dtype) -> float:
    """Anything smaller may become zero. GPUs flush the subnormal numbers of fp32, and keep those of fp16."""
    return max(torch.finfo(dtype).tiny * torch.finfo(dtype).eps, FP32.tiny)


def _score_bounds(scoring: str, logits: Tensor, dtype: torch.dtype) -> Bounds:
    scores, least = SCORES[scoring](logits), _underflow_limit(dtype)
    if scoring == "softmax_of_chosen":
        return _widened(Bounds(scores, scores), torch.finfo(dtype).eps)
    argument = logits - logits.amax(1, keepdim=True) if scoring == "softmax" else logits.clamp(max=0)
    # The errors of a long sum add up as a random walk.
    summing = math.sqrt(logits.shape[1]) if scoring == "softmax" else 0
    share = FP32.eps * (ULPS + summing - ULPS_PER_ARGUMENT * argument.nan_to_num(neginf=0))
    if dtype != torch.float32:
        # A softmax may be rounded while it is still a logarithm.
        logarithm = logits.log_softmax(1).nan_to_num(neginf=0) if scoring == "softmax" else 0
        share += (NARROW_STEPS - logarithm) * torch.finfo(dtype).eps / 2
    bounds = _widened(Bounds(scores, scores), share, math.sqrt(least) if scoring == "sqrtsoftplus" else least)
    return Bounds(bounds.low.clamp(min=0), bounds.high)


def _is_best_choice(router: Router, choice_scores: Bounds, ids: Tensor) -> Tensor:
    """For each token, whether some scores within the bounds lead to its experts."""
    is_chosen = torch.zeros_like(choice_scores.low, dtype=torch.bool).scatter_(1, ids, True)
    weakest = choice_scores.high.gather(1, ids).amin(1, keepdim=True)
    is_used = by_group(router, is_chosen).any(2)
    has_better_expert = by_group(router, ~is_chosen & (choice_scores.low > weakest)).any(2)
    ranks = _widened(
        Bounds(group_scores(router, choice_scores.low), group_scores(router, choice_scores.high)), FP32.eps
    )
    # Each group is tried as the last to be taken. That decides which others must be taken, and which may.
    cut = ranks.high[:, :, None]
    must = is_used[:, None] | (ranks.low[:, None] > cut)
    may = ~has_better_expert[:, None] & (ranks.high[:, None] >= cut)
    fits = (must.sum(2) <= router.topk_group) & (may.sum(2) >= router.topk_group)
    return (fits & (may | ~must).all(2)).any(1)


def _wrong_choice(router: Router, logits: Tensor, bias: Tensor | None, ids: Tensor) -> str:
    """It takes the logits of one token, as a row."""
    choice_scores = SCORES[router.scoring](logits) + (0 if bias is None else bias)
    right = route(router, logits, bias, len(ids))[1][0].tolist()
    taken = min(set(ids.tolist()) - set(right), key=lambda expert: float(choice_scores[0, expert]))
    left = next(expert for expert in right if expert not in ids)
    score = "score" if bias is None else "score with the bias"
    lower, higher = (f"{choice_scores[0, expert]:.8g}" for expert in (taken, left))
    words = f"takes expert {taken}, whose {score} is {lower}, over expert {left}, with {higher}"
    best_groups = group_scores(router, choice_scores)[0].topk(router.topk_group).indices.sort().values.tolist()
    group = taken // (logits.shape[1] // router.num_expert_group)
    return words if group in best_groups else f"{words}; it is in group {group}, and the best groups are {best_groups}"


def _weight_bounds(router: Router, logits: Tensor, ids: Tensor, dtype: torch.dtype, stored: torch.dtype) -> Bounds:
    if router.scoring == "softmax_of_chosen":
        scores = _score_bounds("softmax", logits.gather(1, ids), dtype)
    else:
        scores = _score_bounds(router.scoring, logits, dtype)
        scores = Bounds(scores.low.gather(1, ids), scores.high.gather(1, ids))
    if router.renormalize:
        # Where all the scores underflow, this allows any weight from 0 to 1, but no NaN.
        low = scores.low / (scores.high.sum(1, keepdim=True) + RENORMALIZING_EPSILON)
        scores = Bounds(low, (scores.high / scores.low.sum(1, keepdim=True)).clamp(max=1))
    elif router.scoring == "softmax":
        # A kernel may subtract the logarithm of the sum, whose rounding moves all of a token's weights alike.
        factor = (logits.logsumexp(1, keepdim=True).abs() * torch.finfo(dtype).eps).clamp(max=LOGSUMEXP_ERROR).exp()
        scores = Bounds(scores.low / factor, (scores.high * factor).clamp(max=1))
    share = NARROW_STEPS * torch.finfo(stored).eps / 2 + math.sqrt(ids.shape[1]) * FP32.eps
    return _widened(Bounds(scores.low * router.scale, scores.high * router.scale), share, _underflow_limit(stored))


def _judge_weights(
    batch: RouterBatch, weights: Tensor, exact: Tensor, bounds: Bounds, tokens: Tensor, ids: Tensor
) -> Verdict:
    # A token whose chosen logits are all -inf has no exact weights.
    exact = exact.nan_to_num(0).clamp(bounds.low, bounds.high)
    room = torch.where(weights > exact, bounds.high - exact, exact - bounds.low)
    shares = torch.where(weights == exact, 0, (weights - exact).abs() / room).nan_to_num(math.inf, math.inf)
    # Where underflow or the epsilon has stretched the bounds, a weight's error says nothing about a kernel's rounding.
    is_sharp = (bounds.low > exact / 2) & (exact - bounds.low < 2 * (bounds.high - exact))
    error = float((weights - exact)[is_sharp].norm() / exact[is_sharp].norm().clamp(min=1e-300))
    if not (shares > 1).any():
        return Verdict([], error, float((shares * is_sharp).max()) if shares.numel() else 0)
    row, slot = divmod(int(shares.argmax()), shares.shape[1])
    got, wanted, tolerance = (float(values[row, slot]) for values in (weights, exact, room))
    problems = [
        f"token {tokens[row]} gives expert {ids[row, slot]} the weight {got:.8g}, which should be {wanted:.8g} "
        f"within {tolerance:.1e}",
        _how_many(int((shares > 1).any(1).sum()), batch, "weights"),
        *_causes(batch.router, weights[row], exact[row]),
    ]
    return Verdict(problems, error if math.isfinite(error) else math.inf, float(shares.max()))


def _causes(router: Router, weights: Tensor, exact: Tensor) -> Iterator[str]:
    """What one token's wrong weights have in common."""

    def is_close(one: Tensor, other: Tensor) -> bool:
        return torch.allclose(one, other, rtol=0.02, atol=0)

    factor = weights.sum() / exact.sum()
    if is_close(weights, exact) or not weights.isfinite().all():
        return
    if is_close(weights.sort().values, exact.sort().values):
        yield "the token's weights are correct, but in another order than its ids"
    elif is_close(weights * router.scale, exact):
        yield f"the scale of {router.scale:g} is missing"
    elif is_close(weights, exact * factor):
        yield f"all the token's weights are {factor:.4g} times what they should be, and add up to {weights.sum():.4g}"


def _how_many(count: int, batch: RouterBatch, what: str) -> str:
    return f"the {what} are wrong in {count} of {len(batch.logits)} tokens"


@dataclass(frozen=True)
class Routing(Weightless[RouterBatch]):
    name = "router"
    reference = RouterReference
    operand = "logits"

    router: Router | None = None
    """None stands for the model's own."""
    logits: Logits = "normal"

    def __post_init__(self) -> None:
        one_of("kind of logits", self.logits, get_args(Logits))
        if not isinstance(self.router, Router | None):
            raise BadInput(f"router must be a Router, such as Router(scoring='sigmoid'), not {self.router!r}")

    def variations(self) -> dict[str, object]:
        router = self.router or Router()
        return {
            router.scoring: router.scoring != "softmax",
            "unnormalized": not router.renormalize,
            "bias": router.bias,
            f"groups{router.topk_group}of{router.num_expert_group}": router.has_groups,
            f"x{router.scale:g}": router.scale != 1,
            f"{self.logits}_logits": self.logits != "normal",
        }

    def normalized(self, case: Case) -> Case:
        """Every rank routes among all the experts."""
        whole = without_weights(case, case.model.experts * case.model.ep, case.top_k)
        return replace(whole, routing="uniform", router=self._router(case))

    def features(self, case: Case) -> Sequence[str]:
        return self._router(case).features

    def why_unsupported(self, case: Case) -> str | None:
        if case.format not in DTYPES:
            return f"logits are fp32, bf16 or fp16, and not {case.format}"
        return self._router(case).why_not_for(case.experts, case.top_k)

    def batches(self, case: Case) -> list[RouterBatch]:
        router, shape = self._router(case), (case.tokens, case.top_k)
        bias = draw_bias(case) if router.bias else None
        return [
            RouterBatch(
                draw_logits(case, draw).to(format_of(case).activation_dtype),
                bias,
                case.top_k,
                router,
                TopK(torch.empty(shape), torch.empty(shape, dtype=torch.int32)),
            )
            for draw in range(case.plan.draws)
        ]

    def cost(self, case: Case, batches: Sequence[RouterBatch]) -> Cost:
        logits = batches[0].logits
        return Cost(bytes=logits.nbytes + 8 * len(logits) * case.top_k, flops=logits.numel(), reach=0)

    def working_bytes(self, case: Case) -> int:
        groups = self._router(case).num_expert_group
        return case.tokens * ((128 + 12 * case.plan.draws) * case.experts + 8 * groups**2)

    def token_count(self, case: Case, batch: RouterBatch) -> int:
        return len(batch.logits)

    def details(self, case: Case, batches: Sequence[RouterBatch]) -> dict[str, Detail]:
        return {"tokens": case.tokens, "top_k": case.top_k}

    def changes(self, batch: RouterBatch) -> Changes:
        return {"logits": [Signs(batch.logits)]}

    def comparable(self, batch: RouterBatch, output: TopK) -> Tensor:
        """Each weight in its expert's column, with 1 added so that the choice counts too."""
        tokens, experts = batch.logits.shape
        ids = output.topk_ids.long().clamp(0, experts - 1)
        return torch.zeros(tokens, experts).scatter_add_(1, ids, output.topk_weights.float() + 1)

    def _router(self, case: Case) -> Router:
        return self.router or case.model.facts.router


def draw_bias(case: Case) -> Tensor:
    """Its spread is small enough for the scores to matter too."""
    bias = generator(case, "bias", case.experts).standard_normal(case.experts) / 10
    # Nothing in training holds the mean of a bias at zero.
    offset = {"negative": -2, "large_bias": 1000}.get(case.logits, 0)
    return torch.from_numpy(np.round(bias * 4) / 4 if case.logits == "ties" else bias + offset).float()


def draw_logits(case: Case, draw: int) -> Tensor:
    """float32 [tokens, experts]"""
    rng = generator(case, "logits", case.logits, case.experts, case.tokens, draw)
    logits = 2 * rng.standard_normal((case.tokens, case.experts))
    # Tokens are numbered through the draws, so that calls of one token meet every kind too.
    number = draw * case.tokens + np.arange(case.tokens)
    match case.logits:
        case "ties":
            logits = np.round(logits / np.array([1, 4, 8, 100])[number % 4, None])
        case "negative":
            logits = -np.abs(logits) - 1
        case "underflow":
            # In fp32, 1 + tanh(x / 2) is zero from -17 on, and a sigmoid from -88.
            logits = logits / 2 - np.array([12, 22, 40, 70, 100, 200, 1000, 30000])[number % 8, None]
        case "large":
            logits = logits * np.array([1, 10, 50, 1])[number % 4, None] + np.array([100, 0, 0, 1000])[number % 4, None]
        case "nonfinite":
            _spoil(logits, number % 8, rng)
    # numpy gives an empty array strides of 0.
    return torch.empty(logits.shape).copy_(torch.from_numpy(logits))


def _spoil(logits: np.ndarray, kinds: np.ndarray, rng: np.random.Generator) -> None:
    """Padding tokens of a CUDA graph have such rows. One kind in eight stays as it is, and one only masks experts."""
    rank = rng.random(logits.shape).argsort(1)
    everywhere, once, half, all_but_one = rank >= 0, rank == 0, rank % 2 == 1, rank > 0
    spoiled = [(np.nan, everywhere), (np.nan, once), (np.nan, all_but_one), (np.inf, everywhere), (np.inf, once)]
    for kind, (value, where) in enumerate([*spoiled, (-np.inf, everywhere), (-np.inf, half)]):
        logits[where & (kinds == kind)[:, None]] = value
