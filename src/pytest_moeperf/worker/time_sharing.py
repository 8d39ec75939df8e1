"""Checking a kernel on more threads than there are free cores.

A thread that spins while it waits holds its core until the scheduler's next tick, so a call of 0.1 ms takes 60 ms.
Here all threads share one core, and a fast timer makes the running one give way. That also mixes their steps.
"""

import ctypes
import os
import signal
import struct
import time
import timeit

from ..core.machine import cores_of
from .placement import move_threads

# With a shorter turn, or with signals that take more than this share of it, little time is left for the kernel.
SHORTEST_TURN, SIGNAL_SHARE = 20e-6, 0.1


class TimeSharing:
    def __init__(self, node: int) -> None:
        libc, self._timers, self._timer = ctypes.CDLL(None), ctypes.CDLL("librt.so.1"), ctypes.c_void_p()
        cores, self._allowed = cores_of(node) or cores_of(), os.sched_getaffinity(0)
        self._core = {here if (here := libc.sched_getcpu()) in cores else cores[0]}
        # A handler in Python would run only in the main thread, so the handler is this function of C itself.
        libc.signal(signal.SIGALRM, ctypes.cast(libc.sched_yield, ctypes.c_void_p))
        cost = min(timeit.repeat(lambda: signal.raise_signal(signal.SIGALRM), number=1, repeat=20))
        self._turn = max(SHORTEST_TURN, cost / SIGNAL_SHARE)
        self._timers.timer_create(time.CLOCK_MONOTONIC, None, ctypes.byref(self._timer))

    def __enter__(self) -> None:
        self.gather()

    def __exit__(self, *_: object) -> None:
        self._set_timer(0)

    def gather(self) -> None:
        # The signal goes to the thread on the timer's core, and a library may have moved its threads to others.
        move_threads(self._core)
        self._set_timer(self._turn)

    def spread(self) -> None:
        """Give the threads all the cores and no timer."""
        self._set_timer(0)
        move_threads(self._allowed)

    def _set_timer(self, seconds: float) -> None:
        period = divmod(round(seconds * 1e9), 10**9)
        self._timers.timer_settime(self._timer, 0, struct.pack("4l", *period, *period), None)
