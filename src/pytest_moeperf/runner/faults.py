"""Known faults of kernel releases, kept as data."""

import ast
import math
import tomllib
from collections.abc import Mapping
from dataclasses import dataclass
from fnmatch import fnmatchcase
from pathlib import Path

from packaging.specifiers import InvalidSpecifier, SpecifierSet
from packaging.version import InvalidVersion
from simpleeval import EvalWithCompoundTypes, InvalidExpression

from ..errors import BadInput
from ..ops import Case
from ..ops.case import marker_fields
from ..ops.forward import LayerDescription
from ..ops.inputs import busiest_expert

BUILT_IN = Path(__file__).with_name("known_faults.toml")
FUNCTIONS = {"gcd": math.gcd, "min": min, "max": max}


@dataclass(frozen=True)
class KnownFault:
    kernels: tuple[str, ...]
    versions: SpecifierSet
    when: str
    description: str
    source: Path
    sometimes: str = "False"
    """The further cases in which the fault may show or not, depending on the values."""

    @property
    def built_in(self) -> bool:
        return self.source == BUILT_IN

    def covers(self, kernel: str, version: str) -> bool:
        try:
            return self.names(kernel) and (not self.versions or self.versions.contains(version, prereleases=True))
        except InvalidVersion:
            return False

    def names(self, kernel: str) -> bool:
        return any(fnmatchcase(kernel, pattern) for pattern in self.kernels)

    def holds_for(self, case: Case, build: str, pools: int, possible: bool = False) -> bool:
        def value_of(name: ast.Name) -> object:
            if name.id == "busiest":
                return busiest_expert(case)
            given = {"build": build, "pools": pools, **vars(case.description)}
            return given[name.id] if name.id in given else getattr(case, name.id, None)

        condition = f"{self.when} or {self.sometimes}" if possible else self.when
        try:
            return bool(EvalWithCompoundTypes(functions=dict(FUNCTIONS), names=value_of).eval(condition))
        except (InvalidExpression, TypeError, ArithmeticError, LookupError) as error:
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
    if unknown := entry.keys() - {"kernel", "versions", "when", "sometimes", "description"}:
        raise BadInput(f"unknown key {min(unknown)!r}; the keys are kernel, versions, when, sometimes and description")
    kernel, description = entry.get("kernel"), entry.get("description")
    versions, when, sometimes = entry.get("versions", ""), entry.get("when", "True"), entry.get("sometimes", "False")
    kernels = kernel if isinstance(kernel, list) else [kernel]
    if not kernels or not all(isinstance(name, str) for name in kernels):
        raise BadInput("kernel must be a name or glob, or a list of them")
    if not (isinstance(description, str) and isinstance(versions, str) and isinstance(when, str)):
        raise BadInput("it needs a description; description, versions and when are strings")
    if not isinstance(sometimes, str):
        raise BadInput('sometimes is a condition like when, such as "tokens < 8"')
    try:
        specifiers = SpecifierSet(versions)
    except InvalidSpecifier as error:
        raise BadInput(f'versions must be like "==0.7.2" or ">=0.6,<0.7", not {versions!r}') from error
    return KnownFault(
        tuple(map(str, kernels)),
        specifiers,
        _checked("when", when),
        description,
        source,
        _checked("sometimes", sometimes),
    )


def _checked(key: str, condition: str) -> str:
    """A typing mistake is reported when the file is read, since no case may ever reach that part of the condition."""
    # The brackets let a condition span lines.
    expression = f"({condition}\n)"
    try:
        nodes = list(ast.walk(ast.parse(expression, mode="eval")))
    except SyntaxError as error:
        raise BadInput(f"{key} = {condition!r} is not an expression: {error.msg}") from error
    if any(isinstance(node, ast.Attribute) for node in nodes):
        raise BadInput(f"{key} = {condition!r} may only use comparisons, arithmetic, and, or, not, gcd, min and max")
    names = [name for name in marker_fields() if name != "model"]
    names += ["seed", "experts", "top_k", "hidden", "intermediate", "build", "pools", "busiest", *FUNCTIONS]
    names += vars(LayerDescription())
    if unknown := [node.id for node in nodes if isinstance(node, ast.Name) and node.id not in names]:
        raise BadInput(f"unknown name {unknown[0]!r} in {key}; the names are {', '.join(names)}")
    return expression
