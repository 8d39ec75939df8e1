"""Checking a kernel on more threads than there are free cores.

A thread that spins while it waits holds its core until the scheduler's next tick, so a call of 0.1 ms takes 60 ms.
Here all threads share one core, and a fast timer puts the running one to sleep for a moment. That also interleaves
their steps. To yield in place of sleeping would hand the core to any other program, for a whole tick each time.
"""

import ctypes
import os
import signal
import struct
import time
import timeit
from collections.abc import Iterator

from ..core.machine import cores_of
from .placement import move_threads

# With a shorter slice, or with signals that take more than this share of it, little time is left for the kernel.
SHORTEST_SLICE, SIGNAL_SHARE = 55e-6, 0.1
# An arrangement of the threads is tried for so many calls, or until this time has passed.
TRIAL_CALLS, TRIAL_SECONDS = 20, 0.03
# Threads race better on all the cores, so they share one only if that is this much faster.
WORTH_SHARING = 1.5
# This is from linux/prctl.h.
PR_SET_TIMERSLACK = 29


class TimeSharing:
    def __init__(self, node: int) -> None:
        libc, self._timers, self._timer = ctypes.CDLL(None), ctypes.CDLL("librt.so.1"), ctypes.c_void_p()
        cores, self._allowed = cores_of(node) or cores_of(), os.sched_getaffinity(0)
        self._core = {here if (here := libc.sched_getcpu()) in cores else cores[0]}
        # Linux would lengthen each sleep by 50 µs. The library's threads start later, and inherit this.
        libc.prctl(*map(ctypes.c_long, (PR_SET_TIMERSLACK, 1, 0, 0, 0)))
        _handle_signals_with("getpid")
        cost = min(timeit.repeat(lambda: signal.raise_signal(signal.SIGALRM), number=1, repeat=20))
        self._slice = max(SHORTEST_SLICE, cost / SIGNAL_SHARE)
        # A handler is passed the signal's number, so this one sleeps for 14 µs.
        _handle_signals_with("usleep")
        self._timers.timer_create(time.CLOCK_MONOTONIC, None, ctypes.byref(self._timer))

    def __enter__(self) -> None:
        self._gather()

    def __exit__(self, *_: object) -> None:
        self._set_timer(0)

    def paced(self, calls: int) -> Iterator[int]:
        """Count calls. The first ones find out whether the threads are faster on all the cores, or sharing one."""
        numbers, seconds_per_call = iter(range(calls)), []
        for arrange in (self._spread, self._gather):
            arrange()
            start, tried = time.perf_counter(), 0
            for number in numbers:
                yield number
                tried += 1
                if tried == TRIAL_CALLS or time.perf_counter() - start > TRIAL_SECONDS:
                    break
            seconds_per_call.append((time.perf_counter() - start) / max(tried, 1))
        spread, gathered = seconds_per_call
        if spread < WORTH_SHARING * gathered:
            self._spread()
        yield from numbers

    def _gather(self) -> None:
        # The signal goes to the thread on the timer's core, and a library may have moved its threads to others.
        move_threads(self._core)
        self._set_timer(self._slice)

    def _spread(self) -> None:
        self._set_timer(0)
        move_threads(self._allowed)

    def _set_timer(self, seconds: float) -> None:
        period = divmod(round(seconds * 1e9), 10**9)
        self._timers.timer_settime(self._timer, 0, struct.pack("4l", *period, *period), None)


def _handle_signals_with(c_function: str) -> None:
    """A handler in Python would run only in the main thread, so it is a function of the C library itself."""
    libc = ctypes.CDLL(None)
    libc.signal(signal.SIGALRM, ctypes.cast(libc[c_function], ctypes.c_void_p))
