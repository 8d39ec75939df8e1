"""The statements of a script, and the names of its variables."""

import ast
import builtins
import keyword
import re
from dataclasses import dataclass

from ...core.text import WIDTH

# The rest of the script has these names. measure/script/repro.py.j2 is its template.
RESERVED = {
    *("ctypes", "faulthandler", "mmap", "numpy", "sys", "torch", "Path", "SimpleNamespace", "load_file"),
    *("data", "placed", "bands", "problems", "BAND", "PAGE"),
    *("got", "expected", "difference", "error", "tolerance", "gain", "row", "nan_rows"),
}
# Real adapters make dozens of calls. With thousands, the kernel is the adapter's own loop.
MAX_STATEMENTS = 500


class NotRecordable(Exception):
    """The adapter does something that a script could not repeat."""


@dataclass(frozen=True)
class _Statement:
    target: str
    code: str
    has_effect: bool
    comment: str = ""


class Program:
    def __init__(self) -> None:
        self.taken = {*RESERVED, *keyword.kwlist, *vars(builtins)}
        self.used: set[str] = set()
        """The variables that the script needs, once `needed_for` has been asked."""
        self._declarations: list[_Statement] = []
        self._calls: list[_Statement] = []

    def new_name(self, hint: str) -> str:
        """In snake case, and with a number if it is taken."""
        words = re.sub(r"(?<=[a-z])(?=[A-Z])|(?<=[A-Z])(?=[A-Z][a-z])", "_", hint)
        stem = re.sub(r"[\W_]+", "_", words, flags=re.ASCII).strip("_").lower()
        name = stem = stem if stem.isidentifier() else "value"
        number = 1
        while name in self.taken:
            number += 1
            name = f"{stem}_{number}"
        self.taken.add(name)
        return name

    def declare(self, name: str, code: str, comment: str = "") -> None:
        """Declarations come before all the calls."""
        self._declarations.append(_Statement(name, code, has_effect=False, comment=comment))

    def add(self, code: str, target: str = "", has_effect: bool = True) -> None:
        if len(self._calls) == MAX_STATEMENTS:
            raise NotRecordable(f"it would have over {MAX_STATEMENTS} statements")
        self._calls.append(_Statement(target, code, has_effect))

    def needed_for(self, outputs: list[str]) -> tuple[list[str], list[str]]:
        """The declarations and the calls, without what neither has an effect nor leads to these expressions."""
        self.used = {name for output in outputs for name in _names_in(output)}
        calls = self._needed(self._calls)
        return self._needed(self._declarations), calls

    def _needed(self, statements: list[_Statement]) -> list[str]:
        lines = []
        for statement in reversed(statements):
            is_used = statement.target in self.used
            if is_used or statement.has_effect:
                line = f"{statement.target} = {statement.code}" if is_used else statement.code
                lines.append(f"{line}  # {statement.comment}" if statement.comment else _wrapped(line))
                self.used |= _names_in(statement.code)
        return lines[::-1]


def _wrapped(line: str) -> str:
    """A long call gets as many lines as its arguments need."""
    call = getattr(ast.parse(line).body[0], "value", None)
    if len(line) <= WIDTH or not isinstance(call, ast.Call) or not line.isascii():
        return line
    rows = [""]
    for argument in (*call.args, *call.keywords):
        code = f"{ast.get_source_segment(line, argument)},"
        if rows[-1] and len(f"    {rows[-1]} {code}") > WIDTH:
            rows.append("")
        rows[-1] = f"{rows[-1]} {code}".lstrip()
    return "\n    ".join([f"{line[: call.func.end_col_offset]}(", *rows]) + "\n)"


def _names_in(code: str) -> set[str]:
    return {node.id for node in ast.walk(ast.parse(code)) if isinstance(node, ast.Name)}
