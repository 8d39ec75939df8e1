"""The files that a command writes. They are checked before any work."""

import json
import os
import tempfile
from argparse import ArgumentParser, Namespace
from dataclasses import asdict
from pathlib import Path
from typing import Any

from ..core.errors import BadInput
from ..core.files import replace_file
from ..core.output_kinds import REPORT, RESULT, RUN
from ..core.outputs import Output, claim, paths_named
from ..core.report import Report


def output_file(text: str) -> Path:
    path = Path(text)
    if path.is_dir():
        raise BadInput(f"it takes a file, and {text} is a folder")
    if Path(os.path.realpath(path)).is_symlink():
        raise BadInput(f"{text} is a symbolic link that leads in a circle")
    if not path.exists() or path.is_file():
        folder = next(filter(Path.exists, path.resolve().parents))
        if not folder.is_dir():
            raise BadInput(f"{text} cannot be written, since {folder} is a file")
        try:
            tempfile.NamedTemporaryFile(dir=folder).close()
        except OSError as error:
            raise BadInput(f"{text} cannot be written in {folder}: {error.strerror}") from error
    return path


def claim_outputs(options: Namespace) -> None:
    """A command's outputs are `json`, and `output`, which is a report unless the command sets `output_kind`."""
    # pytest sees its arguments only later, and by then the command may have failed and left an old run.
    parser = ArgumentParser(add_help=False, allow_abbrev=False)
    parser.add_argument("--benchmark-json", type=Path, nargs="?")
    for_pytest, other_arguments = parser.parse_known_args(options.pytest_arguments)
    values = vars(options) | {"command": None, "pytest_arguments": other_arguments}
    named = [
        ("--json", values.pop("json", None), RESULT),
        ("--output", values.pop("output", None), getattr(options, "output_kind", REPORT)),
        ("--benchmark-json", for_pytest.benchmark_json, RUN),
    ]
    # The --json of `model` is a switch.
    outputs = [Output(option, path, kind) for option, path, kind in named if isinstance(path, Path)]
    claim(outputs, paths_named(values.values()))


def write_json(document: object, path: Path | None) -> None:
    if path:
        replace_file(path, f"{json.dumps(document, indent=2)}\n".encode())


def document_of(report: Report[Any]) -> dict[str, object]:
    """The JSON of a report whose result is a dataclass."""
    ending = {"broken": report.broken, "interrupted": report.interrupted, "exit_status": report.exit_status}
    return {**asdict(report.result), "notes": report.remarks(), **ending}


def deliver(report: Report[Any], text: str, options: Namespace) -> int:
    """How a command ends: it prints its tables, writes the file of --json, and returns the exit status."""
    print(text.removesuffix("\n"), flush=True)
    write_json(document_of(report), options.json)
    return report.exit_status
