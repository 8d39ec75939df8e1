"""What is added to the report of a kernel that failed: the cause, the frames of a crash, and a dump."""

import shlex
from collections import Counter
from collections.abc import Iterator, Sequence

from ..core.errors import BadInput, FailureKind
from ..measure.checks import Check
from ..measure.diagnosis import c_frames, cause_of
from ..measure.dump import kernel_name, write_dump
from ..measure.pool import WorkerPool
from ..measure.settings import Settings

# Probing takes seconds, and a broken kernel fails dozens of tests alike.
PROBES_PER_KERNEL = 3


class Examiner:
    def __init__(self, settings: Settings, pool: WorkerPool, diagnoses: bool) -> None:
        self._settings, self._pool, self._diagnoses = settings, pool, diagnoses
        self._probes: Counter[tuple[str, str, FailureKind]] = Counter()

    def examine(self, checks: Sequence[Check]) -> tuple[str | None, list[str]]:
        """For a test's last failing call: the cause, if one is found, and the lines to add to the message."""
        if not (failed := next((each for each in reversed(checks) if each.batches), None)) or not failed.failure:
            return None, []
        key, cause, frames = (failed.job.spec.title, failed.job.case.format, failed.failure.kind), None, []
        if self._diagnoses and self._probes[key] < PROBES_PER_KERNEL:
            if failed.failure.kind is FailureKind.CRASH:
                frames, self._probes[key] = c_frames(failed, self._pool), PROBES_PER_KERNEL
            elif failed.failure.kind is FailureKind.WRONG_RESULT:
                cause = cause_of(failed, self._pool)
                self._probes[key] += PROBES_PER_KERNEL if cause else 1
            # What the probes printed is no part of the failure.
            self._pool.take_output()
        lines = [f"Cause: {cause}"] if cause else ["C frames, from gdb:", *frames] if frames else []
        return cause, [*lines, *self._dump(failed)]

    def _dump(self, failed: Check) -> Iterator[str]:
        if self._settings.dump and not failed.job.own_batch:
            try:
                folder = write_dump(failed, self._pool, self._settings.dump)
            except (BadInput, OSError) as error:
                yield f"The case could not be dumped: {error}"
            else:
                command = ["moeperf", "replay", str(folder), f"--kernel={kernel_name(failed.job.spec)}"]
                yield f"Replay: {shlex.join(command)}"
