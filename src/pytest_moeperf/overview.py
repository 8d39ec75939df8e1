"""What `moeperf list` and `moeperf model` print."""

from collections.abc import Iterator, Sequence
from contextlib import closing
from dataclasses import asdict
from importlib.util import find_spec
from typing import Any

from tabulate import tabulate

from . import hardware, machine
from .cases.case import Case
from .cases.memory import BUDGETS
from .cases.model import Model, activation_note
from .errors import KernelFailure
from .formats import FORMATS
from .kernels.registry import Adapter, installed
from .runner.lab import Lab, WorkerOptions
from .runner.plan import Planner
from .runner.stocks import Stocks
from .runner.trial import Trial, planning_obstacle
from .units import show_size
from .worker.host import Threads


def listing(adapters: Sequence[Adapter]) -> Iterator[str]:
    gpu = hardware.gpu()
    yield (
        f"{hardware.cpu_info().get('brand_raw', 'unknown CPU')}, {machine.usable_cores()} usable core(s), "
        f"{show_size(machine.available_memory())} free; {'no GPU' if isinstance(gpu, str) else gpu.name}"
    )
    yield tabulate([(name, hardware.why_unusable(name) or "usable") for name in hardware.MARKERS], ["hardware", "here"])
    options = WorkerOptions(Threads(1, 1, tuple(machine.numa_nodes()[:1])), timeout=300)
    with closing(Lab(options, Stocks(_quiet), _quiet)) as lab:
        planner = Planner(adapters, (), BUDGETS["standard"])
        rows = [(a.name, a.operation, ", ".join(a.formats), _status(a, lab, planner)) for a in adapters]
    yield tabulate(rows, ["kernel", "operation", "formats", "here"])
    yield from installed()[1]
    formats = [
        (
            name,
            f"{8 * each.matrix_bytes(4096, 4096) / 4096**2:.3g}",
            each.group or "-",
            len({a.name for a in adapters if name in a.formats}),
        )
        for name, each in FORMATS.items()
    ]
    yield tabulate(formats, ["format", "bits per weight", "usual group", "kernels"], disable_numparse=True)


def _status(adapter: Adapter, lab: Lab, planner: Planner) -> str:
    case = planner.size(adapter, Case(op=adapter.operation, format=adapter.formats[0], capacity=128), timed=False).case
    trial = Trial(adapter, case, lab, planner, [])
    try:
        obstacle = trial.obstacle()
    except KernelFailure as failure:
        return str(failure).splitlines()[0]
    if obstacle is None:
        fallback = (needs := adapter.hardware_for(case)) and hardware.why_unusable(needs.marker)
        return f"runs: version {trial.library.version}, {trial.library.build} build" + ", without AMX" * bool(fallback)
    # Hardware is asked about first, so the reason may not have come to the library.
    missing = adapter.requires and not find_spec(adapter.requires.partition(".")[0])
    remedy = missing and adapter.install and adapter.install not in obstacle.reason
    return obstacle.reason + f". Its library: {adapter.install}" * bool(remedy)


def model_facts(model: Model, adapters: Sequence[Adapter], budget: int) -> dict[str, Any]:
    """The shape, and what a one-token benchmark of each layer kernel would hold."""
    planner = Planner(adapters, (), budget)
    plan = [
        {
            "kernel": job.adapter.name,
            "format": job.case.format,
            "experts": job.case.experts,
            "layers": job.case.layers,
            "bytes": job.memory,
            "problem": obstacle.reason if (obstacle := planning_obstacle(job, planner)) else None,
        }
        for job in planner.jobs([Case(model=model)], with_kernel=True, timed=True)
        if job.adapter
    ]
    return {**asdict(model), "name": str(model), "note": activation_note(model), "budget_bytes": budget, "plan": plan}


def model_text(facts: dict[str, Any]) -> Iterator[str]:
    yield tabulate(
        [(name, facts[name]) for name in ("name", "experts", "top_k", "hidden", "intermediate", "activation")],
        tablefmt="plain",
    )
    if facts["note"]:
        yield facts["note"]
    yield f"A one-token benchmark within {show_size(facts['budget_bytes'])}:"
    rows = [
        (p["kernel"], p["format"], p["experts"], p["layers"], show_size(p["bytes"]), p["problem"])
        for p in facts["plan"]
    ]
    yield tabulate(rows, ["kernel", "format", "experts held", "layers", "memory", "cannot run here"])


def _quiet(_: str) -> None:
    pass
