"""A line now and then about a long run, with the time that it has left. It suits a log as well as a terminal."""

import time
from collections.abc import Callable

QUIET_SECONDS = 10


class ProgressLine:
    def __init__(self, write: Callable[[str], None] = lambda _: None) -> None:
        self._write = write
        self._start = self._last = time.monotonic()
        self.subject = ""
        self.total, self.done = 0, 0
        self._estimate: tuple[float, float] | None = None

    def advance(self, steps: int) -> None:
        self.done, now = min(self.done + steps, self.total), time.monotonic()
        if self.done:
            self._estimate = now, (now - self._start) / self.done * (self.total - self.done)

    def __call__(self, doing: str) -> None:
        if (now := time.monotonic()) - self._last < QUIET_SECONDS:
            return
        self._last, state = now, f"{self.done} of {self.total} done"
        if self._estimate and (left := self._estimate[1] - (now - self._estimate[0])) > 0:
            state += f", about {left:.0f} s left" if left < 100 else f", about {left / 60:.0f} min left"
        self._write(f"{state}; {self.subject}: {doing}" if self.total else f"{self.subject}: {doing}")
