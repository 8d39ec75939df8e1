"""Making a C function of an instruction's entry, for one opcode with operands of certain kinds."""

import ctypes
import re
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cache
from itertools import accumulate
from pathlib import Path
from string import Template
from typing import NamedTuple

from ...building import shared_library
from .instructions import INSTRUCTIONS
from .instructions.entry import TYPES, Instruction, Kind, Role

MACHINE = Path(__file__).parents[1] / "machine"
HEADERS = ("numbers.h", "machine.h", "asynchronous.h", "matrix.h")
SOURCES = sorted(file.name for file in MACHINE.glob("*.c"))
# Integers wrap and floats round after each operation, as in PTX.
FLAGS = ("-fwrapv", "-ffp-contract=off", "-fno-strict-aliasing", "-fno-trapping-math", "-fno-math-errno", "-w", "-lm")
CONSTANT, DROPPED = 0, -1


class Shape(NamedTuple):
    """An operand, as far as the code depends on it."""

    widths: tuple[int, ...]
    """For each of its values, the bits of the register, or else CONSTANT or DROPPED."""
    is_address: bool
    is_predicate: bool


@dataclass(frozen=True)
class Form:
    kind: Kind
    source: str
    writes_first: bool = False
    members: int | None = None
    """Which operand names the lanes of a collective."""
    role: Role = Role.COMPUTES


@dataclass(frozen=True)
class _Parameter:
    name: str
    type: str
    is_result: bool
    bracket: str
    is_optional: bool

    def takes(self, shape: Shape) -> bool:
        if self.bracket == "&":
            return min(shape.widths) > 0 and not shape.is_address
        if (self.is_result and CONSTANT in shape.widths) or (not self.is_result and DROPPED in shape.widths):
            return False
        # Some instructions have another meaning if a predicate takes a number's place.
        if shape.is_predicate and self.type != "pred" and not self.bracket:
            return False
        return shape.is_address == (self.bracket == "[") and bool(self.bracket or len(shape.widths) == 1)


def _text(*files: str) -> str:
    return re.sub(r'#include ".*"|#pragma once', "", "".join((MACHINE / file).read_text() for file in files))


@cache
def machine() -> tuple[ctypes.CDLL, Path]:
    path = shared_library("ptx", _text(*HEADERS, *SOURCES), *FLAGS)
    return ctypes.CDLL(str(path)), path


@cache
def address_of(source: str) -> int:
    """Each form is compiled once, for all kernels."""
    library = ctypes.CDLL(str(shared_library("form", _text(*HEADERS) + source, machine()[1], *FLAGS)))
    return ctypes.cast(library.run, ctypes.c_void_p).value or 0


@cache
def _patterns() -> list[tuple[re.Pattern[str], Instruction]]:
    def types(match: re.Match[str]) -> str:
        return f"(?P<T>{'|'.join(TYPES[name] for name in match[1].split())})"

    return [
        (re.compile(re.sub(r"(?<!P)<([\w ]+)>", types, instruction.pattern.replace(".", r"\."))), instruction)
        for instruction in INSTRUCTIONS
    ]


@cache
def form_of(opcode: str, shapes: tuple[Shape, ...]) -> Form | None:
    for pattern, instruction in _patterns():
        if match := pattern.fullmatch(opcode):
            words = _words(match.groupdict(""))
            parameters = list(_parameters(Template(instruction.operands).substitute(words), words["T"]))
            least = sum(not parameter.is_optional for parameter in parameters)
            if least <= len(shapes) <= len(parameters) and all(map(_Parameter.takes, parameters, shapes)):
                code = Template(instruction.code).substitute(words)
                writer = _Writer(parameters, shapes, bool(words["packed"]), _flushed_type(opcode, words["T"]))
                names = [parameter.name for parameter in parameters]
                return Form(
                    instruction.kind,
                    writer.function(code, instruction.kind),
                    bool(parameters and parameters[0].is_result),
                    names.index("members") if "members" in names else None,
                    instruction.role,
                )
    return None


def unknown_form() -> Form:
    """A kernel may well hold code that it never reaches, so an instruction is refused only when it is run."""
    return Form(Kind.PURE, _Writer([], (), False, None).function('ptx_unknown("the instruction")', Kind.PURE))


def _words(groups: dict[str, str]) -> dict[str, str]:
    name, packed, _ = groups.get("T", "b32").partition("x2")
    bits = int(re.sub(r"\D", "", name) or 32)
    wide = f"{'s' if name[0] == 's' else 'u'}{2 * bits}"
    return groups | {"T": name, "N": str(bits), "U": f"u{bits}", "W": wide, "packed": packed}


def _flushed_type(opcode: str, own_type: str) -> str | None:
    """In a conversion, `.ftz` applies only to f32."""
    if ".ftz" not in opcode:
        return None
    return "f32" if opcode.startswith("cvt.") else own_type


def _parameters(text: str, default: str) -> Iterator[_Parameter]:
    for result, bracket, name, optional, own in re.findall(r"(=?)([\[{&]?)(\w+)[\]}]?(\??)(?::(\w+))?", text):
        yield _Parameter(name, "u64" if bracket == "[" else own or default, bool(result), bracket, bool(optional))


@dataclass(frozen=True)
class _Writer:
    parameters: list[_Parameter]
    shapes: tuple[Shape, ...]
    is_packed: bool
    flushed_type: str | None

    def function(self, code: str, kind: Kind) -> str:
        """The function gets the offsets of its registers, and its constants, in one list."""
        widths = [width for shape in self.shapes for width in shape.widths]
        head = "".join(
            f"u{width} *x{n} = (void *)(warp->registers + operands[{n}]);"
            if width > 0
            else f"u64 x{n} = operands[{n}];"
            for n, width in enumerate(widths)
        )
        places = iter(f"x{n}[lane]" if width > 0 else f"x{n}" for n, width in enumerate(widths))
        operands = [[next(places) for _ in shape.widths] for shape in self.shapes]
        operands += [["0"]] * (len(self.parameters) - len(operands))
        if kind == Kind.COLLECTIVE or any(parameter.bracket == "&" for parameter in self.parameters):
            declarations, reads, writes = self._moves(operands, "[LANES]", "[lane]")
            everyone = f"for (int lane = 0; lane < LANES; lane++) {{ {reads} }}"
            body = f"int first = __builtin_ctz(lanes); {declarations} {everyone} {code}; {_each_lane(writes)}"
        else:
            declarations, reads, writes = self._moves(operands, "", "")
            step = f"{declarations} {reads} {code}; {writes}"
            if self.is_packed:
                step = f"u{widths[0]} both = 0; FOR(half, 2) {{ {step} }} {operands[0][0]} = both;"
            # Only the code that stays within its lane's registers may be made into vector instructions.
            body = f"FOR_LANES(lane, lanes) {{ {step} }}" if "warp" in code else _each_lane(step)
        return f"void run(Warp *warp, const s64 *operands, u32 lanes) {{ {head} {body} }}"

    def _moves(self, operands: list[list[str]], extent: str, index: str) -> tuple[str, str, str]:
        """C that declares a variable for each operand, C that reads the inputs, and C that writes the results."""
        declarations = reads = writes = ""
        starts = accumulate(map(len, operands), initial=0)
        for operand, places, start in zip(self.parameters, operands, starts, strict=False):
            if operand.bracket == "&":
                declarations += f"Registers {operand.name} = {{operands + {start}, {len(places)}}};"
                continue
            names = [f"{operand.name}{index}"]
            if operand.bracket == "{":
                # A spare element takes a second result that the statement does not ask for.
                declarations += f"enum {{ {operand.name}_count = {len(places)} }}; "
                declarations += f"{operand.type} {operand.name}[{len(places) + 1}]{extent};"
                names = [f"{operand.name}[{n}]{index}" for n in range(len(places))]
            else:
                declarations += f"{operand.type} {operand.name}{extent};"
            flush = f"flushed_{operand.type}" if operand.type == self.flushed_type else ""
            half = f"half * {operand.type[-2:]}"
            for name, place in zip(names, [" + ".join(places)] if operand.bracket == "[" else places, strict=True):
                if not operand.is_result:
                    reads += (
                        f"{name} = {flush}(from_{operand.type}({f'{place} >> {half}' if self.is_packed else place}));"
                    )
                elif self.is_packed:
                    writes += (
                        f"both |= (typeof(both))(u{operand.type[-2:]})to_{operand.type}({flush}({name})) << {half};"
                    )
                elif place.endswith("]"):
                    writes += f"{place} = to_{operand.type}({flush}({name}));"
        return declarations, reads, writes


def _each_lane(step: str) -> str:
    whole = f'_Pragma("GCC ivdep") _Pragma("GCC unroll 4") for (int lane = 0; lane < LANES; lane++) {{ {step} }}'
    return f"if (lanes == ~0u) {{ {whole} }} else FOR_LANES(lane, lanes) {{ {step} }}"
