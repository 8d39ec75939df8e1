"""The result of `moeperf tune`. The fields are the keys of its JSON."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field


@dataclass(frozen=True)
class Best:
    tokens: int
    threads: int
    setting: dict[str, object]
    seconds: float
    interval: tuple[float, float]
    runner_up: dict[str, object] | None = None
    lead: tuple[float, float, float] | None = None
    """The runner-up's time over the best one's, and the ends of its interval."""
    tied: bool = False
    """The lead is not proven."""
    unclear: bool = False
    """It is not proven to be small either, so more time might settle it."""
    scaling: float = 1
    """Its speed over that of the best setting with the fewest threads."""


@dataclass(frozen=True)
class Tuning:
    kernel: str
    case: str
    best: Sequence[Best] = ()
    wrong: Mapping[str, str] = field(default_factory=dict)
    """By the setting's title, the reason."""
    not_run: Mapping[str, str] = field(default_factory=dict)
