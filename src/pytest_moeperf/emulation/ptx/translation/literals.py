"""The numbers in the text of PTX."""

import ast
import operator
import re
import struct

_INTEGER = r"(?:0[xX][0-9a-fA-F]+|0[bB][01]+|0|[1-9]\d*)U?"
_FLOAT = re.compile(r"(?<![%$\w.])(?:0[fF][0-9a-fA-F]{8}|0[dD][0-9a-fA-F]{16}|-?\d+\.\d*(?:[eE][-+]?\d+)?)(?![\w.])")
_OPERATORS = {ast.Add: operator.add, ast.Sub: operator.sub, ast.Mult: operator.mul}


def number(text: str) -> int | None:
    """The bits of a float in hexadecimal, or the value of integers with `+`, `-` and `*`. Anything else gives None."""
    if re.fullmatch(r"0[fFdD][0-9a-fA-F]+", text):
        return int(text[2:], 16)
    if re.fullmatch(f"-?{_INTEGER}", text):
        return int(text.rstrip("U"), 0)
    if not re.fullmatch(rf"(?:{_INTEGER}\b|[-+*()\s])+", text):
        return None
    try:
        return _evaluated(ast.parse(text.replace("U", "").strip(), mode="eval").body)
    except (SyntaxError, ValueError):
        return None


def _evaluated(node: ast.expr) -> int:
    match node:
        case ast.Constant(int(value)):
            return value
        case ast.UnaryOp(sign, operand):
            return -_evaluated(operand) if isinstance(sign, ast.USub) else _evaluated(operand)
        case ast.BinOp(left, operation, right) if type(operation) in _OPERATORS:
            return int(_OPERATORS[type(operation)](_evaluated(left), _evaluated(right)))
    raise ValueError(ast.unparse(node))


def with_floats_as_bits(operands: str, opcode: str) -> str:
    """A float takes the type of its instruction, however it is written."""
    letter = "d" if opcode.endswith("64") else "f"

    def bits(match: re.Match[str]) -> str:
        written_as = match[0][:2].lower()
        if written_as == f"0{letter}":
            return match[0]
        if written_as in ("0f", "0d"):
            (value,) = struct.unpack(f">{written_as[1]}", bytes.fromhex(match[0][2:]))
        else:
            value = float(match[0])
        try:
            return f"0{letter}{struct.pack(f'>{letter}', value).hex()}"
        except OverflowError:
            return f"0f{'ff' if value < 0 else '7f'}800000"

    return _FLOAT.sub(bits, operands)
