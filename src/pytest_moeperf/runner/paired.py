"""Two builds of a kernel on one case, timed in turns until the change between them is clear."""

import math
import statistics
import time
from dataclasses import dataclass

from ..errors import KernelFailure
from ..history.evidence import LOOKS, MIN_PAIRS, Change, Conclusion, from_pairs
from .timing import Heats, Limits, Timing, check_and_time
from .trial import Trial

HEAT = Limits(max_time=0.2, min_rounds=4, disable_gc=True)


@dataclass(frozen=True)
class PairedTiming:
    base: Timing | KernelFailure
    new: Timing | KernelFailure
    change: Change | None
    """This is None if either side failed."""


def paired_timing(base: Trial, new: Trial, threshold: float, cases: int, seconds: float) -> PairedTiming:
    """`cases` is the number of comparisons that share the risk of a wrong call."""
    heat_start = time.monotonic()
    deadline = heat_start + seconds

    def another_heat(heats: list[Heats]) -> bool:
        nonlocal heat_start
        count, took, heat_start = len(heats[0]), time.monotonic() - heat_start, time.monotonic()
        if count == LOOKS[-1] or (count >= MIN_PAIRS and heat_start + took > deadline):
            return False
        return count not in LOOKS or from_pairs(_log_ratios(*heats), threshold, cases).conclusion is Conclusion.UNCLEAR

    first, second = check_and_time([base, new], HEAT, another_heat)
    if isinstance(first, KernelFailure) or isinstance(second, KernelFailure):
        return PairedTiming(first, second, None)
    return PairedTiming(first, second, from_pairs(_log_ratios(first.heats, second.heats), threshold, cases))


def _log_ratios(base: Heats, new: Heats) -> list[float]:
    """For each heat, the median over its rounds of the log of the new time over the base time."""
    heats = (zip(*turns, strict=True) for turns in zip(base, new, strict=True))
    return [statistics.median(math.log(after / before) for before, after in rounds) for rounds in heats]
