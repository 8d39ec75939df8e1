"""Checks on the registers that `wgmma` and `tcgen05.ld` keep using after they were issued.

Each such register has its state in the bytes before it, and in_flight.c looks there before any other access.
"""

from collections.abc import Callable, Iterator
from itertools import accumulate

from .syntax import Operand, Register, Statement, Value

# This holds a `RegisterState` of matrix.h, and keeps the register aligned for vector instructions.
STATE_BYTES = 32


def watched_registers(statements: list[Statement]) -> set[Value]:
    """A move only renames a value, as ptxas sees it, so a copy of such a register is watched too."""
    watched = {register for statement in statements for register in _held_by(statement)}
    copies: dict[Value, list[Value]] = {}
    for statement in filter(_is_move, statements):
        for source in statement.operands[1].values:
            copies.setdefault(source, []).extend(_registers(statement.operands[:1]))
    unvisited = list(watched)
    while unvisited:
        fresh = set(copies.get(unvisited.pop(), ())) - watched
        watched |= fresh
        unvisited += fresh
    return watched


def with_checks(
    statements: list[Statement], watched: set[Value], writes_first: Callable[[Statement], bool]
) -> tuple[list[Statement], list[int]]:
    """The statements, each after its checks, and for each of them the number of the statement that it belongs to."""
    groups = [[*_checks(statement, watched, writes_first), statement] for statement in statements]
    starts = list(accumulate(map(len, groups), initial=0))
    checked = [
        statement if statement.target is None else statement._replace(target=starts[statement.target])
        for group in groups
        for statement in group
    ]
    return checked, [number for number, group in enumerate(groups) for _ in group]


def _checks(
    statement: Statement, watched: set[Value], writes_first: Callable[[Statement], bool]
) -> Iterator[Statement]:
    def check(access: str, *operands: list[Value]) -> Statement:
        return statement._replace(opcode=f"check.{access}", operands=tuple(Operand(tuple(v)) for v in operands))

    def watched_in(operands: tuple[Operand, ...]) -> list[Value]:
        return [register for register in _registers(operands) if register in watched]

    if statement.opcode.startswith("wgmma.") or not watched_in(statement.operands):
        return
    results = 1 if writes_first(statement) else 0
    written, read = watched_in(statement.operands[:results]), watched_in(statement.operands[results:])
    if _is_move(statement) and read:
        yield from (check("move", [register], read) for register in written)
    else:
        yield from (check("read", [register]) for register in read)
        yield from (check("write", [register]) for register in written)


def _held_by(statement: Statement) -> list[Value]:
    if statement.opcode.startswith("wgmma.mma_async"):
        a_is_in_registers = len(statement.operands[1].values) > 1
        return _registers(statement.operands[: 2 if a_is_in_registers else 1])
    return _registers(statement.operands[:1]) if statement.opcode.startswith("tcgen05.ld") else []


def _is_move(statement: Statement) -> bool:
    return statement.opcode.startswith("mov.")


def _registers(operands: tuple[Operand, ...]) -> list[Value]:
    values = (value for operand in operands for value in operand.values if isinstance(value, Register))
    return list(dict.fromkeys(values))
