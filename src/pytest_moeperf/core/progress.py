"""A line now and then about a long run, with the time that it has left. It suits a log as well as a terminal."""

import math
import sys
from collections.abc import Callable

from .clock import running_time

# A shorter wait needs no sign of life, and more lines would bury a log.
QUIET_SECONDS = 10
# A run that has gone on for long gets a line at least this often.
MOST_QUIET_SECONDS = 60


class ProgressLine:
    def __init__(self, write: Callable[[str], None] = lambda _: None) -> None:
        self._write = write
        self._start = self._last = running_time()
        self.subject, self.deadline = "", math.inf
        self.total, self.done = 0, 0
        self._estimate: tuple[float, float] | None = None

    @property
    def seconds_left(self) -> float:
        """Of a command's time budget."""
        return self.deadline - running_time()

    def advance(self, steps: int) -> None:
        """For steps that take about equally long."""
        self.done = min(self.done + steps, self.total)
        self.estimate(self.done, self.total)

    def estimate(self, done: int, total: int) -> None:
        """Set the time left from the count of those steps that take time."""
        if done:
            now = running_time()
            self._estimate = now, (now - self._start) / done * (total - done)

    def __call__(self, doing: str) -> None:
        if (now := running_time()) - self._last < max(QUIET_SECONDS, min(self._last - self._start, MOST_QUIET_SECONDS)):
            return
        self._last, state = now, f"{self.done} of {self.total} done"
        if self._estimate and (left := self._estimate[1] - (now - self._estimate[0])) > 0:
            state += f", about {left:.0f} s left" if left < 100 else f", about {left / 60:.0f} min left"
        self._write(f"{state}; {self.subject}: {doing}" if self.total else f"{self.subject}: {doing}".lstrip(": "))


class ProgressBar(ProgressLine):
    """For a command. The bar shows how much of the time budget is spent, and appears only on a terminal."""

    def __init__(self, seconds: float = 0) -> None:
        from tqdm import tqdm

        super().__init__(lambda line: print(line, file=sys.stderr))
        self.deadline = self._start + seconds if seconds else math.inf
        shape = "{bar:20} {n:.0f} of {total:.0f} s {desc}" if seconds else "{elapsed} {desc}"
        self._bar = tqdm(total=seconds or None, bar_format=shape, disable=None, leave=False)

    def __call__(self, doing: str) -> None:
        if self._bar.disable:
            super().__call__(doing)
        else:
            self._bar.desc = f"{self.subject}: {doing}" if self.subject else doing
            self._bar.update(min(running_time(), self.deadline) - self._start - self._bar.n)

    def close(self) -> None:
        self._bar.close()
