"""`moeperf replay`: one call, in this very process."""

import faulthandler
import shlex
import sys
from argparse import ArgumentParser, Namespace
from collections.abc import Iterator
from contextlib import closing, suppress
from dataclasses import dataclass, replace
from pathlib import Path

from ..core import machine
from ..core.errors import BadInput, KernelFailure, by_machine
from ..core.outcome import Outcome
from ..core.progress import ProgressBar
from ..core.report import Finding, Report
from ..core.text import printable
from ..core.units import parse_seconds, show_error
from ..kernels.registry import registered
from ..kernels.spec import KernelSpec
from ..measure.admission import why_not_run
from ..measure.checks import bind, check
from ..measure.configure import settings_from
from ..measure.diagnosis import cause_of
from ..measure.dump import Dump, kernel_name, read_dump
from ..measure.job import Job
from ..measure.options import EMULATE, FORMAT, KERNEL, LAYER, MEMORY, MODEL, NUMA, THREADS, TOKENS, Values
from ..measure.pool import WorkerPool
from ..measure.script import NoScript, write_script
from ..measure.settings import Settings
from ..models.presets import EXAMPLE
from ..ops import Case
from ..ops.case import DEFAULT_OPERATION
from ..ops.forward import model_notes
from ..worker.host import Host
from .arguments import A_MODEL, add_json, add_option, add_options, checked, values_of
from .kernels import chosen_kernels, only_kernel, refuse_several, start_emulated_gpu
from .outputs import deliver

NOT_AGAIN = "The saved call failed, so the kernel has changed, or its fault depends on earlier calls or on chance."


@dataclass(frozen=True)
class Replayed:
    """The fields are the keys of the JSON."""

    kernel: str
    case: str
    right: bool = False
    error: float | None = None
    failure: str | None = None
    cause: str | None = None
    repeats: int = 0
    script: str | None = None
    """The command that runs it."""

    def lines(self) -> Iterator[str]:
        yield (
            self.failure
            or f"{self.kernel} is correct on {self.case}, with a kernel error of {show_error(self.error or 0)}."
        )
        if self.cause:
            yield f"Cause: {self.cause}"
        if self.script:
            yield f"Script: {self.script}"
        if self.repeats:
            yield f"The call was repeated {self.repeats:,} times."


def add_arguments(parser: ArgumentParser) -> None:
    add = parser.add_argument
    add("dump", help="a folder that --moe-dump wrote; or a kernel, to run it on a random case")
    add_option(parser, KERNEL, "the kernel to run on the dump (default: its own, if that is registered)")
    add("--loop", type=checked(parse_seconds), default=0, metavar="SECONDS", help="repeat the call, for a profiler")
    add("--script", action="store_true", help="shrink the dump's failure, and write a script for it beside the dump")
    add_option(parser, TOKENS, "of a random case (default: 1)")
    add_option(parser, MODEL, f"{A_MODEL} (default: {EXAMPLE})")
    add_option(parser, FORMAT, "of the weights (default: the kernel's first)")
    add_option(parser, THREADS, "one count (default: the dump's, or usable cores minus one)")
    add_option(parser, EMULATE, "h100, b200, l40s, cuda or none (default: the dump's GPU, or cuda if there is no GPU)")
    add_options(parser, LAYER, NUMA, MEMORY)
    add_json(parser)


def run(options: Namespace) -> int:
    # The call runs in this process, so a crash would otherwise end it without a word.
    faulthandler.enable(sys.__stderr__ or sys.stderr)
    values = values_of(options)
    refuse_several(values, TOKENS, MODEL, FORMAT)
    with values.blaming(THREADS):
        if len(values.one(THREADS)) > 1:
            raise BadInput(f"one call takes one count, not {values.of(THREADS).texts[0]}")
    dump = read_dump(Path(options.dump)) if Path(options.dump).exists() or "/" in options.dump else None
    if options.script and (options.loop or not dump):
        raise BadInput("--script takes a dump that --moe-dump wrote, and no --loop")
    if dump and dump.emulated_gpu:
        values = values.with_default(EMULATE, dump.emulated_gpu)
    start_emulated_gpu(values)
    # A script is wanted for crashes too, which only a worker survives.
    job, settings = _dumped_job(dump, values, not options.script) if dump else _random_job(options.dump, values)
    with closing(ProgressBar()) as bar, closing(WorkerPool(bar)) as pool:
        refusal = why_not_run(job, settings.budget, pool)
        if refusal:
            raise BadInput(f"{job.spec.title} cannot run {job.case}: {refusal.reason}")
        report = replay(job, dump, options.loop, pool, settings if options.script else None)
    return deliver(report, "\n".join([*report.result.lines(), *report.remarks()]), options)


def _dumped_job(dump: Dump, values: Values, in_process: bool) -> tuple[Job, Settings]:
    """A dump has its size already, so by default only the machine limits that."""
    if any(option in values for option in (TOKENS, FORMAT, MODEL, LAYER)):
        raise BadInput("a dump has its own case, so it takes no --tokens, --format, --model or --layer")
    # A dump may come from a stranger, so nothing is imported on its word.
    if KERNEL not in values and dump.kernel.partition("@")[0] not in {spec.name for spec in registered()}:
        option = printable(shlex.quote(f"--kernel={dump.kernel}"))
        raise BadInput(f"the dump's kernel is not a registered one; if you trust its code, give {option}")
    settings = settings_from(values.with_default(KERNEL, dump.kernel), in_process=in_process)
    spec = _kernel_of(settings, dump.case.op, values)
    if THREADS not in values and NUMA not in values:
        spec = spec.with_process(threads=replace(spec.process.threads, count=dump.threads, numa_nodes=dump.numa_nodes))
    # Another kernel or another GPU may number its configs in another way.
    is_as_dumped = dump.kernel == kernel_name(spec) and values.of(EMULATE).is_default
    job = Job(dump.case, spec, config=dump.config if is_as_dumped else None)
    return job, replace(settings, budget=values.one(MEMORY) or machine.total_memory())


def _random_job(choice: str, values: Values) -> tuple[Job, Settings]:
    values = values.with_default(KERNEL, choice).with_default(MODEL, EXAMPLE).with_default(TOKENS, "1")
    try:
        chosen_kernels(values.all(KERNEL))
    except BadInput as error:
        raise BadInput(f"there is no folder {choice}, and {error}") from None
    settings = settings_from(values, in_process=True)
    spec = _kernel_of(settings, DEFAULT_OPERATION, values)
    case = Case(
        op=spec.adapter.operation,
        model=settings.scope.models[0],
        format=(settings.formats or spec.adapter.formats)[0],
        tokens=values.all(TOKENS)[0],
    )
    planner = replace(settings, specs=[spec]).planner
    return planner.size(Job(case.planned(draws=1, layers=1), spec), timed=True), settings


def _kernel_of(settings: Settings, op: str, values: Values) -> KernelSpec:
    spec = only_kernel(settings.specs, ",".join(settings.named), op)
    return spec if EMULATE in values else spec.emulating(["cuda"])


def replay(job: Job, dump: Dump | None, loop: float, pool: WorkerPool, scripting: Settings | None) -> Report[Replayed]:
    """With `scripting`, a dump that fails gets a script."""

    def batches() -> list[object]:
        """A failure makes the pool generate the weights again, so the saved ones are put back before each use."""
        if dump:
            dump.restored(pool.inputs.weights(job.case), "weights")
        return [dump.restored(batch, "batch") if dump else batch for batch in pool.inputs.batches(job.case)]

    notes = list(model_notes(job.case.model))
    emulated = pool.emulated(job)
    if emulated:
        hardware = f"The {job.spec.emulated_card.name}" if job.spec.emulated_card else emulated.upper()
        notes.append(f"{hardware} is emulated, so a profile would show the emulator.")
    checked_call = check(job, pool, batches())
    if by_machine(checked_call.failure):
        raise checked_call.blame
    if checked_call.failure:
        batches()
        cause = None if loop else cause_of(checked_call, pool)
        replayed = Replayed(job.spec.title, str(job.case), failure=str(checked_call.blame), cause=cause)
        if dump and scripting:
            try:
                script = write_script(checked_call, scripting, pool, dump.folder)
            except NoScript as reason:
                raise BadInput(f"{checked_call.blame}\nNo script: {reason}") from reason
            replayed = replace(replayed, script=script.command)
            notes.append(f"The script runs {script.contents}.")
    else:
        replayed = Replayed(job.spec.title, str(job.case), right=True, error=checked_call.verdicts[-1].rel_error)
        if dump and dump.kernel == kernel_name(job.spec):
            notes.append(NOT_AGAIN)
    if loop:
        with suppress(KernelFailure):
            bind(job, pool, batches())
            replayed = replace(replayed, repeats=pool.worker(job).call(Host.repeat, loop))
    return Report(replayed, [Finding(Outcome.CORRECT if replayed.right else Outcome.WRONG)], notes)
