"""What is added to the report of a kernel that failed: the cause, the frames of a crash, and a dump."""

import shlex
from collections import Counter
from collections.abc import Iterator

from ..runner.autopsy import c_frames, cause_of
from ..runner.dump import write_dump
from ..runner.trial import Failed
from .settings import Settings

# Probing takes seconds, and a broken kernel fails dozens of tests alike.
PROBES_PER_KERNEL = 3
CRASH = "the worker died of"


class Examiner:
    def __init__(self, settings: Settings, is_shown: bool) -> None:
        self._settings, self._diagnoses = settings, settings.diagnoses and is_shown
        self._probes: Counter[tuple[str, str, bool]] = Counter()

    def examine(self, failed: Failed, message: str) -> tuple[str | None, list[str]]:
        """The cause, if one is found, and the lines to add to the message."""
        crashed, wrong = CRASH in message, "wrong result" in message
        key, cause, lines = (failed.trial.spec.title, failed.trial.case.format, crashed), None, []
        if self._diagnoses and (crashed or wrong) and self._probes[key] < PROBES_PER_KERNEL:
            cause, frames = (None, c_frames(failed)) if crashed else (cause_of(failed), [])
            self._probes[key] += PROBES_PER_KERNEL if cause or crashed else 1
            lines = [f"Cause: {cause}"] if cause else ["C frames, from gdb:", *frames] if frames else []
        return cause, [*lines, *self._dump(failed)]

    def _dump(self, failed: Failed) -> Iterator[str]:
        if self._settings.dump and not failed.trial.own_batch:
            try:
                yield f"Replay: moeperf replay {shlex.quote(str(write_dump(failed, self._settings.dump)))}"
            except OSError as error:
                yield f"The case could not be dumped: {error}"
