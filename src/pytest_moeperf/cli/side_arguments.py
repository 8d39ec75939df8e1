"""The arguments that `ab`, `history` and `bisect` share, and the workers and folders of their builds."""

import sys
from argparse import ArgumentParser, Namespace
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from pathlib import Path

from ..builds.scratch import clear_abandoned
from ..builds.sides import interpreter
from ..core.errors import BadInput
from ..measure.pool import WorkerPool
from ..stats.intervals import THRESHOLD
from .arguments import add_allowances, add_json, add_percent, add_time
from .kernels import workers

SIDE = "a git ref, a Python interpreter's path, or . for the working tree"


def add_side_arguments(parser: ArgumentParser, sides: str, seconds: int, each: str = "case") -> None:
    parser.usage = f"%(prog)s {sides} [options] [-- pytest arguments]"
    add_percent(parser, "--threshold", THRESHOLD, "the change that counts")
    parser.add_argument("--build", metavar="COMMAND", help="run in a copy of each commit, such as 'pip install .'")
    add_time(parser, seconds, f"the budget for each {each}")
    add_allowances(parser)
    add_json(parser)


def add_cache(parser: ArgumentParser) -> None:
    explanation = "of the builds (default: ~/.cache/moeperf)"
    parser.add_argument("--cache", type=Path, metavar="FOLDER", help=explanation)


def add_accuracy(parser: ArgumentParser) -> None:
    parser.add_argument("--no-accuracy", dest="accuracy", action="store_false", help="leave out the accuracy sweep")


@contextmanager
def building(options: Namespace, specs: Sequence[str]) -> Iterator[tuple[ExitStack, WorkerPool]]:
    """Temporary builds go on the stack, and outlive the workers. Nothing is written beside the user's sources."""
    if all(list(map(interpreter, specs))) and options.build:
        raise BadInput("--build is for git refs, and the sides are all interpreters")
    sys.dont_write_bytecode = True
    clear_abandoned()
    with workers() as pool, ExitStack() as stack:
        try:
            yield stack, pool
        finally:
            pool.close()
