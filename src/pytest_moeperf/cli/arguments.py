"""The arguments that several commands have. None of this needs torch."""

import sys
from argparse import ArgumentParser, ArgumentTypeError, Namespace
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any, TypeVar

from ..core.errors import BadInput, parse_whole_number
from ..core.outcome import ALLOWABLE, Outcome, allowing
from ..core.text import printable
from ..core.units import parse_percent, parse_seconds
from ..measure.options import OPTIONS, SWITCHES, Given, Option, Values, flag
from .outputs import output_file

T = TypeVar("T")
A_MODEL = "a preset, a config.json, a model's folder, a GGUF file, a hub id or a shape"
SAVED_RUN = "a run's number, its file, a git ref, or several with commas"
PICTURE = "an .html page, or an .svg or .png of its charts"
# No server reads a longer prompt in one call.
MAX_PROMPT = 1 << 16


def checked(parse: Callable[[str], T]) -> Callable[[str], T]:
    def checked(text: str) -> T:
        try:
            return parse(text)
        except BadInput as error:
            raise ArgumentTypeError(error) from error

    return checked


def count_from(low: int, high: int) -> Callable[[str], int]:
    return checked(lambda text: parse_whole_number(text, low, high))


def add_options(parser: ArgumentParser, *options: Option[Any]) -> None:
    for option in options:
        add_option(parser, option)


def add_option(parser: ArgumentParser, option: Option[Any], explanation: str = "", *, short: bool = True) -> None:
    """One of pytest's options. It keeps pytest's spelling too, so that advice in a message holds for both.

    `short` is false where the command has another use for the spelling without `moe-`.
    """

    def valid(argument: str) -> str:
        for text in option.split([argument]):
            option.parse(text)
        return argument

    flags = [_short_flag(option), flag(option.name)] if short else [flag(option.name)]
    parser.add_argument(
        *flags,
        dest=option.name,
        action="append",
        type=checked(valid),
        metavar=option.metavar,
        help=explanation or option.help,
    )


def values_of(arguments: Namespace) -> Values:
    given = {}
    for option in OPTIONS:
        uses = getattr(arguments, option.name, None)
        if uses:
            given[option.name] = Given(option.split(uses), _short_flag(option), Path.cwd())
    return Values(given)


def _short_flag(option: Option[Any]) -> str:
    return flag(option.name.removeprefix("moe_"))


def add_json(parser: ArgumentParser) -> None:
    parser.add_argument("--json", type=checked(output_file), metavar="FILE", help="also write the JSON here")


def add_time(parser: ArgumentParser, seconds: int, what: str = "the budget") -> None:
    explanation = f"{what} (default: {seconds})"
    parser.add_argument("--time", type=checked(parse_seconds), default=seconds, metavar="SECONDS", help=explanation)


def add_percent(parser: ArgumentParser, name: str, default: float, what: str) -> None:
    explanation = f"{what} (default: {100 * default:g}%%)"
    parser.add_argument(name, type=checked(parse_percent), default=default, metavar="PERCENT", help=explanation)


def add_allowances(parser: ArgumentParser, outcomes: Iterable[Outcome] = ALLOWABLE) -> None:
    for outcome in outcomes:
        explanation = SWITCHES[f"moe_allow_{outcome}"]
        parser.add_argument(allowing(outcome), action="append_const", const=outcome, dest="allowed", help=explanation)
    parser.set_defaults(allowed=[])


def add_storage(parser: ArgumentParser) -> None:
    parser.add_argument("--storage", metavar="FOLDER", help="of the saved runs (default: .benchmarks)")


def warn(warning: str) -> None:
    print(f"moeperf: {printable(warning)}", file=sys.stderr)
