"""Finding saved runs by number, file or git ref."""

import os
from collections.abc import Callable, Iterable
from functools import cached_property
from pathlib import Path

from ..builds.git import commit_of, unknown_ref
from ..core.errors import BadInput
from .saved import Run, read_run

DEFAULT_FOLDER = ".benchmarks"
# So many runs show a machine's noise well enough, and are still quick to read.
LATEST = 40


def numbered_files(folder: Path) -> list[tuple[int, Path]]:
    """pytest-benchmark keeps NNNN_name.json in a folder for each platform."""
    files = [*folder.glob("*_*.json"), *folder.glob("*/*_*.json")]
    return sorted((int(number), file) for file in files if (number := file.name.partition("_")[0]).isdecimal())


class Storage:
    def __init__(self, folder: str | Path | None, warn: Callable[[str], None]) -> None:
        self.folder = Path(str(folder or DEFAULT_FOLDER).removeprefix("file://"))
        self._warn = warn

    @cached_property
    def runs(self) -> list[Run]:
        return self.readable(file for _, file in numbered_files(self.folder))

    def latest(self) -> list[Run]:
        """The newest runs that can be read, which show how noisy the machine is."""
        return Storage(self.folder, lambda _: None).readable(file for _, file in numbered_files(self.folder)[-LATEST:])

    def find(self, spec: str) -> list[Run]:
        """A file, a folder of them, a run's number, every clean run of a git ref, or several of these with commas."""
        if os.path.isfile(spec):  # noqa: PTH113, since Path raises on a name that is too long
            return [read_run(Path(spec))]
        if "," in spec:
            return list({run.path: run for part in spec.split(",") for run in self.find(part.strip())}.values())
        numbered = [file for number, file in numbered_files(self.folder) if str(number) == spec.lstrip("0")]
        if len(numbered) > 1:
            raise BadInput(f"several runs have the number {spec}; give one of {', '.join(map(str, numbered))}")
        if numbered:
            return [read_run(numbered[0])]
        if commit := commit_of(spec):
            return self._of_commit(spec, commit)
        if os.path.isdir(spec) and (runs := self.readable(sorted(Path(spec).rglob("*.json")))):  # noqa: PTH112
            return runs
        raise unknown_ref(f"{spec!r} is not a saved run's file, the number of one in {self.folder}, or a git ref")

    def files_for(self, spec: str) -> list[Path]:
        """All that a comparison with this baseline may read, even if a part of it is mistyped."""
        named = [Path(part) for part in {spec, *map(str.strip, spec.split(","))} if part]
        in_folders = [file for path in named if os.path.isdir(path) for file in path.rglob("*.json")]  # noqa: PTH112
        return [*named, *in_folders, *(file for _, file in numbered_files(self.folder))]

    def baseline(self, spec: str) -> list[Run]:
        """Without the runs that failed a regression check, whose retry would then pass. If all did, the first stays."""
        runs = self.find(spec)
        kept = [run for run in runs if not run.status.gate_failed] or [min(runs, key=lambda run: run.saved)]
        if failed := [run.label for run in runs if run not in kept]:
            self._warn(f"left out of the baseline for having failed a regression check: {', '.join(failed)}")
        return kept

    def _of_commit(self, ref: str, commit: str) -> list[Run]:
        runs = [run for run in self.runs if run.commit.id == commit]
        if clean := [run for run in runs if not run.commit.dirty]:
            newest = max(clean, key=lambda run: run.saved)
            if others := [run.label for run in clean if run.machine != newest.machine]:
                self._warn(f"left out of {ref}, since its latest run is from other hardware: {', '.join(others)}")
            return [run for run in clean if run.machine == newest.machine]
        if runs:
            numbers = ", ".join(run.label for run in runs)
            raise BadInput(f"the runs of {ref} had uncommitted changes; name one by its number: {numbers}")
        raise BadInput(f"{self.folder} has no run of {ref} ({commit[:8]}); save one with --benchmark-autosave")

    def readable(self, files: Iterable[Path]) -> list[Run]:
        runs = []
        for file in files:
            try:
                runs.append(read_run(file))
            except BadInput as error:
                self._warn(f"left out: {error}")
        return runs
