"""The files that a command writes. They are checked before any work, and an old result never passes for a new one."""

import json
import tempfile
from argparse import ArgumentParser
from collections.abc import Sequence
from pathlib import Path

from ..core.errors import BadInput
from ..core.files import is_among, replace_file


def output_file(text: str) -> Path:
    path = Path(text)
    if path.is_dir():
        raise BadInput(f"it takes a file, and {text} is a folder")
    if not path.exists() or path.is_file():
        folder = next(filter(Path.exists, path.resolve().parents))
        if not folder.is_dir():
            raise BadInput(f"{text} cannot be written, since {folder} is a file")
        try:
            tempfile.NamedTemporaryFile(dir=folder).close()
        except OSError as error:
            raise BadInput(f"{text} cannot be written in {folder}: {error.strerror}") from error
    return path


def old_results(arguments: Sequence[str]) -> list[Path]:
    """The JSON files to remove. They are found apart from the other arguments, since those may have a mistake."""
    parser = ArgumentParser(add_help=False, allow_abbrev=False)
    # An option without its value is for the full parser to refuse.
    for flags in (["--json"], ["--benchmark-json"], ["-o", "--output"]):
        parser.add_argument(*flags, type=Path, nargs="?")
    outputs, others = parser.parse_known_args([each for each in arguments if each != "--"])
    for path in filter(None, vars(outputs).values()):
        if is_among(path, others):
            raise BadInput(f"{path} is both an input and an output, and would be overwritten; name another output")
    return [*filter(None, (outputs.json, outputs.benchmark_json))]


def write_json(document: object, path: Path | None) -> None:
    if path:
        replace_file(path, f"{json.dumps(document, indent=2)}\n".encode())
