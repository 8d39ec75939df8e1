"""Writing a run so that the file on disk is whole at every moment."""

import fcntl
import os
import uuid
from pathlib import Path

from .storage import numbered_files


def replace_file(path: Path, content: bytes) -> None:
    """After a kill or a full disk, the file has its old content or the new."""
    if path.exists() and not path.is_file():
        # A pipe or a device, such as /dev/stdout.
        path.write_bytes(content)
        return
    path = path.resolve()
    path.parent.mkdir(parents=True, exist_ok=True)
    partial = path.with_name(f".{uuid.uuid4().hex}.partial")
    try:
        with partial.open("wb") as file:
            file.write(content)
            file.flush()
            os.fsync(file.fileno())
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)


def save_numbered(folder: Path, name: str, content: bytes) -> Path:
    """Under the next number, which a run that is going on at the same time cannot take too."""
    folder.mkdir(parents=True, exist_ok=True)
    lock = os.open(folder, os.O_RDONLY)
    try:
        fcntl.flock(lock, fcntl.LOCK_EX)
        last = max((number for number, _ in numbered_files(folder.parent)), default=0)
        path = folder / f"{last + 1:04}_{name}.json"
        replace_file(path, content)
        return path
    finally:
        os.close(lock)
