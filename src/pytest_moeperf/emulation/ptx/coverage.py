"""The lines of source that the launched kernels have executed, from the line numbers in their PTX."""

import os
import re
from collections import defaultdict
from collections.abc import Iterator
from functools import cache
from pathlib import Path
from weakref import WeakKeyDictionary

import numpy as np

from ...core.source_lines import SourceLines, merged, missed_ranges
from ...core.text import grouped
from .gpu import GPU
from .kernel import PtxKernel
from .translation.program import Numbers
from .translation.syntax import SourceLine

# These hold the headers and standard libraries of compilers and frameworks, which are no kernel's own source.
NOT_THEIR_OWN = re.compile(
    r"-packages/(nvidia|nvidia_cutlass_dsl\w*|torch|triton|tvm_ffi)/|/triton/(language|experimental|tools)/"
    r"|^/usr/(include|lib/gcc)/|/include/(c\+\+|cccl|crt|cuda|cute|cutlass)/|/targets/[^/]+/include/"
    r"|/include/(cuda_|sm_\d+_|device_|vector_)\w+\.h(pp)?$"
)
# These only branch, or work out an index or an address.
INDEXING = re.compile(
    r"(bra|ret|mov|cvta|ld\.param)(\..*)?"
    r"|(setp|selp|add|sub|mul|mad|div|rem|neg|min|max|shl|shr|and|or|xor|not|cvt)(\.\w+)*?(\.[sub]\d+|\.pred)"
)
EMULATOR = Path(__file__).parent

_statements: WeakKeyDictionary[PtxKernel, dict[SourceLine, Numbers]] = WeakKeyDictionary()


def take_lines() -> list[SourceLines]:
    """For the launches since this was last asked."""
    parts = []
    while GPU.launched:
        kernel = GPU.launched.pop()
        read = kernel.read_source_lines or _compiled_lines
        parts += [lines for lines in read(kernel) if _is_own(lines.path)]
        kernel.executed[:] = 0
    return merged(parts)


def own_sources() -> set[str]:
    """The CUDA source files of all kernels so far, without the headers of compilers and frameworks."""
    # Triton finds a kernel in its cache by the text, so its PTX may name another copy of a module.
    return {path for path in GPU.sources if _is_own(path) and not path.endswith(".py")}


def statements_by_line(kernel: PtxKernel) -> dict[SourceLine, Numbers]:
    """The numbers of the statements that come from each line, or from a function that was inlined there."""
    if kernel not in _statements:
        numbers = defaultdict(list)
        for number, lines in enumerate(kernel.program.lines):
            for line in lines:
                numbers[line].append(number)
        # Line 0 stands for a statement that the compiler has merged from several lines.
        _statements[kernel] = {line: np.array(own) for line, own in numbers.items() if line.number}
    return _statements[kernel]


def _compiled_lines(kernel: PtxKernel) -> Iterator[SourceLines]:
    """A compiler copies code and folds the indices of some copies away, so a range of those alone may well have run."""
    by_line, opcodes = statements_by_line(kernel), kernel.program.opcodes
    for path, lines in grouped(by_line, lambda line: line.path).items():
        ran = frozenset(line.number for line in lines if kernel.executed[by_line[line]].any())
        others = {line.number: by_line[line] for line in lines if line.number not in ran}
        missed: set[int] = set()
        for span in missed_ranges(SourceLines(path, ran, frozenset(others))):
            numbers = [number for number in span if number in others]
            if any(not INDEXING.fullmatch(opcodes[place]) for number in numbers for place in others[number]):
                missed.update(numbers)
        if ran or missed:
            yield SourceLines(os.path.normpath(path), ran, frozenset(missed))


@cache
def _is_own(path: str) -> bool:
    return path != "?" and not NOT_THEIR_OWN.search(path) and not Path(path).is_relative_to(EMULATOR)
