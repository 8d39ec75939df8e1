"""One kernel on its way through its repetitions: checked, warmed up, timed and audited."""

import math
import secrets
import statistics
from collections.abc import Sequence

from ..core.row import MachineState
from ..worker.host import Host, Turn
from .audit import Audit
from .checks import Check, bind, check
from .controls import with_controls
from .job import Job
from .pool import WorkerPool
from .results import Timing
from .rows import make_row, measure_peaks

# Waking a kernel's threads adds nothing that matters to a call as long as this.
NO_WAKING_SECONDS = 0.03
# During a long warm-up the worker reports back this often, so that a hang is noticed.
REPORT_SECONDS = 0.25
# A repetition has at least this many audited calls, so that a rare fault can show, or as many as take this long.
AUDITS, AUDIT_SECONDS = 12, 0.1


class TimedKernel:
    def __init__(self, job: Job, pool: WorkerPool, disable_gc: bool) -> None:
        self.job, self._pool, self._disable_gc = job, pool, disable_gc
        self.check = Check(job)
        self.timing: Timing | None = None
        self.fastest_call = math.inf
        self._turns: list[Turn] = []
        self._controls: list[dict[str, float]] = []

    def unload(self) -> None:
        """The same kernel runs a little faster in one process than in another, so each repetition has a new one."""
        if self.timing:
            self._pool.restart(self.job)
        else:
            self._peaks = measure_peaks(self.job, self._pool)

    def prepare(self, checking_seconds: float, warmup_calls: int, deadline: float) -> None:
        """It is checked in its first repetition. In the later ones, the audit is enough."""
        job, pool = self.job, self._pool
        bind(job, pool, pool.inputs.batches(job.case))
        if not self.timing:
            self._audit = Audit(job, pool)
            self.check = check(job, pool, (), self._audit.reference, self._audit.see, checking_seconds, deadline)
            if not self.check.may_be_timed:
                return
            self._monitor = job.device.monitor(pool.usable_library(job).gpu)
        self._audit.begin()
        calls_left = max(warmup_calls, 1)
        while calls_left > 0:
            calls_left -= len(self._sample(REPORT_SECONDS, calls_left, secret_seed(), wake=False).samples)
        pool.worker(job).call(Host.rewind)

    def take_turn(self, seconds: float, most_calls: int, seed: int) -> Turn:
        turn = self._sample(seconds, most_calls, seed, wake=self.fastest_call < NO_WAKING_SECONDS)
        self._monitor.read()
        return turn

    def finish(self, turns: Sequence[Turn], controls: Sequence[dict[str, float]], other_load: float | None) -> None:
        """Judge the audited calls, and make the row of all its repetitions so far."""
        device = self._monitor.state(self._pool.worker(self.job).call(Host.device_state))
        self._audit.finish(min(math.ceil(AUDIT_SECONDS / self.fastest_call), AUDITS), secret_seed())
        self._turns += turns
        self._controls += controls
        machine = MachineState(
            other_load=other_load,
            starved=statistics.median(turn.starved for turn in self._turns),
            cores_wanted=statistics.median(turn.cores_wanted for turn in self._turns),
        )
        machine = with_controls(machine, self._controls)
        samples = [sample for turn in self._turns for sample in turn.samples]
        row = make_row(self.check, self._pool, statistics.median(samples), self._peaks, device, machine)
        self.timing = Timing(self._audit.signed(row), samples)

    def _sample(self, seconds: float, most_calls: int, seed: int, wake: bool) -> Turn:
        cold = self.job.case.cache == "cold"
        turn = self._pool.worker(self.job).call(Host.sample, seconds, most_calls, cold, self._disable_gc, wake, seed)
        # On a GPU, emptying the cache takes time too.
        call = turn.seconds / len(turn.samples) if self.job.device.is_gpu else min(turn.samples)
        self.fastest_call = max(min(self.fastest_call, call), 1e-7)
        return turn


def secret_seed() -> int:
    """A kernel must not be able to foresee which of its calls are audited."""
    return secrets.randbits(63)
