"""What NVIDIA's assembler, ptxas, says that a kernel takes. PTX itself has no limit on registers."""

import re
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from ..building import cached, output_of
from .toolkit import compilers, nvcc


class Resources(NamedTuple):
    registers: int
    spill_bytes: int
    """The bytes of a thread's spill stores and spill loads, as they stand in the code."""


def assembled(ptx: str, kernel: str, options: Sequence[str] = ()) -> Resources:
    """`options` are those that nvcc made the PTX with. Without any, it is another compiler's."""
    if not options:
        options = [f"-arch={target}" for target in re.findall(r"(?m)^\s*[.]target +(sm_\w+)", ptx)]
        ptx = _in_a_known_version(ptx)

    def make(report: Path) -> None:
        (text := report.with_suffix(".ptx")).write_text(ptx)
        arguments = (*options, f"-Xptxas=-v,-e,{kernel}", "-o", report.with_suffix(".cubin"))
        report.write_text(output_of(nvcc(), "-cubin", text, *arguments))

    return resources_in(cached("ptxas.txt", (ptx, kernel, list(options), compilers()), make).read_text())


def _in_a_known_version(ptx: str) -> str:
    """A compiler writes its own version of PTX, even for code that uses nothing new."""
    known = output_of(nvcc().resolve().with_name("ptxas"), "--list-version").split()
    return re.sub(r"(?m)^[.]version +(\S+)", lambda line: line[0] if line[1] in known else f".version {known[-1]}", ptx)


def resources_in(report: str) -> Resources:
    """Takes what `ptxas -v` printed for one kernel."""
    spills = re.findall(r"(\d+) bytes spill (?:stores|loads)", report)
    return Resources(int(re.findall(r"Used (\d+) registers", report)[0]), sum(map(int, spills)))
