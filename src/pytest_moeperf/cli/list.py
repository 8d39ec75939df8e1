"""`moeperf list`: the hardware, kernels and formats, and what cannot run here."""

from argparse import ArgumentParser, Namespace
from collections.abc import Iterator, Sequence
from contextlib import closing
from importlib.util import find_spec

from tabulate import tabulate

from ..core import hardware, machine
from ..core.errors import KernelFailure
from ..core.markers import HARDWARE
from ..core.memory import BUDGETS
from ..core.outcome import PASSED
from ..core.text import grouped, table_width
from ..core.units import show_size
from ..formats import FORMATS
from ..kernels.registry import installed, registered
from ..kernels.spec import KernelSpec, Threads
from ..measure.admission import why_not_run
from ..measure.job import Job
from ..measure.plan import Planner
from ..measure.pool import WorkerPool
from ..ops import Case
from .kernels import add_kernels, chosen_kernels


def add_arguments(parser: ArgumentParser) -> None:
    add_kernels(parser)


def run(options: Namespace) -> int:
    print(*listing(chosen_kernels(options.kernel) if options.kernel else registered()), sep="\n\n")
    return PASSED


def listing(specs: Sequence[KernelSpec]) -> Iterator[str]:
    gpu = hardware.gpu()
    yield (
        f"{hardware.cpu_name()}, {machine.usable_cores()} usable core(s), "
        f"{show_size(machine.available_memory())} free; {'no GPU' if isinstance(gpu, str) else gpu.name}"
    )
    yield tabulate([(name, hardware.why_unusable(name) or "usable") for name in HARDWARE], ["hardware", "here"])
    with closing(WorkerPool()) as pool:
        for library, members in grouped(specs, lambda spec: spec.library).items():
            yield _library_table(library, members, pool)
    yield from installed()[1]
    formats = []
    for name, each in FORMATS.items():
        takers = {spec.name for spec in specs if name in spec.adapter.formats}
        formats.append((name, f"{8 * each.matrix_bytes(4096, 4096) / 4096**2:.3g}", each.group or "-", len(takers)))
    yield tabulate(formats, ["format", "bits per weight", "usual group", "kernels"], disable_numparse=True)


def _library_table(library: str, specs: Sequence[KernelSpec], pool: WorkerPool) -> str:
    """A kernel has one line for all the operations that it has the same formats and status for."""
    alike = grouped(specs, lambda spec: (spec.name, ", ".join(spec.adapter.formats), _status(spec, pool)))
    lines = [
        (name, ", ".join(spec.adapter.operation for spec in group), formats, status)
        for (name, formats, status), group in alike.items()
    ]
    headings = (f"{library} kernels", "operation", "formats", "here")
    longest = [max(len(headings[n]) + 2, *(len(line[n]) for line in lines)) for n in range(3)]
    widths = [longest[0], min(longest[1], 18), min(longest[2], 28)]
    return tabulate(lines, headings, maxcolwidths=[*widths, max(table_width() - sum(widths) - 6, 30)])


def _status(spec: KernelSpec, pool: WorkerPool) -> str:
    adapter, planner = spec.adapter, Planner([spec], (), BUDGETS["standard"])
    spec = spec.with_process(threads=Threads(numa_nodes=tuple(machine.numa_nodes()[:1])))
    job = planner.size(Job(Case(op=adapter.operation, format=adapter.formats[0]), spec), timed=False)
    try:
        refusal = why_not_run(job, planner.budget, pool)
    except KernelFailure as failure:
        return str(failure).splitlines()[0]
    if refusal is None:
        library = pool.usable_library(job)
        how = ", emulated" if spec.process.emulated else ", without AMX"
        fallback = how if job.needs and hardware.why_unusable(job.needs.marker) else ""
        return f"runs: version {library.version}, {library.build} build{fallback}"
    # Hardware is asked about first, so the reason may not have come to the library.
    missing = adapter.requires and not find_spec(adapter.requires.partition(".")[0])
    if missing and adapter.install and adapter.install not in refusal.reason:
        return f"{refusal.reason}. Its library: {adapter.install}"
    return refusal.reason
