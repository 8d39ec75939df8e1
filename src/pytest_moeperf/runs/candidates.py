"""The candidates of `moeperf pick`, and its choices among them. The fields are the keys of its JSON."""

import math
from collections.abc import Sequence
from dataclasses import asdict, dataclass, replace
from enum import StrEnum, auto
from typing import NamedTuple

from ..stats.intervals import LARGE_SLOWDOWN

# Sizes, errors and times that are within this factor count as equal, as the sizes of q4_0 and iq4_xs do.
ALIKE = 1.07
# These lie just above the errors of llama.cpp's Q6_K, Q4_0 and Q3_K_M. docs/choosing.md sets them beside KL divergence.
NEAR_LOSSLESS, FOUR_BITS, USABLE = 0.05, 0.18, 0.26
Interval = tuple[float, float]


class Standing(StrEnum):
    """The text of a candidate's `verdict`, which follows from its results. Candidates are listed in this order."""

    CORRECT = "right"
    WRONG = auto()
    DROPPED = auto()
    """Its decode alone takes longer than the whole request of a rival that is no larger and no less exact."""
    UNMEASURED = auto()
    UNAVAILABLE = auto()


@dataclass(frozen=True, eq=False)
class Candidate:
    kernel: str
    format: str
    """A format, a file type, or the name of a file."""
    threads: int
    model_bytes: int
    fits: bool
    runtime: str = ""
    checkpoint: str | None = None
    commands: Sequence[str] = ()
    """For a shell. The last starts the server."""
    on_card: bool = False
    verdict: Standing = Standing.UNMEASURED
    reason: str | None = None
    decode_tokens_per_s: float | None = None
    decode_interval: Interval | None = None
    prefill_tokens_per_s: float | None = None
    prefill_interval: Interval | None = None
    whole_decode_tokens_per_s: float | None = None
    whole_prefill_tokens_per_s: float | None = None
    request_seconds: float | None = None
    """Of the whole model, if that is estimated, and else of its experts."""
    request_interval: Interval | None = None
    format_error: float | None = None
    kernel_error: float | None = None
    unbeaten: bool = False
    """No other is as small and exact, and clearly faster."""
    tied: bool = False
    """Its request cannot be told from the fastest one's, among those from which the recommended one was chosen."""

    @property
    def error(self) -> float:
        return math.hypot(self.format_error or 0, self.kernel_error or 0)

    @property
    def margin(self) -> float:
        """The share by which its request may take longer."""
        return self.request_interval[1] / (self.request_seconds or 1) - 1 if self.request_interval else 0

    def is_as_small_and_exact_as(self, other: "Candidate") -> bool:
        return self.model_bytes <= ALIKE * other.model_bytes and self.error <= ALIKE * other.error

    def is_clearly_faster_than(self, other: "Candidate") -> bool:
        return self.highest_ratio_to(other) < 1 / ALIKE

    def highest_ratio_to(self, other: "Candidate") -> float:
        """The upper end of the interval of its request's time over the other's."""
        spread = math.exp(math.hypot(math.log1p(self.margin), math.log1p(other.margin)))
        return spread * (self.request_seconds or 1) / (other.request_seconds or 1)


@dataclass(frozen=True)
class Question:
    """What the user asked."""

    model: str
    moe_layers: int
    prompt_tokens: int
    generated_tokens: int
    memory_bytes: int
    max_error: float
    usable_error: float
    must_fit: bool = False
    """The user named the memory. Otherwise the question may be about a larger host."""


@dataclass(frozen=True)
class Picked(Question):
    candidates: Sequence[Candidate] = ()
    recommended: Candidate | None = None
    """The fast choice."""
    near_lossless: Candidate | None = None
    smallest: Candidate | None = None


class Ties(NamedTuple):
    """For each of the three choices, the candidates that tie for it. The choice comes first."""

    fast: Sequence[Candidate] = ()
    near_lossless: Sequence[Candidate] = ()
    smallest: Sequence[Candidate] = ()

    def choices(self) -> list[Candidate]:
        return [tied[0] for tied in self if tied]

    def inconclusive(self) -> list[tuple[Candidate, Candidate]]:
        """Each choice with each of its rivals that may be far faster. A regression check allows the same doubt."""
        pairs = ((tied[0], rival) for tied in self for rival in tied[1:])
        return [(choice, rival) for choice, rival in pairs if choice.highest_ratio_to(rival) > 1 + LARGE_SLOWDOWN]


def choose(question: Question, candidates: Sequence[Candidate]) -> Ties:
    correct = _correct(candidates)
    eligible = [candidate for candidate in correct if candidate.fits]
    if not question.must_fit and not _with_error_up_to(question.max_error, eligible):
        # The user may be asking about a larger host, but a GPU is what it is.
        eligible = [candidate for candidate in correct if candidate.fits or not candidate.on_card]
    usable = _with_error_up_to(question.usable_error, eligible)
    least_bytes = min((candidate.model_bytes for candidate in usable), default=0)
    return Ties(
        fast=_tied_for_fastest(_with_error_up_to(question.max_error, eligible)),
        near_lossless=_tied_for_fastest(_with_error_up_to(min(NEAR_LOSSLESS, question.max_error), eligible)),
        smallest=_tied_for_fastest([candidate for candidate in usable if candidate.model_bytes <= ALIKE * least_bytes]),
    )


def picked(question: Question, candidates: Sequence[Candidate], ties: Ties) -> Picked:
    """The answer, with the candidates in the order of the table."""
    correct = _correct(candidates)

    def is_unbeaten(candidate: Candidate) -> bool:
        rivals = (rival for rival in correct if rival.is_as_small_and_exact_as(candidate))
        return candidate in correct and not any(rival.is_clearly_faster_than(candidate) for rival in rivals)

    def place(candidate: Candidate) -> tuple[int, float]:
        return list(Standing).index(candidate.verdict), candidate.request_seconds or 0

    marked = {
        candidate: replace(candidate, tied=candidate in ties.fast[1:], unbeaten=is_unbeaten(candidate))
        for candidate in sorted(candidates, key=place)
    }
    fast, near_lossless, smallest = (marked[tied[0]] if tied else None for tied in ties)
    return Picked(
        **asdict(question),
        candidates=list(marked.values()),
        recommended=fast,
        near_lossless=near_lossless,
        smallest=smallest,
    )


def _correct(candidates: Sequence[Candidate]) -> list[Candidate]:
    return [candidate for candidate in candidates if candidate.verdict is Standing.CORRECT]


def _with_error_up_to(limit: float, candidates: Sequence[Candidate]) -> list[Candidate]:
    return [candidate for candidate in candidates if candidate.error <= limit]


def _tied_for_fastest(candidates: Sequence[Candidate]) -> list[Candidate]:
    """The most exact comes first, or the fastest of those that are about as exact.

    On a busy machine nearly all tie. So only one whose own time is about the fastest's comes first, and a repeat will
    then hardly show it to be slower.
    """
    ordered = sorted(candidates, key=_request_seconds)
    tied = [candidate for candidate in ordered if not ordered[0].is_clearly_faster_than(candidate)]
    close = [candidate for candidate in tied if _request_seconds(candidate) <= ALIKE * _request_seconds(tied[0])]
    least_error = min((candidate.error for candidate in close), default=0)
    preferred = _with_error_up_to(ALIKE * least_error, close)
    return preferred + [candidate for candidate in tied if candidate not in preferred]


def _request_seconds(candidate: Candidate) -> float:
    return candidate.request_seconds or 0
