"""Laying out a kernel's variables and registers, and turning its statements into a table of forms."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from .forms import CONSTANT, DROPPED, Form, Shape, form_of, unknown_form
from .in_flight import STATE_BYTES, watched_registers, with_checks
from .instructions.entry import Kind
from .syntax import Entry, Operand, Register, SourceLine, Statement, Symbol, Value, Variable

LANES, FIRST_SHARED = 32, 1024
Numbers = NDArray[np.int64]
# Each is a function of the thread's number, the block's sizes and the grid's. The scheduler fills in the first three.
SPECIAL_REGISTERS: dict[str, Callable[[Numbers, tuple[int, ...], tuple[int, ...]], Numbers | int]] = {
    **dict.fromkeys(("%ctaid.x", "%ctaid.y", "%ctaid.z"), lambda thread, block, grid: 0),
    "%tid.x": lambda thread, block, grid: thread % block[0],
    "%tid.y": lambda thread, block, grid: thread // block[0] % block[1],
    "%tid.z": lambda thread, block, grid: thread // (block[0] * block[1]),
    "%ntid.x": lambda thread, block, grid: block[0],
    "%ntid.y": lambda thread, block, grid: block[1],
    "%ntid.z": lambda thread, block, grid: block[2],
    "%nctaid.x": lambda thread, block, grid: grid[0],
    "%nctaid.y": lambda thread, block, grid: grid[1],
    "%nctaid.z": lambda thread, block, grid: grid[2],
    "%laneid": lambda thread, block, grid: thread % LANES,
    "%lanemask_lt": lambda thread, block, grid: (1 << thread % LANES) - 1,
}
# A cluster is always one block.
CONSTANTS = {"WARP_SZ": LANES, "%cluster_ctarank": 0}


@dataclass(frozen=True)
class Program:
    name: str
    forms: list[Form]
    table: Numbers
    """A row for each statement, with the fields of `Instruction` in machine.h. The first is a place in `forms`."""
    operands: Numbers
    opcodes: list[str]
    descriptions: list[str]
    lines: list[tuple[SourceLine, ...]]
    parameters: list[tuple[int, int]]
    """The offset and the size of each."""
    sizes: dict[str, int]
    """The bytes in each space, and those of a warp's registers."""
    constants: list[tuple[Variable, list[int]]]
    """The variables in global memory, each with the operands that are to hold its address."""
    most_threads: int
    required_block: tuple[int, ...] | None


def translate(entry: Entry) -> Program:
    sizes, offsets = _layout(entry.variables)
    known: dict[str, Value] = {**CONSTANTS, **offsets, **{name: Register(0, name, 32) for name in SPECIAL_REGISTERS}}
    constants = {
        variable.name: (variable, list[int]()) for variable in entry.variables if variable.space in ("global", "const")
    }
    statements = [*map(_normalized, entry.statements), Statement("ret", (), None, False, None, ())]
    statements = [
        statement._replace(operands=tuple(_with(known, operand) for operand in statement.operands))
        for statement in statements
    ]
    descriptions = [_description(statement, constants) for statement in statements]
    watched = watched_registers(statements)
    statements, origins = with_checks(statements, watched, lambda statement: _form(statement, constants).writes_first)
    forms = [_form(statement, constants) for statement in statements]
    slots, sizes["registers"] = _allocate(statements, forms, watched)
    numbers = {form: number for number, form in enumerate(dict.fromkeys(forms))}
    table, operands = [], list[int]()
    for statement, form in zip(statements, forms, strict=True):
        guard, target = slots[statement.guard] if statement.guard else -1, statement.target or 0
        if form.kind == Kind.COLLECTIVE:
            members = -1 if form.members is None else statement.operands[form.members].values[0]
            target = members % 2**32 - 2**32 if isinstance(members, int) else slots[members]
        table.append((numbers[form], form.kind, form.role, guard, statement.guard_is_negated, len(operands), target))
        for value in _values(statement):
            if isinstance(value, Symbol) and value.name in constants:
                constants[value.name][1].append(len(operands))
            operands.append((value + 2**63) % 2**64 - 2**63 if isinstance(value, int) else slots.get(value, 0))
    parameters = [(offsets[variable.name], variable.size) for variable in entry.variables if variable.space == "param"]
    return Program(
        name=entry.name,
        forms=list(numbers),
        table=np.array(table, np.int64),
        operands=np.array(operands, np.int64),
        opcodes=[statement.opcode for statement in statements],
        descriptions=[descriptions[origin] for origin in origins],
        lines=[statement.lines for statement in statements],
        parameters=parameters,
        sizes=sizes,
        constants=list(constants.values()),
        most_threads=entry.most_threads,
        required_block=entry.required_block,
    )


def _layout(variables: list[Variable]) -> tuple[dict[str, int], dict[str, int]]:
    """The shared memory that a launch asks for comes after the fixed arrays, and all extern arrays start there."""
    sizes, offsets = {"shared": FIRST_SHARED, "local": 0, "param": 0}, {}
    ordered = sorted(variables, key=lambda variable: (1, -variable.alignment) if variable.is_extern else (0, 0))
    for variable in ordered:
        if variable.space in sizes:
            offsets[variable.name] = sizes[variable.space] + -sizes[variable.space] % variable.alignment
            sizes[variable.space] = offsets[variable.name] + (0 if variable.is_extern else variable.size)
    return sizes, offsets


def _normalized(statement: Statement) -> Statement:
    opcode, operands = statement.opcode, statement.operands
    if opcode.startswith("red."):
        dropped = Operand((Symbol("_"),) * len(operands[1].values))
        return statement._replace(opcode=f"atom{opcode[3:]}", operands=(dropped, *operands))
    # This only prepares a call that passes a structure, and that call is then refused by its name.
    return statement._replace(opcode="fence.cta", operands=()) if opcode.startswith("st.param") else statement


def _with(known: dict[str, Value], operand: Operand) -> Operand:
    if not any(type(value) is Symbol for value in operand.values):
        return operand
    return operand._replace(
        values=tuple(known.get(value.name, value) if type(value) is Symbol else value for value in operand.values)
    )


def _values(statement: Statement) -> Iterator[Value]:
    return (value for operand in statement.operands for value in operand.values)


def _unknown_names(statement: Statement, constants: dict[str, tuple[Variable, list[int]]]) -> list[str]:
    return [
        value.name
        for value in _values(statement)
        if type(value) is Symbol and value.name != "_" and value.name not in constants
    ]


def _form(statement: Statement, constants: dict[str, tuple[Variable, list[int]]]) -> Form:
    def width(value: Value) -> int:
        return value.bits if isinstance(value, Register) else DROPPED if value == ("_",) else CONSTANT

    def shape(operand: Operand) -> Shape:
        is_predicate = any(isinstance(value, Register) and value.is_predicate for value in operand.values)
        return Shape(tuple(map(width, operand.values)), operand.is_address, is_predicate)

    shapes = tuple(map(shape, statement.operands))
    return (None if _unknown_names(statement, constants) else form_of(statement.opcode, shapes)) or unknown_form()


def _description(statement: Statement, constants: dict[str, tuple[Variable, list[int]]]) -> str:
    text = " ".join([statement.opcode, *_unknown_names(statement, constants)[:1]])
    return f"`{text}` ({', inlined at '.join(map(str, statement.lines))})" if statement.lines else f"`{text}`"


def _allocate(statements: list[Statement], forms: list[Form], watched: set[Value]) -> tuple[dict[Value, int], int]:
    """The offset of each register, and the bytes of all. PTX has thousands, so the short-lived ones share their room.

    Those are the registers that are written and read within one stretch of code that no branch enters or leaves.
    """
    targets, stretch = {statement.target for statement in statements}, 0
    home: dict[Value, int | None] = {}
    last_use: dict[Value, int] = {}
    used = [
        [value for value in (statement.guard, *_values(statement)) if isinstance(value, Register)]
        for statement in statements
    ]
    for number, (statement, form) in enumerate(zip(statements, forms, strict=True)):
        stretch += number in targets
        written = statement.operands[0].values if form.writes_first and not statement.guard else ()
        for register in used[number]:
            is_born = register not in home and register.scope and register in written and register not in watched
            home[register] = stretch if is_born or home.get(register) == stretch else None
            last_use[register] = number
        stretch += statement.target is not None
    slots: dict[Value, int] = {Register(0, name, 32): 4 * LANES * n for n, name in enumerate(SPECIAL_REGISTERS)}
    size, free = 4 * LANES * len(slots), dict[int, list[int]]()
    for number, registers in enumerate(used):
        for register in registers:
            if register not in slots and home[register] is not None and free.get(register.bits):
                slots[register] = free[register.bits].pop()
            elif register not in slots:
                size += STATE_BYTES if register in watched else 0
                slots[register], size = size, size + register.bits // 8 * LANES
        for register in dict.fromkeys(registers):
            if home[register] is not None and last_use[register] == number:
                free.setdefault(register.bits, []).append(slots[register])
    return slots, size
