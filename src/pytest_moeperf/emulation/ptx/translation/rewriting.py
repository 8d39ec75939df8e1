"""Statements that the table of instructions cannot describe, as simpler ones that it can."""

import re
from collections.abc import Mapping

# The reader of a kernel declares this predicate for us.
SPARE_PREDICATE = "%$spare"
# The value of these is not fixed at the launch.
_CHANGING_REGISTER = re.compile(r"(.*),\s*%(clock|clock64|globaltimer|globaltimer_lo|smid)\s*")
_CALL = re.compile(r"(?:\(\s*([^)]*)\)\s*,)?\s*([%$\w]+)\s*(?:,\s*\(([^)]*)\))?.*", re.DOTALL)


def rewritten(opcode: str, operands: str, branch_tables: Mapping[str, list[str]]) -> list[str] | None:
    """The statements that take this one's place, or None if it stays."""
    if opcode in ("brx.idx", "brx.idx.uni"):
        index, _, table = operands.partition(",")
        return _indexed_branch(index, branch_tables[table.strip()])
    if opcode in ("call", "call.uni") and (call := _CALL.fullmatch(operands)):
        result, function, arguments = call.groups()
        return [f"call.{function.lstrip('%_')} {', '.join(filter(None, (result, arguments)))}"]
    if reduction := re.fullmatch(r"bar(?:rier)?(?:\.cta)?\.red\.(popc|and|or)(?:\.aligned)?\.\w+", opcode):
        result, *barrier, vote = (operand.strip() for operand in operands.split(","))
        negation = ".not" if vote.startswith("!") else ""
        return [f"bar.vote{negation} {vote.lstrip('!')}, {', '.join(barrier)}", f"bar.result.{reduction[1]} {result}"]
    if opcode.startswith("mov.") and (reading := _CHANGING_REGISTER.fullmatch(operands)):
        return [f"read.{reading[2]}{opcode[3:]} {reading[1]}"]
    return None


def _indexed_branch(index: str, labels: list[str]) -> list[str]:
    statements = []
    for position, label in enumerate(labels):
        statements += [f"setp.eq.u32 {SPARE_PREDICATE}, {index}, {position}", f"@{SPARE_PREDICATE} bra {label}"]
    return [*statements, "brx.outside"]
