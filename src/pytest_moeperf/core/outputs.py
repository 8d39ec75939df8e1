"""We replace only files that we wrote. The commands and pytest put each output through here before any work."""

import os
from collections.abc import Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from .errors import BadInput
from .files import is_stream
from .output_kinds import Kind


@dataclass(frozen=True)
class Output:
    option: str
    path: Path
    kind: Kind


def claim(outputs: Sequence[Output], inputs: Sequence[Path], *, clear: bool = True) -> None:
    """Refuse the outputs that may not be replaced, and remove the earlier results that could pass for new ones."""
    refusals = []
    for output in outputs:
        if is_stream(output.path):
            continue
        if reason := _why_refused(output, outputs, inputs):
            refusals.append(f"{output.option}: {output.path} {reason}")
        elif clear and output.kind.is_cleared and output.path.exists():
            output.path.resolve().unlink()
    if refusals:
        raise BadInput("\n".join(refusals))


def paths_named(values: Iterable[object]) -> list[Path]:
    """What the values of options may name, by themselves or after a comma or an equals sign."""
    paths = []
    for value in values:
        if isinstance(value, list | tuple):
            paths += paths_named(value)
        elif isinstance(value, str | Path):
            parts = {str(value), *(part.strip() for part in str(value).replace("=", ",").split(","))}
            paths += [Path(os.path.expanduser(part)) for part in parts]  # noqa: PTH111, since Path raises on an unknown user
    return paths


def _why_refused(output: Output, outputs: Sequence[Output], inputs: Sequence[Path]) -> str | None:
    path = output.path
    for other in outputs:
        if other is not output and os.path.realpath(other.path) == os.path.realpath(path):
            return f"is also the file of {other.option}; name another output"
    if not path.exists():
        return None
    if not path.is_file():
        return "is not a regular file; name another output"
    if any(_is_same_file(path, source) for source in inputs):
        return "is both an input and an output, and would be overwritten; name another output"
    if path.stat().st_size and not output.kind.recognizes(path):
        return f"exists and is not an earlier {output.kind.name}; name another output, or remove it yourself"
    return None


def _is_same_file(path: Path, other: Path) -> bool:
    # Most values of options name no file, and some are not even valid as a path.
    with suppress(OSError, ValueError):
        return path.samefile(other)
    return False
