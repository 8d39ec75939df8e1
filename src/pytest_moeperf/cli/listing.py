"""What `moeperf list` prints. It is apart from the command because it needs torch."""

from collections.abc import Iterator, Mapping
from contextlib import closing
from importlib.util import find_spec

from tabulate import tabulate

from ..core import hardware, machine
from ..core.errors import KernelFailure
from ..core.markers import HARDWARE
from ..core.outcome import Ground, Outcome
from ..core.text import grouped, table_width
from ..formats import FORMATS
from ..kernels.registry import installed, registered
from ..kernels.spec import KernelSpec, Threads
from ..measure.admission import why_not_run
from ..measure.job import Job
from ..measure.options import KERNEL, Values, emulated_hardware
from ..measure.pool import WorkerPool
from ..measure.settings import Settings
from ..ops import Case
from ..ops.case import OPERATIONS
from .kernels import chosen_kernels, start_emulated_gpu


def listing(values: Values) -> str:
    start_emulated_gpu(values)
    kernels, wanted = values.all(KERNEL), emulated_hardware(values)
    with closing(WorkerPool()) as pool:
        specs = chosen_kernels(kernels) if kernels else registered()
        specs = [spec.emulating(wanted) for spec in specs]
        statuses = {spec: _status(spec, pool) for spec in specs}
    return "\n\n".join(_tables(statuses))


def _tables(statuses: Mapping[KernelSpec, tuple[Outcome, str]]) -> Iterator[str]:
    gpu = hardware.gpu()
    gpu_name = "no GPU" if isinstance(gpu, str) else gpu.name
    yield f"{hardware.cpu_name()}, {machine.usable_cores()} usable core(s); {gpu_name}"
    if running := {spec: words for spec, (outcome, words) in statuses.items() if outcome is Outcome.UNMEASURED}:
        yield _running(running)
    if others := grouped((spec for spec in statuses if spec not in running), lambda spec: statuses[spec][1]):
        lines = [(", ".join(dict.fromkeys(spec.name for spec in group)), reason) for reason, group in others.items()]
        yield tabulate(lines, ["cannot run here", "why"], maxcolwidths=[34, table_width() - 36], break_long_words=False)
    yield from installed()[1]
    yield tabulate([(name, hardware.why_unusable(name) or "usable") for name in HARDWARE], ["hardware", "here"])
    formats, with_weights = [], [spec for spec in running if OPERATIONS[spec.adapter.operation].has_weights]
    for name, weight_format in FORMATS.items():
        takers = {spec.name for spec in with_weights if spec.adapter.takes_format(name)}
        bits = 8 * weight_format.matrix_bytes(4096, 4096) / 4096**2
        formats.append((name, f"{bits:.3g}", weight_format.group or "-", len(takers)))
    yield tabulate(formats, ["format", "bits per weight", "default group size", "kernels here"], disable_numparse=True)


def _running(libraries: Mapping[KernelSpec, str]) -> str:
    """A kernel has one line for all the operations that it has the same formats for."""
    alike = grouped(libraries, lambda spec: (spec.name, _formats(spec), libraries[spec]))
    lines = [
        (name, ", ".join(spec.adapter.operation for spec in group), formats, library)
        for (name, formats, library), group in alike.items()
    ]
    return tabulate(lines, ["runs here", "operation", "formats", "library"], maxcolwidths=[None, 18, 28, 42])


def _formats(spec: KernelSpec) -> str:
    return ", ".join(spec.adapter.formats) if OPERATIONS[spec.adapter.operation].has_format else "-"


def _status(spec: KernelSpec, pool: WorkerPool) -> tuple[Outcome, str]:
    """With the library of a kernel that would run, or else the reason."""
    adapter, planner = spec.adapter, Settings([spec]).planner
    spec = spec.with_process(threads=Threads(numa_nodes=tuple(machine.numa_nodes()[:1])))
    job = planner.size(Job(Case(op=adapter.operation, format=adapter.formats[0]), spec), timed=False)
    try:
        refusal = why_not_run(job, planner.budget, pool)
    except KernelFailure as failure:
        return Outcome.BROKEN, str(failure).splitlines()[0]
    if refusal is None or refusal.ground is Ground.BUSY:
        library = pool.usable_library(job)
        fallback = ", without AMX" if job.needs and hardware.why_unusable(job.needs.marker) else ""
        if spec.process.emulated and job.needs:
            fallback = ", emulated"
        return Outcome.UNMEASURED, f"{library.version}, {library.build} build{fallback}"
    # Hardware is asked about first, so the reason may not have come to the library.
    missing = adapter.requires and not find_spec(adapter.requires.partition(".")[0])
    if missing and adapter.install and adapter.install not in refusal.reason:
        return Outcome.REFUSED, f"{refusal.reason}. Its library: {adapter.install}"
    return Outcome.REFUSED, refusal.reason
