"""From times to slower, faster, same or unclear."""

import math
import statistics
from collections.abc import Sequence
from dataclasses import dataclass
from enum import StrEnum, auto

from ..errors import BadInput

THRESHOLD = 0.03
# The chance of any wrong interval in one `ab`, shared between its cases and their looks.
RISK = 0.05
# The counts of pairs at which the interval is looked at. The end of the time budget is one more look.
LOOKS = (6, 9, 13, 20, 30, 45, 70, 120)
MIN_PAIRS = 3
TRIMMED = 0.2
# How far one run's median is taken to stray until repeated runs show better. It weighs as much as one repeat.
ASSUMED_SPREAD = 0.07
STANDARD_ERRORS = 2.5


class Conclusion(StrEnum):
    """What a comparison says of a case, in the order in which tables list them."""

    WRONG = auto()
    SLOWER = auto()
    FASTER = auto()
    UNCLEAR = auto()
    SAME = auto()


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
        raise BadInput(f"a threshold is a percentage from 0% to 1000%, such as 3%, not {text!r}")
    return value


def from_pairs(log_ratios: Sequence[float], threshold: float, cases: int) -> Change:
    """Each value is from one fresh pair of processes that took turns."""
    from scipy.stats import mstats

    limits, alpha = (TRIMMED, TRIMMED), RISK / cases / (len(LOOKS) + 1)
    low, high = mstats.trimmed_mean_ci(list(log_ratios), limits, alpha=alpha)
    return _change(float(low + high) / 2, float(high - low) / 2, threshold)


def from_separate_runs(base: Sequence[float], new: Sequence[float], threshold: float) -> Change:
    """Each value is one run's median. The rounds inside a run say nothing of how far runs differ."""
    sides = [[math.log(median) for median in side] for side in (base, new)]
    squares = sum((value - statistics.fmean(side)) ** 2 for side in sides for value in side)
    spread = math.sqrt((ASSUMED_SPREAD**2 + squares) / (len(base) + len(new) - 1))
    margin = STANDARD_ERRORS * spread * math.sqrt(1 / len(base) + 1 / len(new))
    return _change(math.log(statistics.median(new) / statistics.median(base)), margin, threshold)


def _change(estimate: float, margin: float, threshold: float) -> Change:
    low, high, limit = estimate - margin, estimate + margin, math.log1p(threshold)
    if low > limit or high < -limit:
        conclusion = Conclusion.SLOWER if low > limit else Conclusion.FASTER
    else:
        conclusion = Conclusion.SAME if -limit <= low and high <= limit else Conclusion.UNCLEAR
    return Change(math.exp(estimate), math.exp(low), math.exp(min(high, 700)), conclusion)
