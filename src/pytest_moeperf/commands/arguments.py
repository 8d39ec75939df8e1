"""What the commands share in reading their arguments and giving their results."""

import argparse
import json
import sys
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import TYPE_CHECKING, TypeVar

from ..errors import BadInput, whole_number
from ..history.journal import replace_file

if TYPE_CHECKING:
    from ..kernels.spec import KernelSpec

T = TypeVar("T")


def checked(parse: Callable[[str], T]) -> Callable[[str], T]:
    def checked(text: str) -> T:
        try:
            return parse(text)
        except BadInput as error:
            raise argparse.ArgumentTypeError(error) from error

    return checked


def output_file(text: str) -> Path:
    if Path(text).is_dir():
        raise BadInput(f"it takes a file, and {text} is a folder")
    if blocking := next(filter(Path.is_file, Path(text).parents), None):
        raise BadInput(f"{text} cannot be written, since {blocking} is a file")
    return Path(text)


def number(low: int, high: int) -> Callable[[str], int]:
    return checked(
        lambda text: whole_number("it", int(text) if text.isdecimal() and len(text) < 30 else text, low, high)
    )


def chosen_kernels(options: argparse.Namespace) -> "list[KernelSpec]":
    from ..kernels.registry import select

    sys.path.append(str(Path.cwd()))
    return select([spec for specs in options.kernel for spec in specs.split(",")] or ["*"])


def print_result(blocks: Iterable[str], separator: str, document: object, options: argparse.Namespace) -> None:
    print(*blocks, sep=separator, flush=True)
    write_json(document, options)


def write_json(document: object, options: argparse.Namespace) -> None:
    if options.json:
        replace_file(options.json, f"{json.dumps(document, indent=2)}\n".encode())
