"""From times to slower, faster, same or unclear."""

import math
import statistics
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from enum import StrEnum, auto

from ..errors import BadInput

THRESHOLD = 0.03
# This is the chance of any wrong interval in one `ab`. Its cases and their looks share it.
RISK = 0.05
# The interval is looked at after these counts of heats. The end of the time budget is one more look.
LOOKS = (6, 9, 13, 20, 30, 45, 70, 120)
MIN_PAIRS = 3
TRIMMED = 0.2
# Two loads of one kernel differ by up to this much, which the rounds of a single heat cannot show.
LOAD_MARGIN = 0.045
RANKING_RISK = 0.01


class Conclusion(StrEnum):
    """What a comparison says of a case, in the order in which tables list them."""

    WRONG = auto()
    SLOWER = auto()
    FASTER = auto()
    UNCLEAR = auto()
    SAME = auto()


MOVED = (Conclusion.SLOWER, Conclusion.FASTER)


@dataclass(frozen=True)
class Change:
    """New time over base time, and its interval."""

    ratio: float
    low: float
    high: float
    conclusion: Conclusion


def parse_threshold(text: str) -> float:
    try:
        value = float(text.strip().removesuffix("%")) / 100 if "%" in text else math.nan
    except ValueError:
        value = math.nan
    if not 0 <= value <= 10:
        raise BadInput(f"it takes a percentage from 0% to 1000%, such as 3%, not {text!r}")
    return value


def risk_per_look(cases: int) -> float:
    return RISK / cases / (len(LOOKS) + 1)


def from_pairs(base: Sequence[float], new: Sequence[float], threshold: float, risk: float) -> Change:
    """The values are log times, one for each heat in which fresh processes of the two sides took turns."""
    estimate, margin = _trimmed_mean([after - before for before, after in zip(base, new, strict=True)], risk)
    return change_within(estimate, estimate - margin, estimate + margin, threshold)


def from_rounds(log_ratios: Iterable[float]) -> tuple[float, float]:
    """The log ratio of two kernels that took turns in one heat, and the half-width of its interval."""
    estimate, margin = _trimmed_mean(list(log_ratios), RANKING_RISK)
    return estimate, math.hypot(margin, LOAD_MARGIN)


def _trimmed_mean(values: list[float], risk: float) -> tuple[float, float]:
    """The mean without the outer values, and its margin. Too few values leave a factor of ten either way."""
    from scipy.stats import mstats

    if len(values) < MIN_PAIRS:
        return statistics.fmean(values), math.log(10)
    low, high = mstats.trimmed_mean_ci(values, (TRIMMED, TRIMMED), alpha=risk)
    return float(low + high) / 2, min(float(high - low) / 2, math.log(10))


def change_within(estimate: float, low: float, high: float, threshold: float) -> Change:
    """The first three are logs of the new time over the base time."""
    limit = math.log1p(threshold)
    if low > limit or high < -limit:
        conclusion = Conclusion.SLOWER if low > limit else Conclusion.FASTER
    else:
        conclusion = Conclusion.SAME if -limit <= low and high <= limit else Conclusion.UNCLEAR
    return Change(math.exp(estimate), math.exp(low), math.exp(min(high, 700)), conclusion)
