"""Seeded routing, routing weights and activations. Each kind is there to expose a kind of fault."""

import math
from dataclasses import replace
from functools import lru_cache
from typing import cast

import numpy as np
import torch
from torch import Tensor

from ..checkpoints.layer import real_layer
from ..checkpoints.traces import Recorded, recorded_layer
from ..core.row import Detail
from ..formats.base import RUN
from .base import among, format_of, generator, seed_of, seeded
from .case import Case
from .reduced_layer import reduced_ids

# Each draw needs a reference. At one token, this many reach most of even 512 experts at top 10.
MAX_PLANNED_DRAWS = 64


def routed_inputs(case: Case, draw: int) -> list[Tensor]:
    """Activations, ids and routing weights, which lie in memory as a framework may leave them."""
    x = draw_activations(case, case.tokens, format_of(case).activation_dtype, draw)
    ids = draw_ids(case, draw)
    if case.activations == "nan":
        # A token with a NaN and no expert may rightly give either NaN or zero.
        x = torch.where(among(ids, case.own_experts).any(1, keepdim=True), x, x.nan_to_num(0))
    return [in_layout(tensor, case.layout) for tensor in (x, ids, draw_routing_weights(case, draw))]


def in_layout(tensor: Tensor, layout: str) -> Tensor:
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


def draw_ids(case: Case, draw: int) -> Tensor:
    """int64 [tokens, top_k]"""
    if case.ep > 1:
        return _ids_on_a_rank(case, draw)
    if case.plan.stand_in:
        rng = generator(case, "stand-in", case.experts, case.top_k, case.tokens, draw)
        ids = reduced_ids(draw_ids(case.whole, draw).numpy(), case.experts, case.plan.scale, rng)
        return torch.from_numpy(np.ascontiguousarray(ids, np.int64))
    if case.is_traced:
        return _among_resident(_recorded(case, draw, case.tokens).ids, case.experts)
    if uses_router(case):
        return _router_choice(case, draw)[1]
    rng = generator(case, "ids", case.routing, case.experts, case.top_k, case.tokens, draw)
    scores = rng.gumbel(size=(case.tokens, case.experts))
    if case.routing == "skewed":
        # Zipf's law: the n-th most popular expert is chosen 1/n as often as the first.
        scores -= np.log1p(generator(case, "popularity", case.experts).permutation(case.experts))
    elif case.routing == "same":
        scores[:] = scores[:1]
    elif case.routing == "overloaded":
        scores[:, -1] = np.inf
    ids = rng.permuted(np.argsort(-scores, axis=1)[:, : case.top_k], axis=1)
    if case.routing == "skipped":
        skipped = rng.random(ids.shape) < 0.25
        skipped[:1, :1] = skipped[1:2] = True
        ids[skipped] = rng.choice([-1, case.experts], skipped.sum())
    elif case.routing == "repeated":
        ids[:, -1] = ids[:, 0]
    return torch.from_numpy(np.ascontiguousarray(ids, np.int64))


def _ids_on_a_rank(case: Case, draw: int) -> Tensor:
    """Each call has the rank's mean share of the slots, so that the median call stands for all. It is at least one."""
    model, rng = case.model, generator(case, "rank", case.all_experts, case.top_k, case.tokens, draw)
    alone = replace(case, model=replace(model, ep=1, top_k=min(model.top_k, model.experts)), source=None)
    own = draw_ids(alone, draw).numpy()
    foreign = rng.random((case.tokens, case.all_experts - case.experts)).argsort(1)
    foreign += case.experts * (foreign >= case.first_expert)
    ids = foreign[:, np.arange(case.top_k) % foreign.shape[1]]
    # Where the other ranks have too few experts to fill a token, its last slots are this rank's in any case.
    order = rng.random(own.shape) - (np.arange(own.shape[1]) >= own.shape[1] + foreign.shape[1] - case.top_k)
    kept = order.flatten().argsort().argsort().reshape(own.shape) < max(round(ids.size / case.ep), 1)
    own = np.where((own < 0) | (own == case.experts), np.where(own < 0, -1, case.all_experts), own + case.first_expert)
    np.copyto(ids[:, case.top_k - own.shape[1] :], own, where=kept)
    return torch.from_numpy(np.ascontiguousarray(rng.permuted(ids, axis=1), np.int64))


def uses_router(case: Case) -> bool:
    is_plain = (case.routing, case.activations, case.ep) == ("uniform", "normal", 1)
    return is_plain and bool(case.source and case.source.has_router)


def routing_details(case: Case) -> dict[str, Detail]:
    sizes: dict[str, Detail] = {"top_k": case.top_k, "tokens": case.tokens} | ({"ep": case.ep} if case.ep > 1 else {})
    if case.trace and case.is_traced:
        return sizes | {"routing": "trace", "trace": case.trace.fingerprint}
    return sizes | {"routing": "router" if uses_router(case) else case.routing}


def _router_choice(case: Case, draw: int) -> tuple[Tensor, Tensor]:
    """Routing weights and ids, among the resident experts. They do not depend on the kernel's dtype."""
    assert case.source is not None
    x = draw_activations(case, case.tokens, torch.float64, draw)
    return real_layer(case.source).router.choose(x, case.experts, case.top_k)


def _recorded(case: Case, draw: int, tokens: int) -> Recorded:
    """Tokens that followed one another, since a real batch has neighbours, and those tend to share experts."""
    assert case.trace is not None
    whole = recorded_layer(case.trace)
    start = int(generator(case, "trace", tokens, draw).integers(len(whole.ids)))
    return whole.of_tokens(torch.arange(start, start + tokens) % len(whole.ids))


def _among_resident(ids: Tensor, experts: int) -> Tensor:
    """Where experts were left out of a check, each id moves to the next resident one that its token lacks."""
    ids = ids % experts
    for slot in range(1, ids.shape[1]):
        while (taken := (ids[:, :slot] == ids[:, slot, None]).any(1)).any():
            ids[:, slot] = (ids[:, slot] + taken) % experts
    return ids


def draws_to_cover(case: Case) -> int:
    """Enough routing draws to reach most experts."""
    per_draw = case.top_k * (1 if case.routing == "same" else max(case.tokens, 1))
    return min(math.ceil(3 * case.experts / max(per_draw / case.ep, 1)), MAX_PLANNED_DRAWS)


def busiest_expert(case: Case) -> int:
    """The most tokens that one expert gets in any of the case's calls."""
    batches = (draw_ids(case, draw) for draw in range(case.plan.draws))
    return max(int(ids[among(ids, case.own_experts)].bincount(minlength=1).max()) for ids in batches)


def draw_routing_weights(case: Case, draw: int) -> Tensor:
    """float32 [tokens, top_k]"""
    if case.is_traced and case.mixing == "softmax":
        if (recorded := _recorded(case, draw, case.tokens).routing_weights) is not None:
            return recorded[:, : case.top_k].float().contiguous()
    elif uses_router(case) and case.mixing == "softmax":
        return _router_choice(case, draw)[0].float()
    rng = generator(case, "mixing", case.mixing, case.top_k, case.tokens, draw)
    weights = rng.standard_normal((case.tokens, case.top_k))
    if case.mixing != "signed":
        # Plain weights stay close together, or a fault could hide behind a small one.
        weights = np.exp(weights * (4 if case.mixing == "uneven" else 0.5))
        weights /= weights.sum(1, keepdims=True)
    if case.mixing == "uneven":
        weights *= rng.permutation(np.geomspace(30, 1e-3, case.tokens))[:, None]
        weights[rng.random(weights.shape) < 0.1] = 0
    return torch.from_numpy(weights).float()


def draw_activations(case: Case, rows: int, dtype: torch.dtype, draw: int) -> Tensor:
    """[rows, hidden]"""
    if case.is_traced and case.trace and case.trace.hidden == case.hidden:
        return cast(Tensor, _recorded(case, draw, rows).inputs).to(dtype)
    purpose = ("activations", case.activations, case.hidden, rows, draw)
    if case.activations == "normal":
        return _normal_values(seed_of(case, *purpose), rows, case.hidden).to(dtype, copy=True)
    rng = generator(case, *purpose)
    x = rng.standard_normal((rows, case.hidden), np.float32)
    narrow = dtype == torch.float16
    match case.activations:
        case "small":
            x /= 100
        case "large":
            # Past 88, exp overflows float32. The product of gate and up must still fit the dtype.
            x *= 8 if narrow else 32
        case "very_large":
            # The product of gate and up passes 65504, the largest number in fp16.
            x *= 256
        case "magnitudes":
            # Tokens are numbered through the draws, so that calls of one token meet every kind too.
            number = draw * rows + np.arange(rows)
            x *= np.geomspace(4, 2.0 ** (-4 if narrow else -12), 8)[number * 3 % 8, None]
            x[number % 5 == 1] = 0
            x[number % 5 == 2, : case.hidden // 2] = 0
        case "outliers":
            x[:, rng.choice(case.hidden, max(1, case.hidden // 128), replace=False)] *= 30
            x /= 3
        case "sparse":
            # Each token sees four channels, and every channel is seen, so that single weights count.
            channels = np.resize(rng.permutation(case.hidden), (rows, 4))
            x[:] = 0
            np.put_along_axis(x, channels, rng.choice([-0.5, 0.5], channels.shape) * case.hidden**0.5, axis=1)
        case "flat":
            x = np.sign(x[:, ::RUN]).repeat(RUN, axis=1)[:, : case.hidden] / RUN**0.5
        case "nan":
            # A vector maximum keeps a NaN from some lanes only, so each token and each draw uses another column.
            tokens = np.arange(0, rows, 3)
            first = generator(case, "nan column").integers(case.hidden) + draw * len(tokens)
            x[tokens, (first + np.arange(len(tokens))) % case.hidden] = np.nan
    return torch.from_numpy(np.ascontiguousarray(x)).to(dtype)


# Every format of a case has the same values, and a case with many tokens takes longer to make than to run.
@lru_cache(maxsize=1)
def _normal_values(seed: int, rows: int, columns: int) -> Tensor:
    return torch.from_numpy(seeded(seed).standard_normal((rows, columns), np.float32))
