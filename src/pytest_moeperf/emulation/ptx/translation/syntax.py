"""Reading the text of one kernel into statements, with every name resolved."""

import math
import re
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import PurePath
from typing import NamedTuple

from ....core.errors import NotEmulated
from .literals import number, with_floats_as_bits
from .rewriting import SPARE_PREDICATE, rewritten

MOST_THREADS = 1024
_PART = re.compile(r"\s*(?:([{}])|([$\w]+):(?!:)|\.loc\s(.*)|([^;]+);)")
_INLINE_ASSEMBLY = re.compile(r"// begin inline asm.*?// end inline asm", re.DOTALL)
_STATEMENT = re.compile(r"(?:@(!?)([%$\w]+)\s+)?([\w.:]+)\s*(.*)", re.DOTALL)
_OPERAND = re.compile(r"\[\s*([%$\w]+)([^\],]*)|\{([^}]*)\}|([^\s,\]][^,]*)")
_CALL_PARAMETER = re.compile(r"\[\s*([%$\w]+)\s*(?:\+\s*0\s*)?\]")
_VARIABLE = re.compile(
    r"(?P<extern>\.extern\s+)?\.(?P<space>shared|local|param|global|const)\s+(?:\.align\s+(?P<align>\d+)\s+)?"
    r"\.[a-z]+(?P<bits>\d+)\s+(?:\.ptr\s*(?:\.\w+\s*)?\.align\s+\d+\s+)?(?P<name>[$\w]+)(?P<counts>(?:\[\d*\])*)"
    r"(?:\s*=\s*\{?(?P<values>[^;}]*))?"
)


class Register(NamedTuple):
    scope: int
    name: str
    bits: int
    is_predicate: bool = False


class Symbol(NamedTuple):
    """A variable, a special register, a label, or `_` for a result that is not wanted."""

    name: str


Value = Register | Symbol | int


class Operand(NamedTuple):
    values: tuple[Value, ...]
    """A vector has several. An address has a base and an offset."""
    is_address: bool = False


class SourceLine(NamedTuple):
    path: str
    number: int

    def __str__(self) -> str:
        return f"{PurePath(self.path).name}:{self.number}"


class Statement(NamedTuple):
    opcode: str
    operands: tuple[Operand, ...]
    guard: Value | None
    guard_is_negated: bool
    target: int | None
    """For a branch, the number of the statement that it goes to."""
    lines: tuple[SourceLine, ...]
    """Where the compiler says that it comes from, and then where that was inlined."""


@dataclass(frozen=True)
class Variable:
    space: str
    name: str
    size: int
    alignment: int
    is_extern: bool
    content: bytes


@dataclass
class Entry:
    name: str
    most_threads: int
    required_block: tuple[int, ...] | None
    statements: list[Statement] = field(default_factory=list)
    variables: list[Variable] = field(default_factory=list)
    """The parameters come first, in their order."""


def read_entry(ptx: str, name: str | None = None) -> Entry:
    """The kernel with this name, or else the first."""
    files = dict(re.findall(r'\.file\s+(\d+)\s+"([^"]*)"', ptx))
    # LLVM numbers the lines of inline assembly as if they were the next lines of the source.
    ptx = _INLINE_ASSEMBLY.sub(lambda block: re.sub(r"\.loc\s.*", "", block[0]), ptx)
    ptx = re.sub(r"//.*", "", ptx)
    head = re.search(rf"\.entry\s+({re.escape(name) if name else '[$A-Za-z0-9_]+'})\s*\(([^)]*)\)([^{{]*)", ptx)
    if head is None:
        raise NotEmulated(f"the PTX has no kernel {name or 'at all'}")
    name, parameters, directives = head.groups()
    if math.prod(_sizes("reqnctapercluster", directives) or ()) > 1:
        raise NotEmulated("the emulator does not know clusters of blocks")
    # A shared array at the top of the file takes room only in the kernels that name it.
    words = set(re.findall(r"[$\w]+", ptx[head.end() :].partition(".entry")[0]))
    outer = [variable for variable in module_variables(ptx) if variable.space != "shared" or variable.name in words]
    variables = [*_variables(parameters), *outer]
    most_threads = min(math.prod(_sizes("maxntid", directives) or [MOST_THREADS]), MOST_THREADS)
    entry = Entry(name, most_threads, _sizes("reqntid", directives), variables=variables)
    _Body(entry, files).read(ptx, head.end())
    return entry


def module_variables(ptx: str) -> list[Variable]:
    texts = re.findall(r"^(?:\.visible |\.weak )?((?:\.extern )?\.(?:shared|global|const)\b[^;]*)", ptx, re.MULTILINE)
    return [variable for text in texts for variable in _variables(text)]


def _product(text: str) -> int:
    return math.prod(map(int, re.findall(r"\d+", text)))


def _sizes(directive: str, text: str) -> tuple[int, ...] | None:
    """Those that a directive leaves out are 1."""
    match = re.search(rf"\.{directive}([\d\s,]+)", text)
    return (*map(int, match[1].split(",")), 1, 1)[:3] if match else None


def _variables(text: str) -> Iterator[Variable]:
    for match in _VARIABLE.finditer(text):
        width = int(match["bits"]) // 8
        values = [number(value.strip()) for value in (match["values"] or "0").split(",")]
        # One that starts as another's address is left out, and so is unknown to whatever uses it.
        if None not in values:
            content = b"".join(((value or 0) % 256**width).to_bytes(width, "little") for value in values)
            size, alignment = width * _product(match["counts"]), int(match["align"] or width)
            yield Variable(match["space"], match["name"], size, alignment, bool(match["extern"]), content)


class _Body:
    """Braces open a scope, in which inline assembly declares registers and labels whose names are used again."""

    def __init__(self, entry: Entry, files: dict[str, str]) -> None:
        self._entry, self._files = entry, files
        self._scopes: list[int] = []
        self._declared: dict[tuple[int, str], str] = {}
        self._call_parameters: set[tuple[int, str]] = set()
        self._values: dict[tuple[int, str], Value] = {}
        self._labels: dict[tuple[int, str], int] = {}
        self._branches: dict[int, list[tuple[int, str]]] = {}
        self._branch_tables: dict[str, list[str]] = {}

    def read(self, ptx: str, start: int) -> None:
        statements, lines, last_label = self._entry.statements, tuple[SourceLine, ...](), ""
        for part in _PART.finditer(ptx, start):
            brace, label, new_location, text = part.groups()
            if brace == "{":
                self._scopes.insert(0, part.start())
                self._declared[self._scopes[0], SPARE_PREDICATE] = "pred"
            elif brace:
                del self._scopes[0]
                if not self._scopes:
                    break
            elif label:
                self._labels[self._scopes[0], label], last_label = len(statements), label
            elif new_location:
                places = re.findall(r"(?:^|inlined_at)\s*(\d+)\s+(\d+)", new_location)
                lines = tuple(SourceLine(self._files.get(file, "?"), int(line)) for file, line in places)
            elif text.startswith(".branchtargets"):
                self._branch_tables[last_label] = text.replace(",", " ").split()[1:]
            elif text.startswith("."):
                self._declare(text)
            else:
                self._add(text, lines)
        for place, names in self._branches.items():
            target = next(self._labels[name] for name in names if name in self._labels)
            statements[place] = statements[place]._replace(target=target)

    def _add(self, text: str, lines: tuple[SourceLine, ...]) -> None:
        match = _STATEMENT.match(text)
        if match is None:
            raise NotEmulated(f"the emulator cannot read the statement `{text}`")
        negation, guard, opcode, operands = match.groups()
        if simpler := rewritten(opcode, operands, self._branch_tables):
            if guard and opcode.startswith("brx"):
                raise NotEmulated(f"the emulator does not know a guard on `{opcode}`")
            for statement in simpler:
                self._add(f"@{negation}{guard} {statement}" if guard else statement, lines)
            return
        if opcode.startswith("bra"):
            self._branches[len(self._entry.statements)] = [(scope, operands.strip()) for scope in self._scopes]
            operands = ""
        elif opcode.startswith(("ld.param.", "st.param.")) and self._is_call_parameter(operands):
            opcode, operands = f"mov.{opcode.rpartition('.')[2]}", _CALL_PARAMETER.sub(r"\1", operands)
        read = self._operands(with_floats_as_bits(operands, opcode))
        guarded = self._value(guard) if guard else None
        self._entry.statements.append(Statement(opcode, read, guarded, bool(negation), None, lines))

    def _is_call_parameter(self, operands: str) -> bool:
        address = _CALL_PARAMETER.search(operands)
        return address is not None and any((scope, address[1]) in self._call_parameters for scope in self._scopes)

    def _declare(self, text: str) -> None:
        # A scalar that is passed to a function, or returned by it, is kept in a register.
        if match := re.fullmatch(r"\.(?:reg|param)\s*\.(?!align)(\w+)\s+([^\[]*)", text):
            for name in match[2].split(","):
                self._declared[self._scopes[0], re.sub(r"<\d+>", "<>", name.strip())] = match[1]
                if text.startswith(".param"):
                    self._call_parameters.add((self._scopes[0], name.strip()))
        else:
            self._entry.variables += [variable for variable in _variables(text) if variable.space != "param"]

    def _operands(self, text: str) -> tuple[Operand, ...]:
        operands = []
        for base, offset, vector, plain in _OPERAND.findall(text):
            words = [base, "0" + offset] if base else re.split("[,|]", vector or plain)
            operands.append(Operand(tuple(self._value(word.strip()) for word in words), is_address=bool(base)))
        return tuple(operands)

    def _value(self, word: str) -> Value:
        if (key := (self._scopes[0], word)) not in self._values:
            self._values[key] = self._resolved(word)
        return self._values[key]

    def _resolved(self, word: str) -> Value:
        for scope in self._scopes:
            for name in (word, word.rstrip("0123456789") + "<>"):
                if kind := self._declared.get((scope, name)):
                    return Register(scope, word, 128 if "128" in kind else 64 if "64" in kind else 32, kind == "pred")
        value = number(word)
        return Symbol(word) if value is None else value
