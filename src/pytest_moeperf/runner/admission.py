"""The one place that decides whether a kernel gets a case."""

from collections.abc import Iterator
from dataclasses import dataclass
from enum import StrEnum, auto

from ..arithmetic import Arithmetic
from ..formats import get_format
from ..hardware import cpu_flags
from ..kernels.base import Kernel
from ..machine import allowed_cpus
from ..ops import Case, operation_of
from ..ops.case import PATTERNS
from ..ops.emulation import DTYPE_NAMES
from ..ops.forward import describe_layer
from ..row import Row
from ..units import show_size
from ..worker import amx_emulator
from .job import Job
from .pool import WorkerPool

# An interpreter takes a few seconds over this many blocks.
MAX_INTERPRETED_WORK = 1000


class Ground(StrEnum):
    INAPPLICABLE = auto()
    """The kernel never claimed such a case, so no test is made for it."""
    UNSUPPORTED = auto()
    """The format or the library refuses this very case. The test is skipped, and the machine is not to blame."""
    UNAVAILABLE = auto()
    """The machine lacks hardware, a library or memory. The test is skipped, and that counts against --moe-require."""


@dataclass(frozen=True)
class Refusal:
    ground: Ground
    reason: str


def why_not_run(job: Job, budget: int | None = None, pool: WorkerPool | None = None, seat: int = 0) -> Refusal | None:
    """Returns None if the job runs.

    The job alone settles whether it applies. With a budget, the answer covers all that can be known before a worker
    starts. With a pool as well, the kernel's library is asked too.
    """
    if reason := _why_inapplicable(job):
        return Refusal(Ground.INAPPLICABLE, reason)
    if budget is None:
        return None
    return next(_planning_refusals(job, budget), None) or (
        next(_live_refusals(job, pool, seat), None) if pool else None
    )


def _why_inapplicable(job: Job) -> str | None:
    case, adapter, weight_format = job.case, job.spec and job.spec.adapter, get_format(job.case.format)
    if adapter and (adapter.operation != case.op or case.format not in adapter.formats):
        return f"it is no {case.op} kernel for {case.format} weights"
    if adapter and (undeclared := case.features - set(adapter.features)):
        return f"it does not declare {min(undeclared)}"
    if case.group and not weight_format.group:
        return f"{case.format} weights have no groups"
    if adapter and case.group not in (0, weight_format.group, *adapter.groups):
        return f"it does not declare a group of {case.group}"
    if case.weights not in (*weight_format.styles, *PATTERNS):
        return f"{case.format} cannot express {case.weights} weights"
    if case.layout != "dense" and not operation_of(case).takes_ids:
        return f"{case.op} has only the dense layout"
    if case.activations == "very_large" and _holds_fp16(job):
        return "fp16 cannot hold the results of very large activations"
    if case.weights == "wide_scales" and operation_of(case).products > 1 and _declared(job).activation_scales == "fp16":
        return "fp16 cannot scale what such weights make of the activations"
    if case.source and not (case.weights == "drawn" and operation_of(case).takes_checkpoint):
        return "the case is about made-up weights, or about a single product, so a checkpoint cannot serve it"
    if case.source and not operation_of(case).activates and not describe_layer(case.model).gated:
        return f"{case.op} needs a gate, and this checkpoint has none"
    return None


def _declared(job: Job) -> Arithmetic:
    return job.spec.adapter.arithmetic_for(job.case) if job.spec else Arithmetic()


def _holds_fp16(job: Job) -> bool:
    declared = _declared(job)
    batch = DTYPE_NAMES[get_format(job.case.format).activation_dtype]
    return "fp16" in (batch, declared.activations, declared.intermediates)


def _memory_ground(job: Job) -> Ground:
    """Some sizes that are worth testing fit few machines, and --moe-require must stay usable on the others."""
    return Ground.UNSUPPORTED if job.case.fixed_size else Ground.UNAVAILABLE


def why_not_emulated(adapter: type[Kernel]) -> str | None:
    if isinstance(problem := amx_emulator.built(), str):
        return problem
    missing = [flag for flag in adapter.amx_cpu_flags if flag not in cpu_flags()]
    return f"the library's AMX code also uses {missing[0]}, which this CPU lacks" if missing else None


def _work(case: Case) -> int:
    """About how many blocks of 32 x 128 x 128 multiplications all the calls have."""
    slots = case.tokens * case.top_k
    blocks = sum(-(-rows // 128) * -(-columns // 128) for rows, columns in operation_of(case).matrix_shapes(case))
    return max(case.plan.draws, 1) * max(case.plan.layers, 1) * (min(slots, case.experts) + slots // 32) * blocks


def _planning_refusals(job: Job, budget: int) -> Iterator[Refusal]:
    if job.spec and (
        lacking := [name for name in job.case.description.features if name not in job.spec.adapter.features]
    ):
        yield Refusal(Ground.UNSUPPORTED, f"its adapter does not declare {' or '.join(lacking)} among its features")
    if job.spec and job.spec.process.emulated and (reason := why_not_emulated(job.spec.adapter)):
        yield Refusal(Ground.UNAVAILABLE, f"cannot emulate AMX: {reason}")
    if job.needs and (reason := job.needs.obstacle(job.may_be_given_tiles)):
        yield Refusal(Ground.UNAVAILABLE, reason)
    for flag in job.spec.adapter.cpu_flags if job.spec else ():
        if flag not in cpu_flags():
            yield Refusal(Ground.UNAVAILABLE, f"needs a CPU with {flag}")
    if reason := operation_of(job.case).why_unsupported(job.case):
        yield Refusal(Ground.UNSUPPORTED, reason)
    if job.spec and job.spec.adapter.interpreted() and _work(job.case) > MAX_INTERPRETED_WORK:
        yield Refusal(Ground.UNSUPPORTED, "it runs under an interpreter here, for which this case is too large")
    if job.memory > budget:
        need = f"needs {show_size(job.memory)} with {job.case.experts} experts"
        yield Refusal(_memory_ground(job), f"{need}, and the budget is {show_size(budget)}; raise --moe-memory")


def _live_refusals(job: Job, pool: WorkerPool, seat: int) -> Iterator[Refusal]:
    if seat and job.takes_the_card:
        cure = "`nvidia-smi -c DEFAULT` changes that"
        yield Refusal(Ground.UNAVAILABLE, f"builds cannot take turns on a GPU in exclusive-process mode; {cure}")
    if job.spec:
        if isinstance(library := pool.library(job, seat), str):
            yield Refusal(Ground.UNAVAILABLE, library)
            return
        if job.needs and (reason := job.needs.obstacle(pool.emulates_tiles(job, seat))):
            yield Refusal(Ground.UNAVAILABLE, reason)
        if reason := pool.why_unsupported(job, seat):
            yield Refusal(Ground.UNSUPPORTED, reason)
        if library.card and job.card_memory > (free := library.card.free_memory):
            need = f"needs {show_size(job.card_memory)} on the GPU"
            yield Refusal(_memory_ground(job), f"{need}, which has {show_size(free)} free")
    if job.memory > (room := pool.room()):
        yield Refusal(
            _memory_ground(job), f"needs {show_size(job.memory)}, and this machine has {show_size(room)} free"
        )


def why_not_projected(row: Row) -> Refusal | None:
    """Only timing shows this. Threads that share a core stall each other on every call, and scaling multiplies that."""
    wanted, cores = row.cores_wanted or 0, len(allowed_cpus())
    if row.projected and wanted > cores + 0.5:
        cause, cure = f"it keeps {wanted:.0f} threads busy on {cores} cores", "lower --moe-threads"
    elif row.projected and row.was_starved:
        cause, cure = "other programs took its cores throughout", "run it again when the machine is quieter"
    else:
        return None
    reason = f"{cause}, so a projected time would be far too long"
    return Refusal(Ground.UNAVAILABLE, f"{reason}; {cure}, or raise --moe-memory to fit the whole layer")
