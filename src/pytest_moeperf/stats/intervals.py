"""From times to a ratio with its interval, and so to slower, faster, same or unclear."""

import math
import statistics
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from ..core.outcome import MOVED, Outcome

# Fresh processes of one build differ by a per cent or two, so smaller changes take very long to show.
THRESHOLD = 0.03
# A gate passes a case that is unclear at its threshold only if it has ruled out a slowdown as large as this.
LARGE_SLOWDOWN = 0.25
# A table has many intervals, so each gets a small chance of being wrong.
TABLE_RISK = 0.01
# Trimming and a standard error need this many values.
LEAST_VALUES = 3
# The share that is cut from each end. Other programs spoil a few values badly, and leave the others alone.
TRIMMED = 0.2
# Two loads of one kernel were seen to differ by up to this much, which the rounds of one load cannot show.
LOAD_MARGIN = 0.045
# In an interval this narrow the loads count for more than the rounds, so only fresh processes can narrow it much.
STEADY_MARGIN = math.sqrt(2) * LOAD_MARGIN
# This stands for an interval that says nothing, since JSON has no infinity.
WIDEST_MARGIN = math.log(10)


@dataclass(frozen=True)
class Change:
    """New time over base time, and its interval."""

    ratio: float
    low: float
    high: float
    outcome: Outcome

    @property
    def margin(self) -> float:
        """Half the width of the interval of its logarithm."""
        return math.log(self.high / self.ratio)

    @property
    def tied(self) -> bool:
        """Neither baseline nor candidate is verified to be slower than the other by more than the threshold."""
        return self.outcome not in MOVED


def is_inconclusive(outcome: Outcome, high: float | None, threshold: float) -> bool:
    """Whether a gate can neither fail nor pass a change with this upper end."""
    return outcome is Outcome.INCONCLUSIVE and (high or math.inf) > 1 + max(threshold, LARGE_SLOWDOWN)


def change_within(estimate: float, low: float, high: float, threshold: float) -> Change:
    """The first three are logs of the new time over the base time."""
    limit = math.log1p(threshold)
    if low > limit or high < -limit:
        outcome = Outcome.SLOWER if low > limit else Outcome.FASTER
    else:
        outcome = Outcome.SAME if -limit <= low and high <= limit else Outcome.INCONCLUSIVE
    return Change(math.exp(estimate), math.exp(low), math.exp(min(high, 700)), outcome)


def from_repetitions(base: Sequence[float], new: Sequence[float], threshold: float, risk: float) -> Change:
    """The values are log times, one for each time that fresh processes of the two builds were interleaved."""
    estimate, margin = _trimmed_mean([after - before for before, after in zip(base, new, strict=True)], risk)
    return change_within(estimate, estimate - margin, estimate + margin, threshold)


def from_rounds(log_ratios: Sequence[float], threshold: float, loads: int = 1) -> Change:
    """For two kernels that were interleaved in too few processes to show how those differ."""
    estimate, margin = _trimmed_mean(log_ratios, TABLE_RISK)
    margin = math.hypot(margin, LOAD_MARGIN / math.sqrt(loads))
    return change_within(estimate, estimate - margin, estimate + margin, threshold)


def chained(steps: Iterable[tuple[float, float]], threshold: float) -> Change:
    """The change over several steps that were measured apart. Each is a ratio and the upper end of its interval."""
    logs = [(math.log(ratio), math.log(high / ratio)) for ratio, high in steps]
    estimate, margin = sum(log for log, _ in logs), math.hypot(*(width for _, width in logs))
    return change_within(estimate, estimate - margin, estimate + margin, threshold)


def _trimmed_mean(values: Sequence[float], risk: float) -> tuple[float, float]:
    """The mean without the outer values, and its margin."""
    # scipy takes a second to import, and most commands never get here.
    from scipy.stats import mstats

    if len(values) < LEAST_VALUES:
        return statistics.fmean(values), WIDEST_MARGIN
    low, high = mstats.trimmed_mean_ci(values, (TRIMMED, TRIMMED), alpha=risk)
    return float(low + high) / 2, min(float(high - low) / 2, WIDEST_MARGIN)
