"""For the commands that run kernels: choosing them and their threads, and starting their workers."""

import re
import sys
from argparse import ArgumentParser, Namespace
from collections.abc import Iterator, Sequence
from contextlib import closing, contextmanager, redirect_stdout
from pathlib import Path

from ..core import machine
from ..core.errors import BadInput, one_of
from ..core.progress import ProgressBar
from ..formats import mix_of, parts_of
from ..kernels.registry import select
from ..kernels.spec import KernelSpec, Threads
from ..kernels.tunables import on_threads, thread_counts
from ..measure.pool import WorkerPool
from ..ops.case import DEFAULT_OPERATION
from .arguments import warn


def add_format_and_threads(parser: ArgumentParser, threads: str = "such as 8 or 1,2,4") -> None:
    parser.add_argument(
        "--format", default="", help="of the weights, or for pick several formats or file types, with commas"
    )
    parser.add_argument("--threads", metavar="COUNTS", help=f"{threads} (default: usable cores minus one)")


def chosen_kernels(choices: Sequence[str]) -> list[KernelSpec]:
    sys.path.append(str(Path.cwd()))
    return select(split_choices(choices) or ["*"])


def split_choices(choices: Sequence[str]) -> list[str]:
    return [choice for listed in choices for choice in listed.split(",")]


def one_kernel(choice: str, op: str = DEFAULT_OPERATION) -> KernelSpec:
    return only_kernel(chosen_kernels([choice]), choice, op)


def only_kernel(specs: Sequence[KernelSpec], choice: str, op: str) -> KernelSpec:
    """Of a kernel's operations, this one if it has it."""
    if len(titles := {spec.title for spec in specs}) > 1:
        raise BadInput(f"it takes one setting of one kernel, and {choice} stands for {len(titles)}")
    return next((spec for spec in specs if spec.adapter.operation == op), specs[0])


def one_format(spec: KernelSpec, options: Namespace) -> str:
    name = options.format or spec.adapter.formats[0]
    is_taken = spec.adapter.takes_format(name)
    return mix_of(parts_of(name)) if is_taken else one_of(f"format of {spec.name}", name, spec.adapter.formats)


def with_threads(specs: Sequence[KernelSpec], options: Namespace) -> list[KernelSpec]:
    try:
        counts = thread_counts(options.threads) if options.threads else [machine.default_threads()]
    except BadInput as error:
        raise BadInput(f"--threads: {error}") from error
    return on_threads(specs, [Threads(count, numa_nodes=tuple(machine.numa_nodes()[:count])) for count in counts])


def without_advice(reason: str) -> str:
    """A refusal may end by naming an option of pytest's, which a command does not have."""
    return re.sub(r"; (raise |use )?--moe-[^;]*", "", reason)


@contextmanager
def workers(seconds: float = 0) -> Iterator[WorkerPool]:
    """The standard output is kept for the result, and the pool's progress bar counts down the time budget."""
    with closing(ProgressBar(seconds)) as bar, redirect_stdout(sys.stderr), closing(WorkerPool(bar)) as pool:
        try:
            yield pool
        finally:
            for line in pool.retried:
                warn(line)
