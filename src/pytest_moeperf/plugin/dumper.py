"""What --moe-dump saves of a failure, and the lines that tell of it."""

import shlex
from collections import Counter
from collections.abc import Hashable, Iterator
from pathlib import Path

from ..core.errors import BadInput
from ..core.text import printable
from ..measure.checks import Check
from ..measure.dump import kernel_name, write_dump
from ..measure.pool import WorkerPool
from ..measure.results import admit
from ..measure.script import NoScript, write_script
from ..measure.settings import Settings

# A script takes many seconds, and a broken kernel fails dozens of tests alike.
SCRIPTS_PER_FAULT = 3


class Dumper:
    def __init__(self, parent: Path, settings: Settings, pool: WorkerPool) -> None:
        self._parent, self._settings, self._pool = parent, settings, pool
        self._scripts: Counter[Hashable] = Counter()

    def dump(self, failed: Check) -> Iterator[str]:
        try:
            folder = write_dump(failed, self._pool, self._parent)
        except (BadInput, OSError) as error:
            yield f"The case could not be dumped: {error}"
            return
        replay = shlex.join(["moeperf", "replay", str(folder), f"--kernel={kernel_name(failed.job.spec)}"])
        if failed.job.own_batch:
            # Only its test can call a function, so there is nothing to replay and no later chance of a script.
            yield f"Dump: {folder}"
            yield self._script(failed, folder)
            return
        yield f"Replay: {replay}"
        assert failed.failure is not None
        fault = (failed.job.spec.title, failed.failure.kind, admit(failed.job, self._settings, self._pool).faults)
        self._scripts[fault] += 1
        if self._scripts[fault] <= SCRIPTS_PER_FAULT:
            yield self._script(failed, folder)
        else:
            yield "For a script, add --script to that command."

    def _script(self, failed: Check, folder: Path) -> str:
        try:
            script = write_script(failed, self._settings, self._pool, folder)
        except (NoScript, BadInput, OSError) as reason:
            return f"No script: {reason}"
        return f"Script: {script.command}  # {printable(script.contents)}"
