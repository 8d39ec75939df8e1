"""The checks of `pick` that go beyond the timed calls."""

from collections.abc import Sequence
from dataclasses import replace

from ...core.outcome import Ground, Outcome
from ...ops.base import formats_of
from ..admission import Refusal
from ..checks import check
from ..job import Job
from ..pool import WorkerPool
from ..results import Result, admit, classify
from ..settings import Settings
from .cases import all_experts_of, with_tokens
from .results import FullCheck


def why_never_chosen(job: Job, token_counts: Sequence[int], settings: Settings, pool: WorkerPool) -> Result | None:
    """Its format's error is not known, or it may meet a known fault at the model's shape."""
    for weight_format in formats_of(job.case):
        reason = weight_format.why_not_quantized()
        if reason:
            return classify(job, Refusal(Ground.UNAVAILABLE, f"its error is not known, since {reason}"), settings, pool)
    for tokens in token_counts:
        expected = classify(with_tokens(job, tokens), None, settings, pool)
        if expected.possible_fault:
            return replace(expected, outcome=Outcome.WRONG, reason=expected.possible_fault)
    return None


def check_with_all_experts(job: Job, token_counts: Sequence[int], settings: Settings, pool: WorkerPool) -> FullCheck:
    results = [_checked(with_tokens(job, tokens).planned(layers=1), settings, pool) for tokens in token_counts]
    blocked = [result for result in results if result.outcome is Outcome.UNCHECKED]
    ran = [result for result in results if not result.refusal]
    if not ran:
        refused = (blocked or results)[0]
        return FullCheck(replace(refused, reason=f"with all the model's experts, {refused.reason}"))
    failed = [result for result in ran if result.outcome is not Outcome.CORRECT]
    gap = f"with all the model's experts, {blocked[0].reason}" if blocked else None
    return FullCheck((failed or ran)[0], gap)


def _checked(whole: Job, settings: Settings, pool: WorkerPool) -> Result:
    """The experts are narrow, unless the kernel refuses those or has a fault on them that the model's lack."""
    for job in (Job(all_experts_of(whole.case), whole.spec), whole):
        result = admit(job, settings, pool)
        if result.outcome is Outcome.UNMEASURED and not result.faults:
            return classify(job, check(job, pool), settings, pool)
    return result
