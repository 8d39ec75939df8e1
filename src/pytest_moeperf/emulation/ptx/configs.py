"""Running a program once for each config of its autotuned kernels."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field

from .gpu import GPU, Tuning

ONLY_WHILE_TUNING = (
    "It is correct once it has been tuned. Tuning runs every config on the same arguments, "
    "so a kernel that reads what it writes needs reset_to_zero or restore_value."
)


@dataclass
class Launches:
    """What the emulated GPU was given to do."""

    count: int = 0
    tunings: list[Tuning] = field(default_factory=list)
    was_tuning: bool = False
    """An autotuner tried all its configs before it launched the chosen one."""

    def add(self, other: "Launches") -> None:
        self.count += other.count
        self.tunings += [tuning for tuning in other.tunings if tuning not in self.tunings]
        self.was_tuning |= other.was_tuning

    def config_lines(self) -> list[str]:
        """For the message of a failure."""
        return list(dict.fromkeys(f"  {tuning.kernel} ran with {tuning.config}" for tuning in self.tunings))


@contextmanager
def with_config(choice: int) -> Iterator[Launches]:
    """Each autotuned kernel takes its config of that number. The value is filled in at the end."""
    launches, outer = Launches(), (GPU.choice, GPU.tunings)
    launches_before, trials_before = GPU.launches, GPU.trials
    GPU.choice, GPU.tunings = choice, launches.tunings
    try:
        yield launches
    finally:
        launches.count, launches.was_tuning = GPU.launches - launches_before, GPU.trials > trials_before
        GPU.choice, GPU.tunings = outer


class ConfigSweep:
    """The runs of one program. How many configs there are is known only once it has run."""

    def __init__(self, only: int | None = None) -> None:
        self._only = only
        self.choice = only or 0
        self.current = Launches()
        """Of the run with this choice."""
        self.total = Launches()

    def note(self, launches: Launches) -> None:
        self.current.add(launches)
        self.total.add(launches)

    def further_runs(self) -> Iterator[int]:
        """After the first run, this sets the choice for each of the others."""
        first_choice, first = self.choice, self.current
        while self._only is None and any(tuning.count > self.choice + 1 for tuning in self.total.tunings):
            yield self._begin(self.choice + 1)
        # What the other configs wrote while they were tried may have hidden what the first one leaves out.
        always_tunes = self.current is not first and self.current.was_tuning
        if first.was_tuning and not always_tunes:
            yield self._begin(first_choice)

    def _begin(self, choice: int) -> int:
        self.choice, self.current = choice, Launches()
        return choice
