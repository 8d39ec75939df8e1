"""What `moeperf model` prints. It is apart from the command because it needs torch."""

import json
from collections.abc import Sequence
from dataclasses import asdict, dataclass

from tabulate import tabulate

from ..core.machine import asks_for_whole_layers, default_budget, default_threads
from ..core.units import show_size
from ..measure.admission import why_not_run
from ..measure.plan import Planner
from ..models.model import LIMITS, Model
from ..ops import Case
from ..ops.forward import describe_layer, model_notes
from .kernels import chosen_kernels


@dataclass(frozen=True)
class PlannedKernel:
    """What a one-token benchmark of a layer kernel would keep in memory."""

    kernel: str
    format: str
    experts: int
    layers: int
    bytes: int
    problem: str | None


def described(model: Model, kernels: Sequence[str], memory: int | None, as_json: bool) -> str:
    budget = default_budget() if memory is None else memory
    whole_layers = asks_for_whole_layers(memory)
    plan = []
    planner = Planner(chosen_kernels(kernels), (), budget, default_threads(), whole_layers=whole_layers)
    for job in planner.jobs([Case(model=model)], with_kernel=True, timed=True):
        case, refusal = job.case, why_not_run(job, budget)
        problem = refusal.reason if refusal else None
        plan.append(PlannedKernel(job.spec.name, case.format, case.experts, case.layers, job.memory, problem))
    note = "\n".join(model_notes(model)) or None
    shape: dict[str, object] = {"name": str(model), **{name: getattr(model, name) for name in (*LIMITS, "activation")}}
    shape |= describe_layer(model).details | ({"ep": model.ep} if model.ep > 1 else {})
    shape |= {name: getattr(model.facts, name) for name in ("moe_layers", "shared_experts", "quantization")}
    if as_json:
        return json.dumps({**shape, "note": note, "budget_bytes": budget, "plan": [*map(asdict, plan)]}, indent=2)
    lines = [(p.kernel, p.format, p.experts, p.layers, show_size(p.bytes), p.problem) for p in plan]
    table = tabulate(lines, ["kernel", "format", "resident experts", "layers", "memory", "cannot run here"])
    facts = tabulate(shape.items(), tablefmt="plain", missingval="not given")
    return "\n\n".join(filter(None, (facts, note, f"A one-token benchmark within {show_size(budget)}:", table)))
