"""Temporary folders for builds. One that a killed command left behind is removed by the next command."""

import fcntl
import os
import shutil
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

PREFIX = "moeperf-ab-"


@contextmanager
def scratch_folder() -> Iterator[Path]:
    """The folder is locked for as long as we live. It gets its usual name only then, so it never looks abandoned."""
    fresh = Path(tempfile.mkdtemp(prefix="moeperf-new-"))
    with _locked(fresh):
        folder = fresh.rename(fresh.with_name(fresh.name.replace("moeperf-new-", PREFIX, 1)))
        try:
            yield folder
        finally:
            shutil.rmtree(folder, ignore_errors=True)


def clear_abandoned() -> None:
    for folder in Path(tempfile.gettempdir()).glob(f"{PREFIX}*"):
        with suppress(OSError), _locked(folder):
            if folder.stat().st_uid == os.getuid():
                shutil.rmtree(folder, ignore_errors=True)


@contextmanager
def _locked(folder: Path) -> Iterator[None]:
    descriptor = os.open(folder, os.O_RDONLY | os.O_DIRECTORY | os.O_NOFOLLOW)
    try:
        fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
        yield
    finally:
        os.close(descriptor)
