"""A clock for budgets and timeouts. It stands still while this process is suspended, as by Ctrl-Z."""

import threading
import time
from functools import cache

from .errors import OutOfTime

# A thread looks at the time this often. Even a busy machine lets it run well within the second figure.
TICK_SECONDS, LONGEST_TICK = 0.5, 2.0


class RunningClock:
    def __init__(self) -> None:
        self._lock, self._last, self._seconds = threading.Lock(), time.monotonic(), 0.0

    def read(self) -> float:
        with self._lock:
            before, self._last = self._last, time.monotonic()
            self._seconds += min(self._last - before, LONGEST_TICK)
            return self._seconds

    def keep_reading(self) -> None:
        while True:
            time.sleep(TICK_SECONDS)
            self.read()


@cache
def _clock() -> RunningClock:
    threading.Thread(target=(clock := RunningClock()).keep_reading, daemon=True).start()
    return clock


def running_time() -> float:
    return _clock().read()


def keep_to(deadline: float) -> None:
    if running_time() > deadline:
        raise OutOfTime
