"""The lines that say what this run is about to run on."""

import shlex
from collections.abc import Iterator, Sequence

from ..checkpoints.traces import recorded_layer
from ..core import hardware
from ..core.errors import KernelFailure, NotEmulated
from ..core.text import counted
from ..core.units import show_size
from ..emulation import amx
from ..emulation.ptx.choice import card_to_emulate
from ..kernels.base import UNKNOWN
from ..measure.admission import why_not_run
from ..measure.job import NO_KERNEL, Job
from ..measure.pool import WorkerPool
from ..measure.settings import Settings
from ..ops.forward import model_notes


def header(settings: Settings, pool: WorkerPool, jobs: Sequence[Job]) -> Iterator[str]:
    libraries: dict[object, Job] = {}
    for job in jobs:
        key = (job.spec.library, job.spec.adapter.requires, job.device, job.spec.process, job.spec.emulated_card)
        if job.spec is not NO_KERNEL and key not in libraries and not why_not_run(job, settings.budget):
            libraries[key] = job
            pool.worker(job).warm_up()
    scope, process = settings.scope, settings.process
    *fewer, most = sorted({spec.process.threads.count for spec in settings.specs} or {process.threads.count})
    threads = ", ".join([*map(str, fewer), counted(most, "thread")])
    setting = f"{scope.sweep} sweep, seed {scope.seed}, {threads}"
    yield f"{setting}, memory budget {show_size(settings.budget)}{', in process' if process.in_process else ''}"
    yield f"{hardware.cpu_name()}; {_amx(settings, jobs)}; {_gpu(settings, jobs)}"
    if "amx" in settings.emulated and (reason := amx.why_no_cpuid()):
        yield f"libraries that ask CPUID, such as torch, will not see the emulated tiles: {reason}"
    yield from (f"{glob} runs under {shlex.join(launcher)}" for glob, launcher in settings.launchers)
    yield from (note for model in scope.models for note in model_notes(model))
    if scope.trace:
        recorded = "routing and inputs" if scope.trace.hidden else "routing"
        tokens = counted(len(recorded_layer(scope.trace).ids), "token")
        yield f"cases marked `traced` replay the {recorded} of {tokens} in layer {scope.trace.layer} of the trace"
    elif scope.source and not scope.source.has_router:
        yield "the checkpoint's layer has no router by a known name, so routing is random"
    yield from dict.fromkeys(_library(pool, job) for job in libraries.values())


def _amx(settings: Settings, jobs: Sequence[Job]) -> str:
    if not hardware.why_unusable("amx"):
        return "AMX, which needs no emulating" if "amx" in settings.emulate else "AMX"
    if "amx" in settings.emulate:
        return "no AMX, and it cannot be emulated" if isinstance(amx.built(), str) else "amx (emulated)"
    tiled = {job.spec.adapter for job in jobs if job.needs and job.needs.marker == "amx"}
    flags = [{"avx512f", *adapter.amx_cpu_flags} for adapter in tiled]
    helps = flags and all(needed <= hardware.cpu_flags() for needed in flags)
    return "no AMX (--moe-emulate=amx checks tile code)" if helps else "no AMX"


def _gpu(settings: Settings, jobs: Sequence[Job]) -> str:
    name = "no GPU" if isinstance(gpu := hardware.gpu(), str) else gpu.name
    cards = {job.spec.emulated_card for job in jobs} - {None} or {card_to_emulate(settings.emulate)}
    return ", ".join([name, *sorted(f"{card.name} (emulated)" for card in cards if card)])


def _library(pool: WorkerPool, job: Job) -> str:
    name = job.spec.adapter.requires or job.spec.library
    try:
        library = pool.library(job)
    except KernelFailure:
        return f"{name} cannot be used"
    except NotEmulated:
        return f"{name} cannot be emulated here"
    if isinstance(library, str):
        return f"{name} cannot run here"
    named = name if library.version == UNKNOWN else f"{name} {library.version}"
    if card := job.spec.emulated_card:
        return f"{named} on {card.name} (emulated)" + (f", from {library.path}" if library.path else "")
    if library.version == library.build == UNKNOWN:
        return f"{name}, which gives no version"
    build = hardware.shown_isa(library.build, pool.emulated(job))
    return named if build == UNKNOWN else f"{named} on {build}"
