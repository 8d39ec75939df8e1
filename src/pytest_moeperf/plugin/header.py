"""The lines that say what this run is about to run on."""

import shlex
from collections.abc import Iterator, Sequence

from .. import hardware
from ..checkpoints.traces import recorded_layer
from ..errors import KernelFailure
from ..kernels.base import UNKNOWN
from ..ops.forward import model_notes
from ..runner.admission import why_not_run
from ..runner.job import Job
from ..runner.pool import WorkerPool
from ..text import counted
from ..units import show_size
from ..worker import amx_emulator
from .settings import Settings


def header(settings: Settings, pool: WorkerPool, jobs: Sequence[Job]) -> Iterator[str]:
    libraries: dict[object, Job] = {}
    for job in jobs:
        key = job.spec and (job.spec.library, job.spec.adapter.requires, job.device, job.spec.process)
        if key and key not in libraries and not why_not_run(job, settings.budget):
            libraries[key] = job
            pool.worker(job).warm_up()
    scope, process, gpu = settings.scope, settings.process, hardware.gpu()
    *fewer, most = sorted({spec.process.threads.count for spec in settings.specs} or {process.threads.count})
    threads = ", ".join([*map(str, fewer), counted(most, "thread")])
    setting = f"{scope.sweep} sweep, seed {scope.seed}, {threads}"
    yield f"{setting}, budget {show_size(settings.budget)}{', in process' if process.in_process else ''}"
    yield f"{hardware.cpu_name()}; {_amx(settings)}; {'no GPU' if isinstance(gpu, str) else gpu.name}"
    if process.emulated and (reason := amx_emulator.why_no_cpuid()):
        yield f"libraries that ask CPUID, such as torch, will not see the emulated tiles: {reason}"
    yield from (f"{glob} runs under {shlex.join(launcher)}" for glob, launcher in settings.launchers)
    yield from (note for model in scope.models for note in model_notes(model))
    if scope.trace:
        recorded = "routing and inputs" if scope.trace.hidden else "routing"
        tokens = counted(len(recorded_layer(scope.trace).ids), "token")
        yield f"cases marked `traced` replay the {recorded} of {tokens} in layer {scope.trace.layer} of the trace"
    elif scope.source and not scope.source.has_router:
        yield "the checkpoint's layer has no router by a known name, so routing is drawn"
    yield from dict.fromkeys(_library(pool, job) for job in libraries.values())


def _amx(settings: Settings) -> str:
    if not hardware.why_unusable("amx"):
        return "AMX, which needs no emulating" if settings.emulate else "AMX"
    if settings.emulate:
        return "no AMX, and it cannot be emulated" if isinstance(amx_emulator.built(), str) else "amx (emulated)"
    return "no AMX" + ("" if "avx512f" not in hardware.cpu_flags() else " (--moe-emulate=amx checks tile code)")


def _library(pool: WorkerPool, job: Job) -> str:
    assert job.spec is not None
    name = job.spec.adapter.requires or job.spec.library
    try:
        library = pool.library(job)
    except KernelFailure:
        return f"{name} cannot be used"
    if isinstance(library, str):
        return library.partition(";")[0]
    if library.version == library.build == UNKNOWN:
        return f"{name}, whose adapter gives no version"
    named = name if library.version == UNKNOWN else f"{name} {library.version}"
    build = hardware.shown_isa(library.build, pool.emulates_tiles(job))
    return named if build == UNKNOWN else f"{named} on {build}"
