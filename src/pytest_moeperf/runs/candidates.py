"""What `moeperf pick` found. The fields are the keys of its JSON."""

import math
from dataclasses import dataclass, field
from enum import StrEnum, auto

# Formats whose sizes and errors are within this factor, such as q4_0 and iq4_xs, count as equal.
ALIKE = 1.07


class Standing(StrEnum):
    """Candidates are listed in this order."""

    RIGHT = auto()
    WRONG = auto()
    DROPPED = auto()
    """It was right on the screen, but far behind a rival that is no larger and no less exact."""
    UNMEASURED = auto()
    UNAVAILABLE = auto()


@dataclass(eq=False)
class Candidate:
    kernel: str
    format: str
    threads: int
    model_bytes: int
    fits: bool
    verdict: Standing = Standing.UNMEASURED
    reason: str | None = None
    decode_tokens_per_s: float | None = None
    decode_interval: tuple[float, float] | None = None
    prefill_tokens_per_s: float | None = None
    prefill_interval: tuple[float, float] | None = None
    format_error: float | None = None
    kernel_error: float | None = None
    unbeaten: bool = False
    """No other is as good in both speeds, size and error, and clearly better in one."""
    tied: bool = False
    """Its decode cannot be told from that of the recommended one."""

    @property
    def error(self) -> float:
        return math.hypot(self.format_error or 0, self.kernel_error or 0)

    def is_as_small_and_exact_as(self, other: "Candidate") -> bool:
        return self.model_bytes <= ALIKE * other.model_bytes and self.error <= ALIKE * other.error


@dataclass
class Picked:
    model: str
    moe_layers: int
    prompt_tokens: int
    memory_bytes: int
    max_error: float
    candidates: list[Candidate] = field(default_factory=list)
    recommended: Candidate | None = None
    interrupted: bool = False
    notes: list[str] = field(default_factory=list)
