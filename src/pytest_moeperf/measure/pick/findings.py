"""What `pick`'s results mean: its choices, and why a better candidate than those may exist."""

from collections.abc import Iterator, Mapping
from statistics import median

from ...core.outcome import Outcome
from ...core.report import Finding, could_not_run
from ...core.text import counted, first_few
from ...runs.candidates import Candidate, Standing, Ties
from ..results import tried
from .offers import Offer
from .results import PickResults

# A quiet machine's intervals are about half of this.
WIDE_MARGIN = 0.15
FEW_EXPERTS = "Prefill ran on {} experts, so with more threads a kernel that gives each whole experts is rated too low."
STARVED = "Other programs took the kernels' cores, so speeds are low and intervals wide."
UNSTEADY = (
    "Intervals are wide, since the same calls took uneven times, as they do on a shared machine. "
    "Only the rivals for a choice are timed again, so compare others with --kernel and --format."
)
Rows = Mapping[Offer, Candidate]


def findings_of(rows: Rows, results: PickResults, ties: Ties) -> Iterator[Finding]:
    if ties.fast:
        yield Finding(Outcome.CORRECT)
    elif all(row.verdict is Standing.WRONG for row in rows.values()):
        yield Finding(Outcome.WRONG)
    reasons = [_why_unchecked(offer, row, results) for offer, row in rows.items()]
    yield from could_not_run([reason for reason in reasons if reason])
    for outcome in (Outcome.STOPPED, Outcome.BROKEN):
        failed = (job for job, failure in results.failures.items() if failure.outcome is outcome)
        kernels = list(dict.fromkeys(job.spec.title for job in failed))
        if kernels:
            yield Finding(outcome, f"{first_few(kernels)} could not be judged, and may have been the best.")
    yield from _inconclusive(ties)


def attempts_of(rows: Rows, results: PickResults) -> Iterator[tuple[str, str | None]]:
    """For `never_ran`."""
    for offer, row in rows.items():
        failures = results.failures_of(offer)
        if failures:
            yield from tried(failures[:1])
        else:
            yield offer.spec.name, "--time ran out before it was timed" if row.verdict is Standing.UNMEASURED else None


def notes_of(rows: Rows, results: PickResults, prompt_tokens: int) -> Iterator[str]:
    model = next(iter(rows)).model
    threads = max(row.threads for row in rows.values())
    experts = min((result.job.case.experts for result in results.prefill.results.values()), default=model.experts)
    if experts < min(threads, model.experts, prompt_tokens * model.top_k):
        yield FEW_EXPERTS.format(experts)
    timings = [result.timing for phase in (results.decode, results.prefill) for result in phase.results.values()]
    margins = [row.margin for row in rows.values() if row.request_seconds]
    if any(timing.row.was_starved for timing in timings if timing):
        yield STARVED
    elif margins and median(margins) > WIDE_MARGIN:
        yield UNSTEADY


def _why_unchecked(offer: Offer, row: Candidate, results: PickResults) -> str | None:
    if row.verdict is Standing.UNMEASURED:
        return f"--time ran out before {row.kernel} on {row.format} was measured"
    failures = results.failures_of(offer)
    if failures:
        # One that is wrong or does not apply in some format is out of the running anyway.
        return failures[0].reason if all(failure.outcome is Outcome.UNCHECKED for failure in failures) else None
    gaps = (results.full_checks[job].gap for job in offer.layers if job in results.full_checks)
    return next(filter(None, gaps), None)


def _inconclusive(ties: Ties) -> list[Finding]:
    pairs = ties.inconclusive()
    if not pairs:
        return []
    choice, rival = max(pairs, key=lambda pair: pair[0].highest_ratio_to(pair[1]))
    rivals = counted(len({rival for _, rival in pairs}), "rival")
    message = (
        f"The choice is inconclusive against {rivals}: {choice.kernel} on {choice.format} may take up to "
        f"{choice.highest_ratio_to(rival):.2f} times as long as {rival.kernel} on {rival.format}. "
        "A longer --time or a quieter machine would settle it."
    )
    return [Finding(Outcome.INCONCLUSIVE, message)]
