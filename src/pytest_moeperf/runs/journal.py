"""Writing a run so that the file on disk is whole at every moment."""

import json
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import msgspec

from ..core.files import replace_file
from ..core.locks import locked
from .saved import Selection, Status
from .storage import numbered_files


def json_text(document: object) -> str:
    """A test's parameters may be anything, such as functions. pytest-benchmark saves those in the same way."""
    return json.dumps(document, default=lambda value: f"UNSERIALIZABLE[{value!r}]")


def save_numbered(folder: Path, name: str, content: bytes) -> Path:
    """Save under the next free number. A lock keeps two runs that go on at once from taking the same one."""
    storage = folder.parent
    with locked(storage / ".moeperf.lock"):
        last = max((number for number, _ in numbered_files(storage)), default=0)
        path = folder / f"{last + 1:04}_{name}.json"
        replace_file(path, content)
    return path


@dataclass
class Destination:
    """A file that is rewritten whole as a run grows. With a `name`, the path is a folder of numbered runs."""

    path: Path
    name: str | None = None
    problem: str | None = None

    def write(self, content: bytes, last: bool) -> None:
        try:
            if self.name:
                self.path, self.name = save_numbered(self.path, self.name, content), None
            elif last or self.path.is_file() or not self.path.exists():
                replace_file(self.path, content)
            self.problem = None
        except OSError as error:
            kept = "; it holds the earlier rows, marked incomplete" if self.path.is_file() else ""
            self.problem = f"cannot write {self.path}: {error.strerror}{kept}"


class Journal:
    """One run, which is saved again after each result."""

    def __init__(self, destinations: list[Destination], selection: Selection, interleaved: bool = False) -> None:
        self._destinations = destinations
        self.status = Status(complete=False, ab_side=interleaved, selection=selection)

    def write(self, document: Callable[[], dict[str, Any]], last: bool = False) -> None:
        """`document` gives the run in pytest-benchmark's form, and is called only if there is somewhere to save it."""
        if not self._destinations:
            return
        run = document()
        if run["benchmarks"] or self.status.failed or self.status.counted:
            status = msgspec.to_builtins(self.status)
            content = json_text({**run, "moeperf": status})
            for destination in self._destinations:
                destination.write(content.encode(), last)

    def problems(self) -> list[str]:
        return [destination.problem for destination in self._destinations if destination.problem]

    def saved(self) -> list[Path]:
        written = [destination for destination in self._destinations if not (destination.name or destination.problem)]
        return [destination.path for destination in written if destination.path.exists()]
