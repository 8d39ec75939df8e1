"""The rules that keep a new operation to one file. import-linter holds those about imports."""

import ast
import inspect
from pathlib import Path

import pytest

import pytest_moeperf
from pytest_moeperf.measure.handles import KernelHandle, ReferenceHandle
from pytest_moeperf.ops.case import OPERATIONS
from pytest_moeperf.plugin.benchmark_handle import BenchmarkHandle

PACKAGE = Path(pytest_moeperf.__file__).parent
MODULES = {path.relative_to(PACKAGE).as_posix(): ast.parse(path.read_text()) for path in PACKAGE.rglob("*.py")}
# These read or write JSON: saved runs, a model's config, and pytest-benchmark's records.
JSON_EDGE = ("runs/", "models/files.py", "plugin/bridge.py")
MAPPINGS = {"dict", "Dict", "defaultdict", "DefaultDict", "OrderedDict", "Mapping", "MutableMapping"}


def test_only_operations_and_adapters_name_an_operation():
    found = [
        f"{name}:{node.lineno}"
        for name, tree in MODULES.items()
        if not name.startswith(("ops/", "adapters/"))
        for node in ast.walk(tree)
        if isinstance(node, ast.Constant) and node.value in OPERATIONS
    ]
    # These words also name a checkpoint's tensors, a directive of PTX, and a field of a case.
    other_meanings = ("checkpoints/layout.py", "emulation/ptx/", "measure/dump.py", "measure/faults.py")
    assert [place for place in found if not place.startswith(other_meanings)] == []


def public_types(scope):
    """The annotations of what is public in a module or a class, and its type aliases."""
    for node in scope.body:
        if isinstance(node, ast.ClassDef) and not node.name.startswith("_"):
            yield from (*node.bases, *public_types(node))
        elif isinstance(node, ast.FunctionDef) and (node.name.endswith("__") or not node.name.startswith("_")):
            yield from (each.annotation for each in ast.walk(node.args) if isinstance(each, ast.arg))
            yield node.returns
        elif isinstance(node, ast.AnnAssign):
            yield node.value if last_name(node.annotation) == "TypeAlias" else node.annotation
        elif isinstance(node, ast.Assign) and isinstance(node.value, ast.Subscript | ast.BinOp | ast.Name):
            yield node.value


def last_name(node):
    return getattr(node, "id", None) or getattr(node, "attr", None)


def is_any(node):
    """Whether Any is one of these types, or part of a union among them."""
    if isinstance(node, ast.Tuple | ast.BinOp):
        return any(map(is_any, ast.iter_child_nodes(node)))
    return last_name(node) == "Any"


def is_loose(node):
    """Whether a type has a mapping in it that is bare, or whose keys or values are Any."""
    if isinstance(node, ast.Constant) and isinstance(node.value, str):
        try:
            return is_loose(ast.parse(node.value, mode="eval").body)
        except SyntaxError:
            return False
    if isinstance(node, ast.Subscript) and last_name(node.value) in MAPPINGS:
        return is_any(node.slice) or is_loose(node.slice)
    if isinstance(node, ast.Call | ast.Dict):
        return False
    return last_name(node) in MAPPINGS or any(map(is_loose, ast.iter_child_nodes(node)))


def loose_types(tree):
    return [node for node in public_types(tree) if node and is_loose(node)]


@pytest.mark.parametrize(
    ("source", "is_found"),
    [
        ("def f(a: dict[str, Any]): ...", True),
        ("def f(*, a: Mapping[int, typing.Any] | None): ...", True),
        ("def f() -> list[dict]: ...", True),
        ("def f() -> 'abc.MutableMapping[Any, int]': ...", True),
        ("class A:\n  field: dict[str, Any | None]", True),
        ("class A:\n  def __call__(self, a: Mapping): ...", True),
        ("class A(defaultdict[str, Any]): ...", True),
        ("Alias = dict[str, dict[str, Any]]", True),
        ("def f(a: dict[str, object], b: dict[int, list[Any]]) -> Mapping[str, int]: ...", False),
        ("def _private(a: dict): ...", False),
        ("TABLE = dict.fromkeys('ab') | dict(c=1)", False),
    ],
)
def test_every_spelling_of_an_untyped_dictionary_is_found(source, is_found):
    assert bool(loose_types(ast.parse(source))) == is_found


def test_no_untyped_dictionary_is_part_of_an_interface_but_at_the_json_edge():
    found = [
        f"{name}:{node.lineno}: {ast.unparse(node)}"
        for name, tree in MODULES.items()
        if not name.startswith(JSON_EDGE)
        for node in loose_types(tree)
    ]
    assert found == []


def test_every_public_function_has_a_docstring():
    values = [getattr(pytest_moeperf, name) for name in pytest_moeperf.__all__]
    for module in filter(inspect.ismodule, list(values)):
        values += [value for name, value in vars(module).items() if not name.startswith("_")]
    for handle in (KernelHandle, ReferenceHandle, BenchmarkHandle):
        members = [value for name, value in vars(handle).items() if name == "__call__" or not name.startswith("_")]
        values += [getattr(member, "fget", member) for member in members]
    ours = [value for value in values if callable(value) and value.__module__.startswith("pytest_moeperf")]
    assert len(ours) > 40
    assert [value.__qualname__ for value in ours if not value.__doc__] == []
