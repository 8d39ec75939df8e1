"""Known faults of kernel releases, kept as data."""

import ast
import math
import tomllib
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from fnmatch import fnmatchcase
from functools import lru_cache
from pathlib import Path

from packaging.specifiers import InvalidSpecifier, SpecifierSet
from packaging.version import InvalidVersion
from simpleeval import EvalWithCompoundTypes, InvalidExpression

from ..core.errors import BadInput, FailureKind, one_of
from ..models.router import Router
from ..ops import Case
from ..ops.case import marker_fields
from ..ops.forward import LayerDescription
from ..ops.inputs import busiest_expert

BUILT_IN = Path(__file__).with_name("known_faults.toml")
FUNCTIONS = {"gcd": math.gcd, "min": min, "max": max}
KEYS = ("kernel", "versions", "when", "sometimes", "kind", "description")
# A library that does not load, and a machine that kills a worker, are no faults of a case.
KINDS = [kind for kind in FailureKind if kind not in (FailureKind.UNUSABLE, FailureKind.MACHINE)]


@dataclass(frozen=True)
class KnownFault:
    kernels: tuple[str, ...]
    versions: SpecifierSet
    when: str
    description: str
    source: Path
    kinds: frozenset[FailureKind]
    """It excuses only failures of these kinds."""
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
        condition = f"{self.when} or {self.sometimes}" if possible else self.when
        try:
            return _holds(condition, case, build, pools)
        except (InvalidExpression, TypeError, ArithmeticError, LookupError) as error:
            raise BadInput(f"{self.source}: the condition of {self.description!r} fails on {case}: {error}") from error


# Each test asks both before and after it runs.
@lru_cache(maxsize=256)
def _holds(condition: str, case: Case, build: str, pools: int) -> bool:
    given = {"build": build, "pools": pools, "clamps": case.description.clamps, **vars(case.description)}
    given |= vars(case.router or Router())

    def value_of(name: ast.Name) -> object:
        if name.id == "busiest":
            return busiest_expert(case)
        return given[name.id] if name.id in given else getattr(case, name.id, None)

    return bool(EvalWithCompoundTypes(functions=dict(FUNCTIONS), names=value_of).eval(condition))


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
    if unknown := entry.keys() - set(KEYS):
        raise BadInput(f"unknown key {min(unknown)!r}; the keys are {', '.join(KEYS)}")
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
        _kinds(entry.get("kind") or FailureKind.WRONG_RESULT),
        _checked("sometimes", sometimes),
    )


def _kinds(given: object) -> frozenset[FailureKind]:
    names = given if isinstance(given, list) else [given]
    return frozenset(FailureKind(one_of("kind", str(name), KINDS)) for name in names)


def _checked(key: str, condition: str) -> str:
    """A typing mistake is reported when the file is read, since no case may ever reach that part of the condition."""
    # The brackets let a condition span lines.
    expression = f"({condition}\n)"
    try:
        nodes = list(ast.walk(tree := ast.parse(expression, mode="eval")))
    except SyntaxError as error:
        raise BadInput(f"{key} = {condition!r} is not an expression: {error.msg}") from error
    if any(isinstance(node, ast.Attribute) for node in nodes):
        raise BadInput(f"{key} = {condition!r} may only use comparisons, arithmetic, and, or, not, gcd, min and max")
    if constant := next(_always_true(tree.body), None):
        raise BadInput(f"in {key}, {ast.unparse(constant)} is always true; join whole comparisons with `and` or `or`")
    names = [name for name in marker_fields() if name not in ("model", "router")]
    names += [
        "seed",
        "experts",
        "top_k",
        "hidden",
        "intermediate",
        "ep",
        "clamps",
        "build",
        "pools",
        "busiest",
        *FUNCTIONS,
    ]
    names += [*vars(LayerDescription()), *vars(Router())]
    if unknown := [node.id for node in nodes if isinstance(node, ast.Name) and node.id not in names]:
        raise BadInput(f"unknown name {unknown[0]!r} in {key}; the names are {', '.join(names)}")
    return expression


def _always_true(node: ast.expr) -> Iterator[ast.expr]:
    """Lists and values where a comparison belongs, as in `a == 1, b == 2` and in `a == 1 or 2`."""
    match node:
        case ast.BoolOp(values=parts):
            for part in parts:
                yield from _always_true(part)
        case ast.UnaryOp(op=ast.Not(), operand=part):
            yield from _always_true(part)
        case ast.Tuple() | ast.List() | ast.Set():
            yield node
        case ast.Constant(value=value) if value and value is not True:
            yield node
