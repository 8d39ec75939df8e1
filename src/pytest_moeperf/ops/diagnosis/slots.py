"""Reading off the output which slots a kernel computed, and with what factor.

A row has hundreds of columns and only a few slots, so least squares finds each slot's factor, whatever the mistake.
"""

from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial

import torch
from torch import Tensor

from ...core.text import first_few
from .calls import Call, Rows
from .evidence import Evidence, distances, rms
from .routing import in_every_call

TILES = (2, 4, 8, 16, 32, 48, 64, 128, 256)
# With fewer columns than this for each slot, some factors would fit any row.
COLUMNS_PER_SLOT = 4
# Factors within this share of each other are the same.
SAME = 0.02
# A search among all pairs of a token and an expert goes over at most this many weights, for this many rows.
MOST_WEIGHTS, SEARCHED_ROWS = 1 << 32, 4
Chosen = Callable[[Call], Tensor]


def slot_cause(evidence: Evidence, is_routed: bool) -> str | None:
    """For a kernel whose experts compute correctly."""
    wrong = evidence.wrong
    if evidence.got.shape[1] < COLUMNS_PER_SLOT * evidence.rows.places.shape[1]:
        return None
    terms = evidence.correct.terms(evidence.rows[wrong]).double()
    missing = evidence.got[wrong] - terms.sum(1)
    factors = 1 + torch.linalg.lstsq(terms.mT, missing[..., None], rcond=1e-5, driver="gelsd").solution[..., 0]
    is_empty = ~evidence.got[wrong].any(1, keepdim=True)
    factors = factors.masked_fill(is_empty, 0)
    if not _reproduces(evidence, terms, factors):
        return _left_in(evidence) or _strangers(evidence)
    # A slot with a tiny routing weight is lost in the noise.
    is_visible = terms.norm(dim=2) > (4 * evidence.noise[wrong] * terms.sum(1).norm(dim=1))[:, None]
    is_off = is_visible & ((factors - 1).abs() > torch.maximum(evidence.noise[wrong, None], torch.tensor(SAME / 4)))
    lost = (is_visible | (is_empty & terms.any(2))) & (factors.abs() < SAME)
    if lost.any() and _reproduces(evidence, terms, torch.where(lost, 0, 1)):
        return _which(evidence, lost, 0, is_routed)
    gain = float((evidence.got[wrong] * terms.sum(1)).sum() / terms.sum(1).square().sum())
    if _fits_the_other_rows(evidence, gain) and _reproduces(evidence, terms, torch.full_like(factors, gain)):
        return f"the output is {gain:.3g} times what it should be"
    if not is_off.any():
        return None
    is_far = is_off & ((factors - 1).abs() > (factors[is_off] - 1).abs().max() / 2)
    factor = float(factors[is_far].median())
    if _reproduces(evidence, terms, torch.where(is_far, factor, 1)):
        return _which(evidence, is_far, factor, is_routed)
    return _factors_in_words(evidence, terms, factors, is_visible, is_routed)


def _fits_the_other_rows(evidence: Evidence, gain: float) -> bool:
    """A small gain leaves some rows within their noise."""
    right = evidence.right
    return not len(right) or rms(distances(evidence.got[right], gain * evidence.expected[right])) < rms(
        evidence.errors[right]
    )


def _reproduces(evidence: Evidence, terms: Tensor, factors: Tensor) -> bool:
    return evidence.left_over(evidence.wrong, (factors[..., None] * terms).sum(1)) <= 1


def _which(evidence: Evidence, affected: Tensor, factor: float, is_routed: bool) -> str:
    """What the slots with this factor have in common."""
    fate = f"multiplied by {factor:.3g}" if factor else "left out"

    def values(of: Chosen) -> Tensor:
        return torch.cat([call.by_row(of(call)) for call in evidence.calls])[evidence.wrong][affected]

    def mistake(chosen: Chosen, call: Call) -> Call:
        if factor:
            return replace(call, mix=torch.where(chosen(call), call.mix * factor, call.mix))
        return replace(call, places=torch.where(chosen(call), -1, call.places))

    kinds = [*_kinds_by_expert(values), *(_kinds_by_token(evidence, values) if is_routed else ())]
    suspects = (in_every_call(evidence, what.format(fate), partial(mistake, chosen)) for what, chosen in kinds)
    if cause := evidence.verified(suspects)[0]:
        return cause
    example = int(evidence.wrong[affected.any(1)].min())
    experts = [str(expert) for expert in values(lambda call: call.ids).unique().tolist()]
    whose = f"{'experts' if experts[1:] else 'expert'} {first_few(experts)}"
    return f"some rows of {whose} are {fate}, the first in {evidence.name_of(example)}"


def _kinds_by_expert(values: Callable[[Chosen], Tensor]) -> Iterator[tuple[str, Chosen]]:
    experts, rank = values(lambda call: call.ids).unique(), int(values(lambda call: call.ranks).min())
    if len(experts) == 1:
        yield f"expert {int(experts)} is {{}}", lambda call: call.ids == experts
    else:
        yield f"experts from {int(experts[0])} on are {{}}", lambda call: call.ids >= experts[0]
    yield "the last expert that has tokens is {}", lambda call: call.ids == call.ids.max()
    yield "the first expert that has tokens is {}", lambda call: call.ids == call.ids.min()
    yield "the experts after one that has no tokens are {}", _after_idle
    if rank:
        yield f"an expert's rows after its first {rank} are {{}}", lambda call: call.ranks >= rank
    yield "each expert's last row is {}", lambda call: call.ranks == call.loads - 1
    yield "each expert's first row is {}", lambda call: call.ranks == 0
    for tile in TILES:
        yield f"an expert's rows past its last whole tile of {tile} are {{}}", partial(_in_partial_tile, tile)


def _kinds_by_token(evidence: Evidence, values: Callable[[Chosen], Tensor]) -> Iterator[tuple[str, Chosen]]:
    def slots(call: Call) -> Tensor:
        return torch.arange(call.ids.shape[1])

    def numbers(call: Call) -> Tensor:
        return torch.arange(call.ids.numel()).view(call.ids.shape)

    def after_sorting(call: Call) -> Tensor:
        return call.order.argsort().view(call.ids.shape)

    top_k = evidence.calls[0].ids.shape[1]
    slot, token, number, place = (int(values(of).min()) for of in (slots, lambda c: c.tokens, numbers, after_sorting))
    if slot:
        which = "last expert is" if slot == top_k - 1 else f"experts after its first {slot} are"
        yield f"a token's {which} {{}}", lambda call: slots(call) >= slot
    if top_k > 1:
        yield "a token's first expert is {}", lambda call: slots(call) == 0
    if token:
        yield f"the tail of the tokens, from token {token} on, is {{}}", lambda call: call.tokens >= token
    if number % top_k and token:
        yield f"the tail of the slots, from slot {number} on, is {{}}", lambda call: numbers(call) >= number
    if place:
        yield f"sorted by expert, the slots from {place} on are {{}}", lambda call: after_sorting(call) >= place
    yield "a call's last token is {}", lambda call: call.tokens == len(call.x) - 1
    yield "experts with a negative routing weight are {}", lambda call: call.mix < 0
    if 0 < (largest := float(values(lambda call: call.mix).abs().max())) < 0.1:
        yield f"experts with a routing weight of up to {largest:.2g} are {{}}", lambda call: call.mix.abs() <= largest
    if evidence.calls[0].judged is None:
        overwritten = "experts overwrite each other's output instead of adding to it, so all but the last are {}"
        yield overwritten, lambda call: call.ids < call.ids.amax(1, keepdim=True)
        yield overwritten, lambda call: slots(call) < top_k - 1


def _after_idle(call: Call) -> Tensor:
    busy, places = call.ids.unique(return_inverse=True)
    return torch.take(busy != torch.arange(len(busy)), places)


def _in_partial_tile(tile: int, call: Call) -> Tensor:
    return call.ranks >= call.loads // tile * tile


def _factors_in_words(evidence: Evidence, terms: Tensor, factors: Tensor, is_visible: Tensor, is_routed: bool) -> str:
    rows = evidence.rows[evidence.wrong]
    by_expert, examples = torch.ones_like(factors), []
    for place in rows.places[is_visible].unique().tolist():
        factor = float(factors[is_visible & (rows.places == place)].median())
        by_expert[rows.places == place] = factor
        examples.append(f"{factor:.3g} for expert {place}")
    if len(examples) < is_visible.sum() and _reproduces(evidence, terms, by_expert):
        return f"each expert's output is off by a factor of its own: {first_few(examples)}"
    used, right = (", ".join(f"{value:.3g}" for value in mix[0].tolist()) for mix in (rows.mix * factors, rows.mix))
    where = evidence.name_of(int(evidence.wrong[0]))
    source = "the wrong routing weights" if is_routed else "the wrong alpha"
    return f"only the factor of each expert's output is wrong, as by {source}: {where} has {used}, not {right}"


def _left_in(evidence: Evidence) -> str | None:
    """Whether the wrong rows are correct, but for something that was in the buffer before."""
    # The first call may have found something there that we have not seen.
    wrong = evidence.wrong.sort().values[-SEARCHED_ROWS:]
    expected, x = evidence.expected[wrong].float(), evidence.rows.x[evidence.rows.tokens[wrong, 0]]
    if x.shape == expected.shape and evidence.left_over(wrong, expected + x) <= 1:
        return "x is added to the output"
    got, surplus = evidence.got.nan_to_num(0), evidence.got[wrong] - expected
    gaps = torch.cdist(surplus, got, compute_mode="donot_use_mm_for_euclid_dist")
    sources = gaps.scatter(1, wrong[:, None], torch.inf).argmin(1)
    # Beside an output that is far too large, the correct one would fit as well as nothing.
    if evidence.left_over(wrong, expected + got[sources]) > 1 or evidence.left_over(wrong, got[sources]) <= 1:
        return None
    row, source = (evidence.name_of(int(rows[-1])) for rows in (wrong, sources))
    return f"an accumulator is not cleared: {row} also holds the output of {source}"


def _strangers(evidence: Evidence) -> str | None:
    """Whether the wrong rows are made of other tokens' or other experts' outputs."""
    correct, rows, wrong = evidence.correct, evidence.rows, evidence.wrong[:SEARCHED_ROWS]
    tokens, experts = len(rows.x), correct.last.experts
    if tokens * experts * correct.expert_size > MOST_WEIGHTS or correct.layer.weights_on_input:
        return None
    pairs = torch.cartesian_prod(torch.arange(tokens), torch.arange(experts))
    outputs = correct.output(Rows(rows.x, pairs[:, :1], pairs[:, 1:], torch.ones(len(pairs), 1))).nan_to_num(0).double()
    searches = [_made_of(evidence, row, outputs) for row in wrong.split(1)]
    if not all(searches):
        return None
    row = int(wrong[0])
    token, own = int(rows.tokens[row, 0]), sorted(place for place in rows.places[row].tolist() if place >= 0)
    used_tokens, used_places = (sorted(set(values.tolist())) for values in pairs[searches[0]].T)
    if used_tokens == [token]:
        used, right = (", ".join(map(str, places)) or "none" for places in (used_places, own))
        return f"rows get the wrong experts: {evidence.name_of(row)} has the matrices of {used}, not of {right}"
    distance = next(other for other in used_tokens if other != token) - token
    source = f"the input {abs(distance)} {'after' if distance > 0 else 'before'} its own"
    has_own_experts = set(used_places) <= set(own)
    kind = "experts read the wrong rows of x" if has_own_experts else "outputs land in the wrong rows"
    return f"{kind}: {evidence.name_of(row)} has the result for {source}"


def _made_of(evidence: Evidence, row: Tensor, outputs: Tensor) -> list[int]:
    """Matching pursuit: the few of these outputs that the row is a weighted sum of, if there are such."""
    got = evidence.got[row][0].double()
    directions, left, chosen = torch.nn.functional.normalize(outputs, dim=1), got, []
    for _ in range(2 * evidence.rows.places.shape[1] if got.any() else 0):
        chosen.append(int((directions @ left).abs().argmax()))
        fitted = torch.linalg.lstsq(outputs[chosen].T, got[:, None], driver="gelsd").solution[:, 0] @ outputs[chosen]
        if evidence.left_over(row, fitted[None]) <= 1:
            return chosen
        left = got - fitted
    return []
