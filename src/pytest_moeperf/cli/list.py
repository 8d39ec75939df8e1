"""`moeperf list`: the hardware, kernels and formats, and what cannot run here."""

from argparse import ArgumentParser, Namespace
from collections.abc import Iterator, Mapping, Sequence
from contextlib import closing
from importlib.util import find_spec

from tabulate import tabulate

from ..core import hardware, machine
from ..core.errors import KernelFailure
from ..core.markers import HARDWARE
from ..core.memory import BUDGETS
from ..core.outcome import PASSED
from ..core.text import grouped, table_width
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
    gpu = "no GPU" if isinstance(found := hardware.gpu(), str) else found.name
    yield f"{hardware.cpu_name()}, {machine.usable_cores()} usable core(s); {gpu}"
    with closing(WorkerPool()) as pool:
        statuses = {spec: _status(spec, pool) for spec in specs}
    if running := {spec: words for spec, (runs, words) in statuses.items() if runs}:
        yield _running(running)
    if others := grouped((spec for spec in specs if spec not in running), lambda spec: statuses[spec][1]):
        lines = [(", ".join(dict.fromkeys(spec.name for spec in group)), reason) for reason, group in others.items()]
        yield tabulate(lines, ["cannot run here", "why"], maxcolwidths=[34, table_width() - 36], break_long_words=False)
    yield from installed()[1]
    yield tabulate([(name, hardware.why_unusable(name) or "usable") for name in HARDWARE], ["hardware", "here"])
    formats = []
    for name, each in FORMATS.items():
        takers = {spec.name for spec in running if name in spec.adapter.formats}
        formats.append((name, f"{8 * each.matrix_bytes(4096, 4096) / 4096**2:.3g}", each.group or "-", len(takers)))
    yield tabulate(formats, ["format", "bits per weight", "usual group", "kernels here"], disable_numparse=True)


def _running(libraries: Mapping[KernelSpec, str]) -> str:
    """A kernel has one line for all the operations that it has the same formats for."""
    alike = grouped(libraries, lambda spec: (spec.name, ", ".join(spec.adapter.formats), libraries[spec]))
    lines = [
        (name, ", ".join(spec.adapter.operation for spec in group), formats, library)
        for (name, formats, library), group in alike.items()
    ]
    return tabulate(lines, ["runs here", "operation", "formats", "library"], maxcolwidths=[None, 18, 28, 42])


def _status(spec: KernelSpec, pool: WorkerPool) -> tuple[bool, str]:
    """Whether it runs, and then its library, or else the reason."""
    adapter, planner = spec.adapter, Planner([spec], (), BUDGETS["standard"])
    spec = spec.with_process(threads=Threads(numa_nodes=tuple(machine.numa_nodes()[:1])))
    job = planner.size(Job(Case(op=adapter.operation, format=adapter.formats[0]), spec), timed=False)
    try:
        refusal = why_not_run(job, planner.budget, pool)
    except KernelFailure as failure:
        return False, str(failure).splitlines()[0]
    if refusal is None:
        library = pool.usable_library(job)
        how = ", emulated" if spec.process.emulated else ", without AMX"
        fallback = how if job.needs and hardware.why_unusable(job.needs.marker) else ""
        return True, f"{library.version}, {library.build} build{fallback}"
    # Hardware is asked about first, so the reason may not have come to the library.
    missing = adapter.requires and not find_spec(adapter.requires.partition(".")[0])
    if missing and adapter.install and adapter.install not in refusal.reason:
        return False, f"{refusal.reason}. Its library: {adapter.install}"
    return False, refusal.reason
