"""Writing a file so that it is whole at every moment."""

import os
import re
import uuid
from pathlib import Path


def replace_file(path: Path, content: bytes) -> None:
    """After a kill or a full disk, the file has its old content or the new."""
    if is_stream(path):
        with path.open("ab") as stream:
            stream.write(content)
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


def is_stream(path: Path) -> bool:
    """A pipe, a terminal, /dev/null, or a descriptor such as /dev/stdout, which may lead to a log that must be kept."""
    is_descriptor = re.fullmatch(r"/dev/(stdout|stderr)|/(dev|proc/\w+)/fd/\d+", str(path.absolute()))
    return bool(is_descriptor) or path.is_fifo() or path.is_char_device()
