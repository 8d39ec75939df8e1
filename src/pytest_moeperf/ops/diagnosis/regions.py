"""From the matrix that a kernel in effect uses to words: which part is wrong, and in what way."""

import math
from collections.abc import Iterator

import torch
from torch import Tensor
from torch.nn.functional import normalize, pad

from ...core.text import first_few
from .parts import Parts

# A row or column counts as wrong from this share of the worst one's error on. The others may have this much on average.
WRONG_SHARE, RIGHT_SHARE = 0.04, 0.03
# A kind of mistake must leave at most this share of the squared error.
UNEXPLAINED = 0.05
# Vector lanes and packed words repeat with these periods.
PERIODS = (2, 4, 8, 16, 32, 64, 128)


def describe(parts: Parts, used: Tensor) -> str:
    """It is empty if the error has neither a place nor a kind."""
    correct = parts.matrix()
    inputs, outputs = (place_of(used - correct, dim) for dim in (1, 0))
    places = [f"{what} {at[0]}" for what, at in (("inputs", inputs), ("outputs", outputs)) if at]
    inside = torch.ones_like(correct, dtype=torch.bool)
    inside &= inputs[1] if inputs else True
    inside &= outputs[1][:, None] if outputs else True
    # Outside that place, there is only the fit's own error.
    used = torch.where(inside, used, correct)
    limit = UNEXPLAINED * (used - correct).square().sum()
    kinds = (kind for kind, model in _kinds(parts, used, inside) if (used - model)[inside].square().sum() < limit)
    return ", ".join(filter(None, [*places, next(kinds, "")]))


def place_of(error: Tensor, dim: int) -> tuple[str, Tensor] | None:
    """The rows or columns that hold the error, in words and as a mask, if they are one stretch or repeat."""
    energy = error.square().mean(1 - dim)
    floor, indices = float(energy.min() if len(energy) < 10 else energy.quantile(0.02)), torch.arange(len(energy))
    is_wrong = energy > max(WRONG_SHARE * float(energy.max()), 4 * floor)
    if not is_wrong.any():
        return None
    first, last = int(indices[is_wrong][0]), int(indices[is_wrong][-1])
    places = [(f"{first} to {last}" if last > first else str(first), (indices >= first) & (indices <= last))]
    for period in (period for period in PERIODS if 2 * period <= len(energy)):
        lanes = (indices[is_wrong] % period).unique()
        is_stretch = len(lanes) > 2 and len(lanes) == lanes[-1] - lanes[0] + 1
        words = f"{int(lanes[0])} to {int(lanes[-1])}" if is_stretch else first_few([*map(str, lanes.tolist())], 4)
        if len(lanes) <= 0.75 * period:
            places.append((f"{words} of every {period}", torch.isin(indices % period, lanes)))
    words, inside = min(places, key=lambda place: int(place[1].sum()))
    if inside.float().mean() > 0.95 or is_wrong.sum() < 0.75 * inside.sum():
        return None
    return (words, inside) if energy[~inside].mean() - floor < RIGHT_SHARE * energy[inside].mean() else None


def is_scaled_by_column(correct: Tensor, used: Tensor) -> bool:
    left = used - _by_blocks(used, correct, (len(correct), 1))
    return bool(left.square().sum() < 0.3 * (used - correct).square().sum())


def _kinds(parts: Parts, used: Tensor, inside: Tensor) -> Iterator[tuple[str, Tensor]]:
    """Each kind of mistake, the simplest first, with the matrix nearest to the used one that it can give."""
    correct = parts.matrix()
    yield "left out", torch.zeros_like(used)
    factor = float((used * correct)[inside].sum() / correct[inside].square().sum())
    yield f"multiplied by {_rounded(1, factor - 1):g}", factor * correct
    for what, dim in (("outputs", 0), ("inputs", 1)):
        yield _moved(what, correct, used, dim)
    sources = (normalize(used - correct, dim=1) @ normalize(used, dim=1).T).fill_diagonal_(0).argmax(1)
    # Beside weights that are far too large, the correct ones would fit as well as nothing.
    if (used - correct - used[sources])[inside].norm() < 0.2 * correct[inside].norm():
        yield "added to other outputs, as by an accumulator that is not cleared", correct + used[sources]
    if parts.scales is not None:
        yield from _quantized_kinds(parts, used, inside)
    yield "each output is off by a factor", _by_blocks(used, correct, (1, used.shape[1]))
    yield "each input is off by a factor", _by_blocks(used, correct, (len(used), 1))


def _quantized_kinds(parts: Parts, used: Tensor, inside: Tensor) -> Iterator[tuple[str, Tensor]]:
    assert parts.scales is not None
    correct = parts.matrix()
    scales, ones = parts.spread(parts.scales * parts.global_scale), torch.ones_like(used)
    by_code = _code_table(parts, (used - correct) / scales, scales.square() * inside)
    by_scale = "scales", correct + _by_blocks(used - correct, parts.values * inside, (1, parts.block[1]))
    by_offset = "offsets (zero points)", correct + _by_blocks(used - correct, ones * inside, parts.block)
    yield from (by_code, by_scale, by_offset) if parts.offsets is None else (by_offset, by_code, by_scale)
    centred = parts.values - _by_blocks(parts.values, ones, parts.block)
    yield "scales and offsets", _by_blocks(used, centred, parts.block) + _by_blocks(used, ones, parts.block)
    for what, dim in (("outputs", 0), ("inputs", 1)):
        values = parts.values + ((used - correct) / scales).nan_to_num(0, 0, 0)
        words, moved = _moved(f"the codes of {what}", parts.values, values, dim)
        yield words, correct + (moved - parts.values) * scales
    yield "scales, which change within a group", _by_blocks(used, correct, (1, 8))


def _code_table(parts: Parts, changes: Tensor, weights: Tensor) -> tuple[str, Tensor]:
    """The values that the codes seem to have, from each weight's change of value and how much that counts."""
    assert parts.scales is not None
    levels, codes = parts.values.unique(return_inverse=True)
    totals = codes.flatten().bincount(weights.flatten().double())
    shifts = (codes.flatten().bincount((changes.nan_to_num(0, 0, 0) * weights).flatten().double()) / totals).nan_to_num(
        0
    )
    shifts = shifts.float()
    wrong = (shifts.abs() > 0.25 * shifts.abs().max()).nonzero()[:, 0].tolist()
    examples = [f"{float(levels[code]):g} as {_rounded(float(levels[code]), float(shifts[code])):g}" for code in wrong]
    model = parts.matrix() + shifts[codes] * parts.spread(parts.scales * parts.global_scale)
    return f"codes are decoded wrongly: {first_few(examples, 4)}", model


def _rounded(value: float, change: float) -> float:
    """The changed value, to the two digits of the change that a fit is sure of."""
    is_usual = math.isfinite(change) and change
    return round(value + change, 1 - math.floor(math.log10(1.1 * abs(change)))) + 0.0 if is_usual else value


def _moved(what: str, correct: Tensor, used: Tensor, dim: int) -> tuple[str, Tensor]:
    """Each row or column is taken for the correct one that it is most like."""
    own, others = (normalize(matrix.movedim(dim, 0), dim=1) for matrix in (used, correct))
    sources = (own @ others.T).argmax(1)
    moved = (sources != torch.arange(len(sources))).nonzero()[:, 0].tolist()
    examples = first_few([f"{int(sources[index])} for {index}" for index in moved], 4)
    return f"{what} are mixed up: {examples}", correct.index_select(dim, sources)


def _by_blocks(wanted: Tensor, basis: Tensor, block: tuple[int, int]) -> Tensor:
    """`basis`, with each block multiplied by the factor that brings it nearest to `wanted`."""
    rows, columns = basis.shape

    def blocks(matrix: Tensor) -> Tensor:
        whole = pad(matrix, (0, -columns % block[1], 0, -rows % block[0]))
        return whole.reshape(len(whole) // block[0], block[0], -1, block[1])

    sums = [blocks(basis * other).sum((1, 3), keepdim=True) for other in (wanted, basis)]
    return (blocks(basis) * (sums[0] / sums[1]).nan_to_num(0, 0, 0)).flatten(2).flatten(0, 1)[:rows, :columns]
