"""Locks between processes, for the folders that several commands may write at once."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path

# Several users may share a cache or a folder of saved runs.
EVERYONE_MAY_LOCK = 0o666


@contextmanager
def locked(lock_file: Path, wait: bool = True) -> Iterator[bool]:
    """Yields whether we hold the lock, which is always so with `wait`. A process that is killed releases it."""
    # The import is slow, and most runs lock nothing.
    from filelock import FileLock, Timeout

    lock_file.parent.mkdir(parents=True, exist_ok=True)
    with ExitStack() as held:
        try:
            held.enter_context(FileLock(lock_file, timeout=-1 if wait else 0, mode=EVERYONE_MAY_LOCK))
            is_ours = True
        except Timeout:
            is_ours = False
        yield is_ours
