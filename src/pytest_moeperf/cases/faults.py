"""Known faults of kernel releases, kept as data."""

import ast
import math
import tomllib
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, fields
from fnmatch import fnmatchcase
from pathlib import Path
from types import CodeType

from packaging.specifiers import InvalidSpecifier, SpecifierSet
from packaging.version import InvalidVersion

from ..errors import BadInput
from .case import Case

BUILT_IN = Path(__file__).with_name("known_faults.toml")
CASE_NAMES = (
    *(f.name for f in fields(Case) if f.name not in ("model", "held", "source")),
    *("experts", "top_k", "hidden", "intermediate"),
)
FUNCTIONS = {"gcd": math.gcd, "min": min, "max": max}
NAMES = (*CASE_NAMES, "build", "pools", "busiest", *FUNCTIONS)
_SYNTAX = (
    *(ast.Expression, ast.BoolOp, ast.UnaryOp, ast.BinOp, ast.Compare, ast.Name, ast.Constant, ast.Tuple, ast.List),
    *(
        ast.boolop,
        ast.unaryop,
        ast.cmpop,
        ast.Load,
        ast.Add,
        ast.Sub,
        ast.Mult,
        ast.Div,
        ast.FloorDiv,
        ast.Mod,
        ast.Call,
    ),
)


@dataclass(frozen=True)
class KnownFault:
    kernels: tuple[str, ...]
    versions: SpecifierSet
    when: CodeType = field(repr=False)
    description: str
    source: Path

    def covers(self, kernel: str, version: str) -> bool:
        try:
            return self.names(kernel) and (not self.versions or self.versions.contains(version, prereleases=True))
        except InvalidVersion:
            return False

    def names(self, kernel: str) -> bool:
        return any(fnmatchcase(kernel, pattern) for pattern in self.kernels)

    def holds_for(self, case: Case, build: str, pools: int, busiest: Callable[[], int]) -> bool:
        """`busiest` gives the most tokens that any one expert gets in a call."""
        facts = {name: getattr(case, name) for name in CASE_NAMES} | {"build": build, "pools": pools}
        if "busiest" in self.when.co_names:
            facts["busiest"] = busiest()
        try:
            return bool(eval(self.when, {"__builtins__": {}, **FUNCTIONS, **facts}))
        except (TypeError, ArithmeticError) as error:
            raise BadInput(f"{self.source}: the condition of {self.description!r} fails on {case}: {error}") from error


def read_faults(path: Path) -> list[KnownFault]:
    try:
        document = tomllib.loads(path.read_text(encoding="utf-8-sig"))
    except (OSError, ValueError) as error:
        raise BadInput(f"cannot read known faults from {path}: {error}") from error
    entries = document.pop("fault", [])
    if document or not isinstance(entries, list) or not all(isinstance(entry, dict) for entry in entries):
        raise BadInput(f"{path}: each entry must start with a [[fault]] line")
    faults = []
    for number, entry in enumerate(entries, 1):
        try:
            faults.append(_parse(entry, path))
        except BadInput as error:
            raise BadInput(f"{path}, fault {number}: {error}") from error
    return faults


def _parse(entry: Mapping[str, object], source: Path) -> KnownFault:
    if unknown := entry.keys() - {"kernel", "versions", "when", "description"}:
        raise BadInput(f"unknown key {min(unknown)!r}; the keys are kernel, versions, when and description")
    kernel, description = entry.get("kernel"), entry.get("description")
    versions, when = entry.get("versions", ""), entry.get("when", "True")
    kernels = kernel if isinstance(kernel, list) else [kernel]
    if not kernels or not all(isinstance(name, str) for name in kernels):
        raise BadInput("kernel must be a name or glob, or a list of them")
    if not (isinstance(description, str) and isinstance(versions, str) and isinstance(when, str)):
        raise BadInput("it needs a description; description, versions and when are strings")
    try:
        specifiers = SpecifierSet(versions)
    except InvalidSpecifier as error:
        raise BadInput(f'versions must be like "==0.7.2" or ">=0.6,<0.7", not {versions!r}') from error
    return KnownFault(tuple(map(str, kernels)), specifiers, _compile(when), description, source)


def _compile(condition: str) -> CodeType:
    try:
        tree = ast.parse(f"({condition}\n)", mode="eval")
    except SyntaxError as error:
        raise BadInput(f"when = {condition!r} is not an expression: {error.msg}") from error
    for node in ast.walk(tree):
        if not isinstance(node, _SYNTAX):
            raise BadInput(f"when = {condition!r} may only use comparisons, arithmetic, and, or, not, gcd, min and max")
        if isinstance(node, ast.Name) and node.id not in NAMES:
            raise BadInput(f"unknown name {node.id!r} in when; the names are {', '.join(NAMES)}")
    return compile(tree, "<when>", "eval")
