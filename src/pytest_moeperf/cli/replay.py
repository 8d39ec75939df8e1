"""`moeperf replay`: one call, in this very process."""

import faulthandler
import shlex
import sys
from argparse import ArgumentParser, Namespace
from collections.abc import Iterator
from contextlib import closing, suppress
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path

from ..core.errors import BadInput, KernelFailure, by_machine
from ..core.machine import default_budget, total_memory
from ..core.outcome import Outcome, exit_status
from ..core.progress import ProgressBar
from ..core.text import printable
from ..core.units import parse_seconds, show_error
from ..kernels.registry import registered, select
from ..kernels.spec import KernelSpec
from ..measure.admission import why_not_run
from ..measure.checks import bind, check
from ..measure.diagnosis import cause_of
from ..measure.dump import Dump, kernel_name, read_dump
from ..measure.job import Job
from ..measure.plan import Planner
from ..measure.pool import WorkerPool
from ..models.presets import EXAMPLE, parse_model
from ..ops import Case
from ..ops.forward import model_notes
from ..worker.host import Host
from .arguments import MAX_TOKENS, MODEL, add_json, checked, count_from, print_result
from .kernels import add_format_and_threads, one_format, one_kernel, only_kernel, with_threads

NOT_AGAIN = "The saved call failed, so the kernel has changed, or its fault depends on earlier calls or on chance."


@dataclass
class Replayed:
    kernel: str
    case: str
    right: bool = False
    error: float | None = None
    failure: str | None = None
    cause: str | None = None
    repeats: int = 0
    notes: list[str] = field(default_factory=list)

    def lines(self) -> Iterator[str]:
        yield self.failure or f"{self.kernel} is right on {self.case}, with an error of {show_error(self.error or 0)}."
        if self.cause:
            yield f"Cause: {self.cause}"
        if self.repeats:
            yield f"The call was repeated {self.repeats:,} times."
        yield from self.notes


def add_arguments(parser: ArgumentParser) -> None:
    add = parser.add_argument
    add("dump", help="a folder that --moe-dump wrote; or a kernel, to run it on a drawn case")
    add("--kernel", help="the kernel to run on the dump (default: its own, if that is registered)")
    add("--loop", type=checked(parse_seconds), default=0, metavar="SECONDS", help="repeat the call, for a profiler")
    add("--tokens", type=count_from(1, MAX_TOKENS), metavar="N", help="of a drawn case (default: 1)")
    add("--model", help=f"{MODEL} (default: {EXAMPLE})")
    add_format_and_threads(parser, "such as 8")
    add_json(parser)


def run(options: Namespace) -> int:
    # The call runs in this process, so a crash would otherwise end it without a word.
    faulthandler.enable(sys.__stderr__ or sys.stderr)
    dump = read_dump(Path(options.dump)) if Path(options.dump).exists() or "/" in options.dump else None
    if "," in (options.threads or ""):
        raise BadInput(f"--threads: one call takes one count, not {options.threads}")
    job = _dumped_job(dump, options) if dump else _drawn_job(options)
    with closing(ProgressBar()) as bar, closing(WorkerPool(bar)) as pool:
        found = replay(
            Job(job.case, job.spec.emulating(["cuda"]).with_process(in_process=True)), dump, options.loop, pool
        )
    print_result(found.lines(), "\n", asdict(found), options)
    return exit_status([Outcome.RIGHT if found.right else Outcome.WRONG])


def _dumped_job(dump: Dump, options: Namespace) -> Job:
    if options.tokens or options.format or options.model:
        raise BadInput("a dump has its own case, so it takes no --tokens, --format or --model")
    kernel = one_kernel(options.kernel, dump.case.op) if options.kernel else _registered_kernel(dump)
    (spec,) = with_threads([kernel], options)
    threads = replace(spec.process.threads, count=dump.threads, numa_nodes=dump.numa_nodes)
    return Job(dump.case, spec if options.threads else spec.with_process(threads=threads))


def _registered_kernel(dump: Dump) -> KernelSpec:
    """A dump may come from a stranger, so nothing is imported on its word, and the working folder is not searched."""
    if dump.kernel.partition("@")[0] not in {spec.name for spec in registered()}:
        option = printable(shlex.quote(f"--kernel={dump.kernel}"))
        raise BadInput(f"the dump's kernel is not a registered one; if you trust its code, give {option}")
    return only_kernel(select([dump.kernel]), dump.kernel, dump.case.op)


def _drawn_job(options: Namespace) -> Job:
    try:
        kernel = one_kernel(options.kernel or options.dump)
    except BadInput as error:
        raise BadInput(f"there is no folder {options.dump}, and {error}") from None
    (spec,), model = with_threads([kernel], options), parse_model(options.model or EXAMPLE)
    case = Case(op=spec.adapter.operation, model=model, format=one_format(spec, options), tokens=options.tokens or 1)
    return Planner([spec], (), default_budget()).size(Job(case.planned(draws=1, layers=1), spec), timed=True)


def replay(job: Job, dump: Dump | None, loop: float, pool: WorkerPool) -> Replayed:
    if refusal := why_not_run(job, total_memory(), pool):
        raise BadInput(f"{job.spec.title} cannot run {job.case}: {refusal.reason}")
    found = Replayed(job.spec.title, str(job.case), notes=[*model_notes(job.case.model)])
    if hardware := pool.emulated(job):
        found.notes.append(f"{hardware.upper()} is emulated, so a profile would show the emulator.")

    def batches() -> list[object]:
        """A failure makes the pool draw the weights again, so the saved ones are put back before each use."""
        if dump:
            dump.restored(pool.inputs.weights(job.case), "weights")
        return [dump.restored(batch, "batch") if dump else batch for batch in pool.inputs.batches(job.case)]

    if by_machine((checked_call := check(job, pool, batches())).failure):
        raise checked_call.blame
    if checked_call.failure:
        batches()
        found.failure, found.cause = str(checked_call.blame), None if loop else cause_of(checked_call, pool)
    else:
        found.right, found.error = True, checked_call.verdicts[-1].rel_error
        found.notes += [NOT_AGAIN] if dump and dump.kernel == kernel_name(job.spec) else []
    if loop:
        with suppress(KernelFailure):
            bind(job, pool, batches())
            found.repeats = pool.worker(job).call(Host.repeat, loop)
    return found
