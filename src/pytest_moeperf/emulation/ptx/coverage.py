"""The lines of source that the launched kernels have executed, from the line numbers in their PTX."""

import os
import re
from collections import defaultdict
from collections.abc import Iterator
from functools import cache
from pathlib import Path
from weakref import WeakKeyDictionary

import numpy as np

from ...core.source_lines import SourceLines, merged
from .gpu import GPU
from .kernel import PtxKernel
from .program import Numbers
from .syntax import SourceLine

# These hold the headers and standard libraries of compilers and frameworks, which are no kernel's own source.
NOT_THEIR_OWN = re.compile(
    r"-packages/(nvidia|nvidia_cutlass_dsl\w*|torch|triton|tvm_ffi)/|/triton/(language|experimental|tools)/"
    r"|^/usr/(include|lib/gcc)/|/include/(c\+\+|cccl|crt|cuda|cute|cutlass)/|/targets/[^/]+/include/"
    r"|/include/(cuda_|sm_\d+_|device_|vector_)\w+\.h(pp)?$"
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
    ran, missed = defaultdict[str, set[int]](set), defaultdict[str, set[int]](set)
    for line, numbers in statements_by_line(kernel).items():
        (ran if kernel.executed[numbers].any() else missed)[line.path].add(line.number)
    for path in ran.keys() | missed.keys():
        yield SourceLines(os.path.normpath(path), frozenset(ran[path]), frozenset(missed[path]))


@cache
def _is_own(path: str) -> bool:
    return path != "?" and not NOT_THEIR_OWN.search(path) and not Path(path).is_relative_to(EMULATOR)
