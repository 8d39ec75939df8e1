"""Small pieces of wording and layout that several tables and messages share."""

import shutil
import textwrap
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable, Sequence
from typing import TypeVar

Item = TypeVar("Item")
Key = TypeVar("Key", bound=Hashable)
# The tables need this much, and logs and most terminals have it.
WIDTH = 120


def counted(count: int, noun: str) -> str:
    return f"{count} {noun}" if count == 1 else f"{count} {noun}s"


def first_few(names: Sequence[str], most: int = 3) -> str:
    listed = ", ".join(names[:most])
    return f"{listed} and {len(names) - most} more" if len(names) > most else listed


def printable(text: str) -> str:
    """Names and messages come from files, and must not steer a terminal or break a line."""
    return "".join(character if character.isprintable() else " " for character in text)


def grouped(items: Iterable[Item], key: Callable[[Item], Key]) -> dict[Key, list[Item]]:
    groups = defaultdict(list)
    for item in items:
        groups[key(item)].append(item)
    return dict(groups)


def text_table(lines: Sequence[Sequence[object]], headings: Sequence[str], text_columns: int) -> str:
    # A worker imports this module too, and may have nothing but torch and numpy.
    from tabulate import tabulate

    alignment = ["left"] * text_columns + ["right"] * (len(headings) - text_columns)
    # As headings, tabulate would pad each of them by two more columns.
    rule, heading, *body = tabulate([headings, *lines], colalign=alignment, disable_numparse=True).splitlines()[:-1]
    return "\n".join([heading, rule, *body])


def table_width() -> int:
    return max(shutil.get_terminal_size().columns, WIDTH)


def wrapped(text: str, width: int, bullet: bool = False) -> str:
    first, rest = ("- ", "  ") if bullet else ("", "")
    return textwrap.fill(
        text, width, initial_indent=first, subsequent_indent=rest, break_long_words=False, break_on_hyphens=False
    )
