"""What `moeperf list` and `moeperf model` print."""

import json
from collections.abc import Iterator, Sequence
from contextlib import closing
from dataclasses import asdict, dataclass
from importlib.util import find_spec

from tabulate import tabulate

from .. import hardware, machine
from ..errors import KernelFailure
from ..formats import FORMATS
from ..kernels.registry import installed
from ..kernels.spec import KernelSpec, Threads
from ..markers import HARDWARE
from ..memory import BUDGETS
from ..models.model import LIMITS, Model
from ..ops import Case
from ..ops.forward import describe_layer, model_notes
from ..runner.admission import why_not_run
from ..runner.job import Job
from ..runner.plan import Planner
from ..runner.pool import WorkerPool
from ..runner.trial import Trial
from ..text import grouped, table_width
from ..units import show_size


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
        library = Trial(spec, job.case, pool).library
        fallback = ", without AMX" if job.needs and hardware.why_unusable(job.needs.marker) else ""
        return f"runs: version {library.version}, {library.build} build{fallback}"
    # Hardware is asked about first, so the reason may not have come to the library.
    missing = adapter.requires and not find_spec(adapter.requires.partition(".")[0])
    if missing and adapter.install and adapter.install not in refusal.reason:
        return f"{refusal.reason}. Its library: {adapter.install}"
    return refusal.reason


@dataclass(frozen=True)
class PlannedKernel:
    kernel: str
    format: str
    experts: int
    layers: int
    bytes: int
    problem: str | None


def describe_model(model: Model, specs: Sequence[KernelSpec], budget: int, as_json: bool) -> str:
    """The shape, and what a one-token benchmark of each layer kernel would keep in memory."""
    plan = []
    for job in Planner(specs, (), budget).jobs([Case(model=model)], with_kernel=True, timed=True):
        assert job.spec is not None
        case, problem = job.case, refusal.reason if (refusal := why_not_run(job, budget)) else None
        plan.append(PlannedKernel(job.spec.name, case.format, case.experts, case.plan.layers, job.memory, problem))
    facts, note = model.facts, "\n".join(model_notes(model)) or None
    shape: dict[str, object] = {"name": str(model), **{name: getattr(model, name) for name in (*LIMITS, "activation")}}
    shape |= describe_layer(model).details
    shape |= {
        "moe_layers": facts.moe_layers,
        "shared_experts": facts.shared_experts,
        "quantization": facts.quantization,
    }
    if as_json:
        return json.dumps({**shape, "note": note, "budget_bytes": budget, "plan": [*map(asdict, plan)]}, indent=2)
    lines = [(p.kernel, p.format, p.experts, p.layers, show_size(p.bytes), p.problem) for p in plan]
    table = tabulate(lines, ["kernel", "format", "resident experts", "layers", "memory", "cannot run here"])
    heading = f"A one-token benchmark within {show_size(budget)}:"
    return "\n\n".join(
        filter(None, (tabulate(shape.items(), tablefmt="plain", missingval="not given"), note, heading, table))
    )
