"""The arguments that several commands have, and the giving of a result. None of this needs torch."""

import sys
from argparse import ArgumentParser, ArgumentTypeError, Namespace
from collections.abc import Callable, Iterable
from typing import TypeVar

from ..core.errors import BadInput, parse_whole_number
from ..core.outcome import ALLOWABLE, Outcome, allowing
from ..core.text import printable
from ..core.units import parse_percent, parse_seconds
from .outputs import output_file, write_json

T = TypeVar("T")
# This is the status that a shell gives a program which Ctrl-C ended.
INTERRUPTED = 130
MODEL = "a preset, a config.json, a model's folder, a GGUF file, a hub id or a shape"
SAVED_RUN = "a run's number, its file, a git ref, or several with commas"
PICTURE = "an .html page, or an .svg or .png of its charts"
# No server reads a longer prompt in one call.
MAX_TOKENS = 1 << 16


def checked(parse: Callable[[str], T]) -> Callable[[str], T]:
    def checked(text: str) -> T:
        try:
            return parse(text)
        except BadInput as error:
            raise ArgumentTypeError(error) from error

    return checked


def count_from(low: int, high: int) -> Callable[[str], int]:
    return checked(lambda text: parse_whole_number(text, low, high))


def add_kernels(parser: ArgumentParser) -> None:
    explanation = "a name, a glob or module:Class; repeatable (default: all)"
    parser.add_argument("--kernel", "--moe-kernel", action="append", default=[], help=explanation)


def add_json(parser: ArgumentParser) -> None:
    parser.add_argument("--json", type=checked(output_file), metavar="FILE", help="also write the JSON here")


def add_time(parser: ArgumentParser, seconds: int, what: str = "the budget") -> None:
    explanation = f"{what} (default: {seconds})"
    parser.add_argument("--time", type=checked(parse_seconds), default=seconds, metavar="SECONDS", help=explanation)


def add_percent(parser: ArgumentParser, name: str, default: float, what: str) -> None:
    explanation = f"{what} (default: {100 * default:g}%%)"
    parser.add_argument(name, type=checked(parse_percent), default=default, metavar="PERCENT", help=explanation)


def add_allowances(parser: ArgumentParser, outcomes: Iterable[Outcome] = ALLOWABLE) -> None:
    for each in outcomes:
        explanation = f"pass although {ALLOWABLE[each]}"
        parser.add_argument(allowing(each), action="append_const", const=each, dest="allowed", help=explanation)
    parser.set_defaults(allowed=[])


def add_storage(parser: ArgumentParser) -> None:
    parser.add_argument("--storage", metavar="FOLDER", help="of the saved runs (default: .benchmarks)")


def warn(warning: str) -> None:
    print(f"moeperf: {printable(warning)}", file=sys.stderr)


def print_result(blocks: Iterable[str], separator: str, document: object, options: Namespace) -> None:
    print(*blocks, sep=separator, flush=True)
    write_json(document, options.json)
