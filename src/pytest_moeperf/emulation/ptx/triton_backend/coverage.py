"""The lines of a Triton kernel that have run.

Its PTX alone cannot say. A branch on a constexpr that was not taken has no PTX, and neither has a line that the
optimizer folded away. So Triton's front end says which statements it compiles, and the PTX only decides the branches
that are taken at run time.
"""

import ast
import linecache
from collections.abc import Iterator
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any
from unittest.mock import patch

import numpy as np
from numpy.typing import NDArray
from triton._C.libtriton import ir
from triton.compiler import make_backend
from triton.compiler.code_generator import CodeGenerator

from ....core.source_lines import SourceLines
from ..coverage import statements_by_line
from ..kernel import PtxKernel
from ..translation.instructions.entry import Kind
from ..translation.program import Numbers

# These are the columns of `Program.table`.
KIND, GUARD, TARGET = 1, 3, 6
Place = tuple[int, int]
"""The line and the column of a statement in its function."""


@dataclass
class _Function:
    path: str
    tree: ast.FunctionDef
    offset: int
    """To add to a line of the tree, for that of the file."""
    compiled: set[Place] = field(default_factory=set)
    branches: set[Place] = field(default_factory=set)
    """Each `if` whose condition is known only at run time."""

    @property
    def is_generated(self) -> bool:
        """Its text was made at run time, so its line numbers are not those of its file."""
        return f"def {self.tree.name}" not in linecache.getline(self.path, self.offset + self.tree.lineno)

    def lines(self, first: ast.stmt, last: ast.AST) -> range:
        return range(self.offset + first.lineno, self.offset + getattr(last, "end_lineno", 0) + 1)

    def own_lines(self, statement: ast.stmt) -> range:
        """Without those of the statements inside it."""
        if isinstance(statement, ast.If | ast.While):
            return self.lines(statement, statement.test)
        if isinstance(statement, ast.With):
            return self.lines(statement, statement.items[-1].context_expr)
        return self.lines(statement, statement.iter if isinstance(statement, ast.For) else statement)


class TritonLines:
    """For one specialization of a kernel. This is its `PtxKernel.read_source_lines`."""

    def __init__(self, source: Any, metadata: Any) -> None:
        self._source, self._metadata = source, metadata

    def __call__(self, kernel: PtxKernel) -> Iterator[SourceLines]:
        if not self._functions:
            yield SourceLines(self._source.fn.fn.__code__.co_filename, frozenset(), frozenset())
        reached, by_line = _reached(kernel), statements_by_line(kernel)
        in_ptx = {line.path for line in by_line}
        # Triton's cache may hold the PTX of a copy of the file, which lay elsewhere.
        copies = in_ptx - {function.path for function in self._functions}
        for function in self._functions:
            if function.is_generated:
                yield SourceLines(function.tree.name, frozenset(), frozenset())
                continue
            paths = {function.path} if function.path in in_ptx else copies
            statements = [(line.number, numbers) for line, numbers in by_line.items() if line.path in paths]
            yield _Walk(function, statements, kernel.program.table[:, KIND], reached).lines()

    @cached_property
    def _functions(self) -> list[_Function]:
        try:
            return _compiled_functions(self._source, self._metadata)
        except Exception:
            # This leans on Triton's internals. Another release must cost only the lines, and never a verdict.
            return []


def _compiled_functions(source: Any, metadata: Any) -> list[_Function]:
    """The front end runs again, since a kernel from Triton's cache has not passed through it."""
    functions: dict[tuple[str, int], _Function] = {}
    visit, visit_branches = CodeGenerator.visit, CodeGenerator.visit_then_else_blocks

    def function_of(generator: Any) -> _Function:
        key = (generator.file_name, generator.begin_line)
        if key not in functions:
            functions[key] = _Function(generator.file_name, generator.jit_fn.parse().body[0], generator.begin_line)
        return functions[key]

    def note_statement(generator: Any, node: object) -> object:
        # Triton makes up a statement for each default value of a parameter.
        if isinstance(node, ast.stmt) and hasattr(node, "lineno"):
            function_of(generator).compiled.add(_place(node))
        return visit(generator, node)

    def note_branch(generator: Any, node: ast.If, *others: object) -> object:
        function_of(generator).branches.add(_place(node))
        return visit_branches(generator, node, *others)

    backend, context = make_backend(metadata.target), ir.context()
    options = backend.parse_options(metadata._asdict())
    ir.load_dialects(context)
    backend.load_dialects(context)
    with patch.multiple(CodeGenerator, visit=note_statement, visit_then_else_blocks=note_branch):
        helpers = backend.get_codegen_implementation(options)
        source.make_ir(metadata.target, options, helpers, backend.get_module_map(), context)
    return list(functions.values())


def _place(statement: ast.stmt) -> Place:
    return statement.lineno, statement.col_offset


def _reached(kernel: PtxKernel) -> NDArray[np.bool_]:
    """Whether a thread came to each statement. One that its mask switched off was not executed, but it was reached."""
    table = kernel.program.table
    starts = np.zeros(len(table) + 1, bool)
    starts[1:] = np.isin(table[:, KIND], (Kind.BRANCH, Kind.EXIT))
    starts[table[table[:, KIND] == Kind.BRANCH, TARGET]] = True
    basic_blocks = np.cumsum(starts[:-1])
    has_run = np.bincount(basic_blocks, kernel.executed) > 0
    could_tell = np.bincount(basic_blocks, table[:, GUARD] < 0) > 0
    reached: NDArray[np.bool_] = (has_run | ~could_tell)[basic_blocks]
    return reached


@dataclass
class _Walk:
    function: _Function
    statements: list[tuple[int, Numbers]]
    """Lines of the function's file, each with its statements in the PTX."""
    kinds: Numbers
    reached: NDArray[np.bool_]

    def lines(self) -> SourceLines:
        function, body = self.function, self.function.tree.body
        code = [node for top in body for node in ast.walk(top) if isinstance(node, ast.stmt) and _does_work(node)]
        ran = set() if self._was_skipped(body, needs_effects=True) else set(self._that_ran(body))
        every = {line for statement in code for line in function.own_lines(statement)}
        return SourceLines(function.path, frozenset(ran), frozenset(every - ran))

    def _that_ran(self, block: list[ast.stmt]) -> Iterator[int]:
        for position, statement in enumerate(block):
            if _place(statement) not in self.function.compiled:
                return
            yield from self.function.own_lines(statement)
            is_branch = _place(statement) in self.function.branches
            is_loop = isinstance(statement, ast.For | ast.While)
            for inner in (getattr(statement, "body", []), getattr(statement, "orelse", [])):
                if not ((is_branch or is_loop) and self._was_skipped(inner, needs_effects=is_loop)):
                    yield from self._that_ran(inner)
            may_return = is_branch and any(isinstance(node, ast.Return) for node in ast.walk(statement))
            if may_return and self._was_skipped(block[position + 1 :], needs_effects=True):
                return

    def _was_skipped(self, block: list[ast.stmt], needs_effects: bool) -> bool:
        """The compiler moves arithmetic in and out of a block, and leaves stores where they are, so those decide."""
        lines = self.function.lines(block[0], block[-1]) if block else range(0)
        own = [numbers for line, numbers in self.statements if line in lines]
        if not own:
            return False
        numbers = np.concatenate(own)
        effects = numbers[np.isin(self.kinds[numbers], (Kind.EFFECT, Kind.POLL, Kind.STORE))]
        if len(effects):
            return not self.reached[effects].any()
        return not needs_effects and not self.reached[numbers].any()


def _does_work(statement: ast.stmt) -> bool:
    """A branch that only refuses to compile is not meant to run."""
    if not isinstance(statement, ast.Expr):
        return not isinstance(statement, ast.Pass | ast.Assert)
    value = statement.value
    return isinstance(value, ast.Call) and not ast.unparse(value.func).endswith("static_assert")
