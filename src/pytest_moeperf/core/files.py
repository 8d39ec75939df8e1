"""Writing a file so that it is whole at every moment."""

import os
import re
import uuid
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path


def replace_file(path: Path, content: bytes) -> None:
    """After a kill or a full disk, the file has its old content or the new."""
    if _is_stream(path):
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


def remove_file(path: Path) -> None:
    if path.exists() and not _is_stream(path):
        path.resolve().unlink()


def _is_stream(path: Path) -> bool:
    """A pipe, a device, or an open descriptor such as /dev/stdout, which may lead to a log that must be kept."""
    is_descriptor = re.fullmatch(r"/dev/(stdout|stderr)|/(dev|proc/\w+)/fd/\d+", str(path.absolute()))
    return bool(is_descriptor) or (path.exists() and not path.is_file())


def is_among(path: Path, arguments: Iterable[str]) -> bool:
    """Whether one of a command's arguments names this very file, by itself or after a comma or an equals sign."""
    for text in (part for argument in arguments for part in (argument, *re.split("[,=]", argument))):
        with suppress(OSError, ValueError):
            if path.is_file() and path.samefile(text):
                return True
    return False
