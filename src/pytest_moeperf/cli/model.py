"""`moeperf model`: a model's shape as understood, and its memory plan."""

import json
from argparse import ArgumentParser, Namespace
from dataclasses import asdict, dataclass

from tabulate import tabulate

from ..core.memory import BUDGETS
from ..core.outcome import PASSED
from ..core.units import parse_size, show_size
from ..measure.admission import why_not_run
from ..measure.plan import Planner
from ..models.model import LIMITS, MAX_RANKS, rank_share
from ..models.presets import parse_model
from ..ops import Case
from ..ops.forward import describe_layer, model_notes
from .arguments import MODEL, checked, count_from
from .kernels import add_kernels, chosen_kernels


@dataclass(frozen=True)
class PlannedKernel:
    """What a one-token benchmark of a layer kernel would keep in memory."""

    kernel: str
    format: str
    experts: int
    layers: int
    bytes: int
    problem: str | None


def add_arguments(parser: ArgumentParser) -> None:
    def add(flag: str, **settings: object) -> None:
        parser.add_argument(flag, flag.replace("--", "--moe-"), **settings)  # type: ignore[arg-type]

    parser.add_argument("spec", help=MODEL)
    add("--layer", type=count_from(0, 1 << 20), metavar="N", help="for a config whose layers differ")
    add("--tp", type=count_from(1, MAX_RANKS), default=1, metavar="N", help="tensor-parallel ranks")
    add("--ep", type=count_from(1, MAX_RANKS), default=1, metavar="N", help="expert-parallel ranks")
    add("--memory", type=checked(parse_size), default=BUDGETS["standard"], metavar="SIZE", help="(default: 4GiB)")
    add_kernels(parser)
    parser.add_argument("--json", action="store_true", help="print JSON")


def run(options: Namespace) -> int:
    model, budget = rank_share(parse_model(options.spec, layer=options.layer), options.tp, options.ep), options.memory
    plan = []
    for job in Planner(chosen_kernels(options.kernel), (), budget).jobs(
        [Case(model=model)], with_kernel=True, timed=True
    ):
        case, problem = job.case, refusal.reason if (refusal := why_not_run(job, budget)) else None
        plan.append(PlannedKernel(job.spec.name, case.format, case.experts, case.plan.layers, job.memory, problem))
    note = "\n".join(model_notes(model)) or None
    shape: dict[str, object] = {"name": str(model), **{name: getattr(model, name) for name in (*LIMITS, "activation")}}
    shape |= describe_layer(model).details
    shape |= {name: getattr(model.facts, name) for name in ("moe_layers", "shared_experts", "quantization")}
    if options.json:
        print(json.dumps({**shape, "note": note, "budget_bytes": budget, "plan": [*map(asdict, plan)]}, indent=2))
        return PASSED
    lines = [(p.kernel, p.format, p.experts, p.layers, show_size(p.bytes), p.problem) for p in plan]
    table = tabulate(lines, ["kernel", "format", "resident experts", "layers", "memory", "cannot run here"])
    facts = tabulate(shape.items(), tablefmt="plain", missingval="not given")
    print(*filter(None, (facts, note, f"A one-token benchmark within {show_size(budget)}:", table)), sep="\n\n")
    return PASSED
