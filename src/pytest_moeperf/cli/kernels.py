"""For the commands that run kernels: choosing them, and starting their workers."""

import sys
from argparse import ArgumentParser
from collections.abc import Iterator, Sequence
from contextlib import closing, contextmanager, redirect_stdout
from typing import Any

from ..core.errors import BadInput
from ..core.progress import ProgressBar
from ..emulation.ptx.choice import card_to_emulate
from ..emulation.ptx.start import pretend
from ..kernels.spec import KernelSpec
from ..measure.configure import select_from_here
from ..measure.options import (
    FAULTS,
    INTEROP_THREADS,
    KERNEL,
    LAUNCHER,
    LAYER,
    NUMA,
    PYTHON,
    THREADS,
    TIMEOUT,
    Option,
    Values,
    emulated_hardware,
)
from ..measure.pool import WorkerPool
from ..ops.case import DEFAULT_OPERATION
from .arguments import add_options, warn


def add_timing_options(parser: ArgumentParser) -> None:
    """Those of pytest's options that every command takes which times kernels on a model."""
    add_options(parser, LAYER, THREADS, INTEROP_THREADS, NUMA, PYTHON, LAUNCHER, TIMEOUT, FAULTS)


def refuse_several(values: Values, *options: Option[Any]) -> None:
    for option in options:
        texts = values.of(option).texts
        with values.blaming(option):
            if len(texts) > 1:
                raise BadInput(f"this command takes one, not {' and '.join(texts)}")


def chosen_kernels(choices: Sequence[str]) -> list[KernelSpec]:
    """With no choices, all that are registered and can be imported."""
    return select_from_here(KERNEL.split(choices) or ["*"])


def start_emulated_gpu(values: Values) -> None:
    """This comes before a kernel's module is imported, which may ask about the GPU."""
    if card := card_to_emulate(emulated_hardware(values)):
        pretend(card)


def one_kernel(choice: str, op: str = DEFAULT_OPERATION) -> KernelSpec:
    return only_kernel(chosen_kernels([choice]), choice, op)


def only_kernel(specs: Sequence[KernelSpec], choice: str, op: str = DEFAULT_OPERATION) -> KernelSpec:
    """Of a kernel's operations, this one if it has it."""
    titles = {spec.title for spec in specs}
    if len(titles) > 1:
        raise BadInput(f"it takes one setting of one kernel, and {choice} stands for {len(titles)}")
    return next((spec for spec in specs if spec.adapter.operation == op), specs[0])


@contextmanager
def workers(seconds: float = 0) -> Iterator[WorkerPool]:
    """The standard output is kept for the result, and the pool's progress bar counts down the time budget."""
    with closing(ProgressBar(seconds)) as bar, redirect_stdout(sys.stderr), closing(WorkerPool(bar)) as pool:
        try:
            yield pool
        finally:
            for line in pool.retried:
                warn(line)
