"""The text of a script, and its data."""

import textwrap
from dataclasses import replace
from pathlib import Path

import jinja2

from ...core.errors import FailureKind
from ...core.output_kinds import SCRIPT_MARK
from ...core.text import WIDTH, printable
from ...kernels.base import UNKNOWN
from ...kernels.function import FunctionKernel
from ...ops import operation_of
from ...worker.guard_pages import GuardPage
from ...worker.recording import Recording
from ..checks import reference_for
from ..job import Job
from ..pool import WorkerPool
from .comparison import comparison_of
from .shrinking import FailingCall

FILE, DATA_FILE = "repro.py", "repro.safetensors"
TEMPLATE = Path(__file__).with_name("repro.py.j2")


def render(call: FailingCall, recording: Recording, pool: WorkerPool) -> tuple[str, bytes]:
    from safetensors.torch import save

    job, adapter = call.job, call.job.spec.adapter
    reference = reference_for(job, pool, [call.batch])
    comparison = comparison_of(reference, pool.arithmetic(job), call.wrong_output, recording.outputs)
    template = jinja2.Template(TEMPLATE.read_text(), trim_blocks=True, keep_trailing_newline=True)
    text = template.render(
        header=_header(call, pool),
        recording=recording,
        comparison=comparison.statements,
        has_namespaces=any("SimpleNamespace(" in statement for statement in recording.calls),
        threads=job.spec.process.threads.count,
        guard_page=job.case.fence != "none" and GuardPage(job.case.fence, adapter.alignment, adapter.padding),
        alignment=max(adapter.alignment, 8),
    )
    return text, save(recording.data | comparison.data, {"moeperf_script": "1"})


def needs_suite(job: Job) -> bool:
    return issubclass(job.spec.adapter, FunctionKernel) and job.spec.adapter.imports_suite


def label_of(call: FailingCall) -> str:
    case = call.job.case
    return str(replace(case, tokens=operation_of(case).token_count(case, call.batch)))


def _header(call: FailingCall, pool: WorkerPool) -> list[str]:
    """Names and messages may come from a stranger, so each line is a comment and holds no line break."""
    job, library = call.job, pool.usable_library(call.job)
    # An exception goes on with the adapter's frames.
    message = str(call.failure).splitlines()
    if call.failure.kind is FailureKind.EXCEPTION:
        message = message[:1]
    release = [job.spec.adapter.requires]
    if library.version != UNKNOWN:
        release.append(library.version)
    if library.build != UNKNOWN:
        release.append(f"({library.build})")
    need = f"{job.spec.adapter.requires} imports" if needs_suite(job) else "it does not need"
    lines = [
        f"{job.spec.title} on {label_of(call)}: {message[0]}",
        *message[1:2],
        f"Seen with {' '.join(release)} and torch {library.torch_version}.",
        f"Run it beside {DATA_FILE}. It exits with 0 once the fault is fixed.",
        f"{SCRIPT_MARK}, which {need}.",
    ]
    return [part for line in lines for part in textwrap.wrap(printable(line), WIDTH - 2, break_on_hyphens=False)]
