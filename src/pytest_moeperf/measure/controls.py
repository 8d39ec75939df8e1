"""Watching the machine while kernels are timed: how fast it was, how steady, and how busy with other programs."""

import statistics
import time
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import replace

import numpy as np
import psutil
import torch

from ..core.machine import allowed_cpus, last_level_cache
from ..core.row import MachineState
from ..worker.host import Host
from ..worker.process import Worker


class MachineWatch:
    def __init__(self, worker: Worker) -> None:
        """The worker runs only the controls, so that no kernel's threads or settings can affect them."""
        self._worker = worker

    def start(self, workers: Iterable[Worker]) -> None:
        self.take_turn()
        self._ours = {worker.pid for worker in (*workers, self._worker) if worker.pid} | {psutil.Process().pid}
        self._start = time.monotonic(), self._others_seconds()

    def take_turn(self) -> dict[str, float]:
        self._worker.thaw()
        seconds = self._worker.call(Host.time_controls, last_level_cache())
        self._worker.freeze()
        return seconds

    def other_load(self) -> float | None:
        """The cores that other programs have kept busy since the start, on average."""
        self._worker.thaw()
        seconds, others = time.monotonic() - self._start[0], self._others_seconds() - self._start[1]
        # The system counts time in hundredths of a second, which says little about a very short timing.
        return max(others, 0) / seconds if seconds > 0.2 else None

    def _others_seconds(self) -> float:
        """The time that our cores have spent on other programs, or that the hypervisor has taken from them."""
        allowed = allowed_cpus()
        cores = [core for number, core in enumerate(psutil.cpu_times(percpu=True)) if number in allowed]
        busy: float = sum(core.user + core.nice + core.system + core.steal for core in cores)
        for pid in self._ours:
            with suppress(psutil.Error):
                busy -= sum(psutil.Process(pid).cpu_times()[:2])
        return busy


def with_controls(state: MachineState, turns: list[dict[str, float]]) -> MachineState:
    if not turns:
        return state
    by_control = {name: [turn[name] for turn in turns] for name in turns[0]}
    return replace(
        state,
        controls={name: statistics.median(times) for name, times in by_control.items()},
        controls_version=str(torch.__version__),
        controls_spread=max(float(np.divide(*np.percentile(times, [75, 25]))) for times in by_control.values()),
    )
