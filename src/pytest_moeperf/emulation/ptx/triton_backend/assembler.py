"""What Triton's own ptxas says that a kernel takes."""

import io
from contextlib import redirect_stdout
from pathlib import Path
from typing import Any

from triton import knobs
from triton.compiler import make_backend

from ...building import cached
from ..assembler import Resources, resources_in


def assembled_by_triton(ptx: str, metadata: Any) -> Resources:
    """Triton keeps no report, so it assembles the kernel once more. The metadata has all its options."""

    def make(report: Path) -> None:
        with knobs.nvidia.scope(), redirect_stdout(io.StringIO()) as printed:
            knobs.nvidia.dump_ptxas_log = True
            make_backend(metadata.target).make_cubin(ptx, {}, metadata, metadata.target.arch)
        report.write_text(printed.getvalue())

    return resources_in(cached("ptxas.txt", (ptx, metadata.hash), make).read_text())
