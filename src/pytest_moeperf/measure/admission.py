"""The one place that decides whether a kernel gets a case."""

import os
import platform
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from itertools import chain

from ..core.errors import CouldNotRun, NotEmulated, cannot_emulate
from ..core.hardware import cpu_flags
from ..core.machine import allowed_cpus, total_memory
from ..core.outcome import Ground
from ..core.row import Row
from ..core.units import show_size
from ..emulation import amx
from ..formats import get_format
from ..kernels.base import Kernel
from ..kernels.declared import why_lacking_a_feature, why_not_claimed
from ..ops import operation_of
from ..ops.base import formats_of
from ..ops.case import PATTERNS
from ..ops.forward import describe_layer
from ..ops.rounding import DTYPE_NAMES
from ..worker import guarded_heap
from ..worker.guard_pages import are_watched
from .job import NO_KERNEL, Job, fit_together, memory_together
from .pool import WorkerPool

# An emulator takes up to a tenth of a second over the smallest call.
MAX_EMULATED_SOAK = 100
EMULATED = "{} is emulated, so a time would mean nothing"


@dataclass(frozen=True)
class Refusal:
    ground: Ground
    reason: str


def blocked_by(error: NotEmulated | CouldNotRun) -> Refusal:
    reason = cannot_emulate("cuda", error) if isinstance(error, NotEmulated) else str(error)
    return Refusal(Ground.BLOCKED, reason)


def why_not_run(job: Job, budget: int | None = None, pool: WorkerPool | None = None) -> Refusal | None:
    """Returns None if the job runs.

    The job alone settles whether it applies. With a budget, the answer covers all that can be known before a worker
    starts. With a pool as well, the kernel's library is asked too.
    """
    if reason := _why_inapplicable(job):
        return Refusal(Ground.INAPPLICABLE, reason)
    if budget is None:
        return None
    try:
        return next(chain(_planning_refusals(job, budget), _live_refusals(job, pool) if pool else ()), None)
    except NotEmulated as gap:
        return blocked_by(gap)


def _why_inapplicable(job: Job) -> str | None:
    case, adapter, weight_format = job.case, job.spec.adapter, get_format(job.case.format)
    has_kernel = job.spec is not NO_KERNEL
    if case.group and not weight_format.group:
        return f"{case.format} weights have no groups"
    if has_kernel and (reason := why_not_claimed(adapter, case)):
        return reason
    if any(case.weights not in (*part.styles, *PATTERNS) for part in formats_of(case)):
        return f"{case.format} cannot express {case.weights} weights"
    if (case.threads or case.fence != "none") and (not has_kernel or job.is_for_a_gpu):
        return "threads and guard pages are for kernels on the CPU"
    if case.layout != "dense" and not operation_of(case).takes_ids:
        return f"{case.op} has only the dense layout"
    if case.activations == "very_large" and _holds_fp16(job):
        return "fp16 cannot hold the results of very large activations"
    has_fp16_scales = case.weights == "wide_scales" and adapter.arithmetic_for(case).activation_scales == "fp16"
    if has_fp16_scales and operation_of(case).products > 1:
        return "fp16 cannot scale what such weights make of the activations"
    if case.source and not (case.weights == "drawn" and operation_of(case).takes_checkpoint):
        return "the case is about synthetic weights, or about a routed GEMM, so a checkpoint cannot serve it"
    takes_gate_matrix = not operation_of(case).activates and len(operation_of(case).matrix_shapes(case)) > 1
    if case.source and takes_gate_matrix and not describe_layer(case.model).gated:
        return f"{case.op} needs a gate matrix, and this checkpoint has none"
    return None


def _holds_fp16(job: Job) -> bool:
    declared = job.spec.adapter.arithmetic_for(job.case)
    batch = DTYPE_NAMES[get_format(job.case.format).activation_dtype]
    return "fp16" in (batch, declared.activations, declared.intermediates)


def _memory_ground(needed: int, installed: int) -> Ground:
    """Other programs are to blame only for what would fit without them."""
    return Ground.BUSY if needed <= installed else Ground.TOO_LARGE


def why_not_emulated(adapter: type[Kernel], hardware: str) -> Refusal | None:
    def refusal(ground: Ground, reason: str) -> Refusal:
        return Refusal(ground, cannot_emulate(hardware, reason))

    if hardware == "cuda":
        return None
    if isinstance(problem := amx.built(), str):
        return refusal(Ground.BLOCKED if platform.machine() == "x86_64" else Ground.NO_HARDWARE, problem)
    if missing := [flag for flag in adapter.amx_cpu_flags if flag not in cpu_flags()]:
        return refusal(Ground.NO_HARDWARE, f"the library's AMX code also uses {missing[0]}, which this CPU lacks")
    return None


def _planning_refusals(job: Job, budget: int) -> Iterator[Refusal]:
    adapter, hardware = job.spec.adapter, job.spec.process.emulated
    if hardware and (refusal := why_not_emulated(adapter, hardware)):
        yield refusal
    if job.needs and (reason := job.obstacle(job.needs)):
        yield Refusal(Ground.NO_HARDWARE, reason)
    for flag in adapter.cpu_flags:
        if flag not in cpu_flags():
            yield Refusal(Ground.NO_HARDWARE, f"needs a CPU with {flag}")
    if reason := why_lacking_a_feature(adapter, job.case):
        yield Refusal(Ground.UNSUPPORTED, reason)
    if reason := operation_of(job.case).why_unsupported(job.case):
        yield Refusal(Ground.UNSUPPORTED, reason)
    if job.case.threads not in (0, job.spec.process.threads.count):
        yield Refusal(Ground.UNSUPPORTED, f"in pytest's own process it needs --moe-threads={job.case.threads}")
    if job.case.fence != "none" and not are_watched():
        yield Refusal(Ground.UNSUPPORTED, "this system does not say which pages were read")
    if job.case.fence == "malloc" and job.spec.process.in_process:
        yield Refusal(Ground.UNSUPPORTED, "only a worker can have guard pages after its malloc's blocks")
    elif job.case.fence == "malloc" and isinstance(problem := guarded_heap.built(), str):
        yield Refusal(Ground.UNSUPPORTED, f"no guard pages can follow malloc's blocks: {problem}")
    if job.case.soak > MAX_EMULATED_SOAK and hardware:
        yield Refusal(Ground.UNSUPPORTED, "it is emulated here, which is too slow for a soak")
    if job.memory > budget:
        need = f"needs {show_size(job.memory)} with {job.case.experts} experts"
        yield Refusal(Ground.TOO_LARGE, f"{need}, and the budget is {show_size(budget)}; raise --moe-memory")


def _live_refusals(job: Job, pool: WorkerPool) -> Iterator[Refusal]:
    if job.spec is not NO_KERNEL:
        library = pool.library(job)
        if isinstance(library, str):
            yield Refusal(Ground.UNAVAILABLE, library)
            return
        if job.needs and (reason := job.needs.obstacle(pool.emulated(job))):
            yield Refusal(Ground.NO_HARDWARE, reason)
        if reason := pool.why_unsupported(job):
            yield Refusal(Ground.UNSUPPORTED, reason)
        if library.gpu and job.gpu_memory > (free := library.gpu.free_memory):
            need = f"needs {show_size(job.gpu_memory)} on the GPU"
            ground = _memory_ground(job.gpu_memory, library.gpu.total_memory)
            yield Refusal(ground, f"{need}, which has {show_size(free)} free")
    if job.memory > (room := pool.room()):
        need = f"needs {show_size(job.memory)}"
        yield Refusal(
            _memory_ground(job.memory, total_memory()), f"{need}, and this machine has {show_size(room)} free"
        )


def why_not_timed(job: Job, pool: WorkerPool) -> Refusal | None:
    """Why a job that runs would give a time that means nothing."""
    if os.environ.get("TRITON_INTERPRET", "").lower() in ("1", "true", "on", "yes", "y"):
        return Refusal(Ground.BLOCKED, "TRITON_INTERPRET is set, so a time could be the interpreter's; unset it")
    if job.spec.process.threads.share_a_core:
        return Refusal(Ground.NO_HARDWARE, "its threads share one core here, so a time would mean nothing")
    return Refusal(Ground.NO_HARDWARE, EMULATED.format(hardware.upper())) if (hardware := pool.emulated(job)) else None


def why_not_ranked(job: Job, rivals: Iterable[Job], budget: int) -> str | None:
    """Why it cannot be interleaved with one of its rivals, without which their times may not be compared."""
    rival = next((rival for rival in rivals if not fit_together([rival, job], budget)), None)
    if rival is None:
        return None
    pair, name = [rival, job], rival.spec.title
    if job.takes_the_gpu:
        return "the GPU is in exclusive-process mode; `nvidia-smi -c DEFAULT` lets kernels share it"
    if memory_together(pair) <= budget:
        return f"it needs {show_size(job.gpu_memory + rival.gpu_memory)} on the GPU together with {name}"
    need = f"it needs {show_size(memory_together(pair))} together with {name}"
    return f"{need}, and the budget is {show_size(budget)}; raise --moe-memory"


def why_not_projected(row: Row) -> Refusal | None:
    """Only timing shows this. Threads that share a core stall each other on every call, and scaling multiplies that."""
    wanted, cores, advice = row.cores_wanted or 0, len(allowed_cpus()), "so a projected time would be far too long"
    if row.projected and wanted > cores + 0.5:
        return Refusal(Ground.BLOCKED, f"it keeps {wanted:.0f} threads busy on {cores} cores, {advice}; use fewer")
    if row.projected and row.was_starved:
        return Refusal(Ground.BUSY, f"other programs took its cores throughout, {advice}; try again later")
    return None
