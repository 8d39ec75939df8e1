"""The rules that keep a new operation to one file. import-linter holds those about imports."""

import ast
import sys
from pathlib import Path

import pytest_moeperf
from pytest_moeperf.ops.case import OPERATIONS

PACKAGE = Path(pytest_moeperf.__file__).parent
MODULES = {path.relative_to(PACKAGE).as_posix(): ast.parse(path.read_text()) for path in PACKAGE.rglob("*.py")}
# These read or write other programs' JSON.
JSON_EDGE = {"history/journal.py", "history/runs.py", "models/files.py", "plugin/bridge.py"}


def test_a_fifth_operation_takes_one_file(run, pytester, saved_rows):
    kernels = "--moe-kernel=toy_operation:Right,toy_operation:AlwaysFirst"
    result = run("--pyargs", "toy_operation", kernels, "--benchmark-max-time=0.01", "--benchmark-json=run.json")
    result.assert_outcomes(passed=3, failed=1)
    result.stdout.fnmatch_lines(["toy.always_first on shared_expert-bf16-e9k3h384i256-t8-x3: wrong result*"])
    result.stdout.fnmatch_lines(["kernel * which *", "toy.right * expert 3 *"])
    assert len({row["extra_info"]["workload"] for row in saved_rows()}) == 2
    assert pytester.run(sys.executable, "-m", "pytest_moeperf", "report", "run.json", "-o", "charts.svg").ret == 0


def test_only_operations_and_adapters_name_an_operation():
    found = [
        f"{name}:{node.lineno}"
        for name, tree in MODULES.items()
        if not name.startswith(("ops/", "kernels/")) or name in ("kernels/base.py", "kernels/registry.py")
        for node in ast.walk(tree)
        if isinstance(node, ast.Constant) and node.value in OPERATIONS
    ]
    # A checkpoint's tensors have a layer's number in their names.
    assert [place for place in found if not place.startswith("checkpoints/layout.py")] == []


def public_annotations(scope):
    for node in scope.body:
        if isinstance(node, ast.ClassDef) and not node.name.startswith("_"):
            yield from public_annotations(node)
        elif isinstance(node, ast.FunctionDef) and (node.name == "__init__" or not node.name.startswith("_")):
            yield from (node.args, node.returns)
        elif isinstance(node, ast.AnnAssign | ast.Assign):
            yield node


def test_no_untyped_dictionary_is_part_of_an_interface_but_at_the_json_edge():
    found = [
        f"{name}: {text}"
        for name, tree in MODULES.items()
        if name not in JSON_EDGE
        for node in filter(None, public_annotations(tree))
        if "[str, Any]" in (text := ast.unparse(node))
    ]
    assert found == []
