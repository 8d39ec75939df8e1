"""Comparing two builds on the correctness of one case. Timed cases and those of the accuracy sweep both come here."""

import math
from dataclasses import dataclass, replace

from ..core.outcome import Outcome
from .compared import Compared, error_grew

# An output of zeros has this error. Beyond it an output is garbage, whose size changes from run to run.
WHOLLY_WRONG = 1.0


@dataclass(frozen=True)
class Checked:
    """What one build made of one case."""

    outcome: Outcome
    reason: str = ""
    error: float | None = None
    """The kernel error. It is infinite for a NaN, a crash or a hang, and None for an exception."""
    arithmetic: str | None = None
    """The declaration that it was judged by."""
    loads: bool = True


def correctness_change(case: str, baseline: Checked, candidate: Checked) -> Compared | None:
    """Returns None if both are correct and equally accurate, or if there is nothing to compare.

    A wrong candidate is excused only by a baseline that was seen to be wrong too.
    """
    was_wrong, is_wrong = (checked.outcome is Outcome.WRONG for checked in (baseline, candidate))
    errors = Compared(case, Outcome.SAME, base_error=_finite(baseline.error), new_error=_finite(candidate.error))
    if is_wrong and (not was_wrong or (baseline.loads and not candidate.loads)):
        return replace(errors, verdict=Outcome.WRONG, note=f"the candidate is wrong: {candidate.reason}")
    if is_wrong and _errs_more(baseline, candidate):
        note = f"both are wrong, and the candidate is worse: {candidate.reason}"
        return replace(errors, verdict=Outcome.LESS_ACCURATE, note=note, less_accurate=True)
    if is_wrong:
        return replace(errors, verdict=Outcome.BROKEN_ON_BOTH, note=f"both are wrong: {candidate.reason}")
    if candidate.outcome is not Outcome.CORRECT:
        return None
    # An unchanged declaration keeps the error within the same tolerance, so only a changed one is looked into.
    if baseline.arithmetic != candidate.arithmetic and baseline.error is not None and candidate.error is not None:
        note = f"its declared arithmetic changed: {baseline.arithmetic} -> {candidate.arithmetic}"
        if _errs_more(baseline, candidate):
            return replace(errors, verdict=Outcome.LESS_ACCURATE, note=note, less_accurate=True)
        if was_wrong and not _errs_more(candidate, baseline):
            return replace(errors, verdict=Outcome.SAME, note=f"it now passes only because {note}")
    if was_wrong:
        return replace(errors, verdict=Outcome.FIXED, note=f"the baseline is wrong: {baseline.reason}")
    return None


def _errs_more(baseline: Checked, candidate: Checked) -> bool:
    if baseline.error is None or candidate.error is None:
        return False
    return error_grew(min(baseline.error, WHOLLY_WRONG), min(candidate.error, WHOLLY_WRONG))


def _finite(error: float | None) -> float | None:
    """JSON has no infinity, which is the error of an output with a NaN."""
    return error if error is not None and math.isfinite(error) else None
