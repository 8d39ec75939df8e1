"""From the matrix that a kernel in effect uses to words: which part is wrong, and in what way."""

from torch import Tensor

from ...formats.matrices import Matrices

# A row or column counts as wrong from this share of the worst one's error on. The others may have this much on average.
WRONG_SHARE, RIGHT_SHARE = 0.04, 0.03


def describe(name: str, correct: Tensor, used: Tensor, stored: Matrices) -> str:
    inputs, outputs = (place_of(used - correct, dim) for dim in (1, 0))
    places = [f"{what} {at.start} to {at.stop - 1}" for what, at in (("inputs", inputs), ("outputs", outputs)) if at]
    return ", ".join(filter(None, [name, *places, _kind(correct, used, stored, outputs or slice(None), inputs)]))


def place_of(error: Tensor, dim: int) -> slice | None:
    """The one stretch of rows or columns that holds the error, if it is not all of them."""
    energy = error.square().mean(1 - dim)
    floor = float(energy.quantile(0.1))
    wrong = (energy > max(WRONG_SHARE * float(energy.max()), 4 * floor)).nonzero()[:, 0]
    if not len(wrong):
        return None
    stretch = slice(int(wrong[0]), int(wrong[-1]) + 1)
    inside, count = energy[stretch], stretch.stop - stretch.start
    if count > 0.9 * len(energy) or len(wrong) < count / 2:
        return None
    outside = float(energy.sum() - inside.sum()) / (len(energy) - count)
    return stretch if outside - floor < RIGHT_SHARE * float(inside.mean()) else None


def is_scaled_by_column(correct: Tensor, used: Tensor) -> bool:
    return _unexplained_by_factors(correct.T, used.T) < 0.3


def _kind(correct: Tensor, used: Tensor, stored: Matrices, rows: slice, columns: slice | None) -> str:
    part = (rows, columns or slice(None))
    if used[part].norm() < 0.2 * correct[part].norm():
        return "left out"
    if stored.scales is None or stored.offsets is not None:
        return ""
    group = stored.format.group or correct.shape[1]
    # Only whole groups can have a wrong scale.
    whole = slice(columns.start // group * group, -(-columns.stop // group) * group) if columns else slice(None)
    unexplained = _unexplained_by_factors(*(matrix[rows, whole].reshape(-1, group) for matrix in (correct, used)))
    return (
        "scales" if unexplained < 0.15 else "codes" if unexplained > 0.6 and not _is_noise(correct, used, part) else ""
    )


def _is_noise(correct: Tensor, used: Tensor, part: tuple[slice, slice]) -> bool:
    """The fit's own error looks like wrong codes, so a slight difference proves nothing."""
    return bool((used - correct)[part].norm() < 0.1 * correct[part].norm())


def _unexplained_by_factors(correct: Tensor, used: Tensor) -> float:
    """The share of the error that is left when each row may have a factor."""
    factors = ((used * correct).sum(1) / correct.square().sum(1)).nan_to_num(0, 0, 0)[:, None]
    return float((used - factors * correct).square().sum() / (used - correct).square().sum())
