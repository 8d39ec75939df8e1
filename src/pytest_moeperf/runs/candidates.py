"""What `moeperf pick` found, and what it chooses from that. The fields are the keys of its JSON."""

import math
from dataclasses import dataclass, field
from enum import StrEnum, auto

from ..stats.intervals import LARGE_SLOWDOWN

# Sizes, errors and times that are within this factor count as equal, as the sizes of q4_0 and iq4_xs do.
ALIKE = 1.07
# These lie just above the errors of llama.cpp's Q6_K, Q4_0 and Q3_K_M. docs/choosing.md sets them beside KL divergence.
NEAR_LOSSLESS, FOUR_BITS, USABLE = 0.05, 0.18, 0.26
Interval = tuple[float, float]


class Standing(StrEnum):
    """Candidates are listed in this order."""

    RIGHT = auto()
    WRONG = auto()
    DROPPED = auto()
    """Its decode alone takes longer than the whole request of a rival that is no larger and no less exact."""
    UNMEASURED = auto()
    UNAVAILABLE = auto()


@dataclass(eq=False)
class Candidate:
    kernel: str
    format: str
    """A format, a file type, or the name of a file."""
    threads: int
    model_bytes: int
    fits: bool
    runtime: str = ""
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

    def forget_times(self) -> None:
        self.verdict, self.reason, self.kernel_error = Standing.UNMEASURED, None, None
        vars(self).update({name: None for name in vars(self) if name.endswith(("_per_s", "_seconds", "_interval"))})

    def is_as_small_and_exact_as(self, other: "Candidate") -> bool:
        return self.model_bytes <= ALIKE * other.model_bytes and self.error <= ALIKE * other.error

    def is_clearly_faster_than(self, other: "Candidate") -> bool:
        return self.highest_ratio_to(other) < 1 / ALIKE

    def highest_ratio_to(self, other: "Candidate") -> float:
        """The upper end of the interval of its request's time over the other's."""
        spread = math.exp(math.hypot(math.log1p(self.margin), math.log1p(other.margin)))
        return spread * (self.request_seconds or 1) / (other.request_seconds or 1)


@dataclass
class Picked:
    model: str
    moe_layers: int
    prompt_tokens: int
    generated_tokens: int
    memory_bytes: int
    max_error: float
    usable_error: float
    candidates: list[Candidate] = field(default_factory=list)
    recommended: Candidate | None = None
    """The fast choice."""
    near_lossless: Candidate | None = None
    smallest: Candidate | None = None
    interrupted: bool = False
    notes: list[str] = field(default_factory=list)

    def choose(self, must_fit: bool) -> list[list[Candidate]]:
        """Fill in the three choices. Returns for each the candidates that tie for it, with the choice first."""
        right = [each for each in self.candidates if each.verdict is Standing.RIGHT]
        fitting = [each for each in right if each.fits]
        # The user may be asking about a larger host, but a card is what it is.
        is_too_small = not must_fit and not any(each.error <= self.max_error for each in fitting)
        able = [each for each in right if each.fits or not each.on_card] if is_too_small else fitting
        usable = [each for each in able if each.error <= self.usable_error]
        least = min((each.model_bytes for each in usable), default=0)
        ties = [
            _tied_for_fastest([each for each in able if each.error <= self.max_error]),
            _tied_for_fastest([each for each in able if each.error <= min(NEAR_LOSSLESS, self.max_error)]),
            _tied_for_fastest([each for each in usable if each.model_bytes <= ALIKE * least]),
        ]
        self.recommended, self.near_lossless, self.smallest = (next(iter(each), None) for each in ties)
        for each in self.candidates:
            each.tied = each in ties[0][1:]
            rivals = (rival for rival in right if rival.is_as_small_and_exact_as(each))
            each.unbeaten = each in right and not any(rival.is_clearly_faster_than(each) for rival in rivals)
        return ties


def inconclusive(ties: list[list[Candidate]]) -> list[tuple[Candidate, Candidate]]:
    """Each choice with each of its rivals that may be far faster. A regression check allows the same doubt."""
    pairs = ((tied[0], rival) for tied in ties for rival in tied[1:])
    return [(choice, rival) for choice, rival in pairs if choice.highest_ratio_to(rival) > 1 + LARGE_SLOWDOWN]


def _tied_for_fastest(candidates: list[Candidate]) -> list[Candidate]:
    """The most exact comes first, or the fastest of those that are about as exact.

    On a busy machine nearly all tie. So only one whose own time is about the fastest's comes first, and a repeat will
    then hardly show it to be slower.
    """
    ordered = sorted(candidates, key=lambda each: each.request_seconds or 0)
    tied = [each for each in ordered if not ordered[0].is_clearly_faster_than(each)]
    close = [each for each in tied if (each.request_seconds or 0) <= ALIKE * (tied[0].request_seconds or 0)]
    least = min((each.error for each in close), default=0)
    return sorted(tied, key=lambda each: each not in close or each.error > ALIKE * least)
