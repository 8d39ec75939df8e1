"""The arguments that `ab`, `history` and `bisect` share, and the workers and folders of their builds."""

import sys
from argparse import ArgumentParser, Namespace
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from pathlib import Path

from ..builds.cache import remove_unused
from ..builds.sides import ready_made
from ..core.errors import BadInput
from ..core.machine import cache_folder
from ..measure.pool import WorkerPool
from ..plugin.locating import locate_benchmarks
from ..stats.intervals import THRESHOLD
from .arguments import add_allowances, add_json, add_percent, add_time
from .kernels import workers

SIDE = "a build folder, a git ref, . for the working tree, or a Python interpreter's path"


def add_side_arguments(parser: ArgumentParser, sides: str, seconds: int, each: str = "case") -> None:
    parser.usage = f"%(prog)s {sides} [options] [-- pytest arguments]"
    add_percent(parser, "--threshold", THRESHOLD, "the change that counts")
    parser.add_argument("--build", metavar="COMMAND", help="run in a copy of each commit, such as 'pip install .'")
    parser.add_argument("--cache", type=Path, metavar="FOLDER", help="of the builds (default: ~/.cache/moeperf)")
    add_time(parser, seconds, f"the budget for each {each}")
    add_allowances(parser)
    add_json(parser)


def add_accuracy(parser: ArgumentParser) -> None:
    parser.add_argument("--no-accuracy", dest="accuracy", action="store_false", help="leave out the accuracy sweep")


@contextmanager
def building(options: Namespace, specs: Sequence[str]) -> Iterator[tuple[ExitStack, WorkerPool]]:
    """Bad usage is refused here, before the first build. Builds go on the stack, and outlive the workers."""
    ready = [*map(ready_made, specs)]
    if all(ready) and options.build:
        raise BadInput("--build is for git refs, and the sides are all folders or interpreters")
    # Nothing is written beside the user's sources.
    sys.dont_write_bytecode = True
    # An adapter may come with its library, and the cases come from the latest.
    sys.path += [str(side.build) for side in reversed(ready) if side and side.build]
    options.cache = options.cache or cache_folder()
    remove_unused(options.cache)
    with workers() as pool, ExitStack() as stack:
        storage = [f"--benchmark-storage={options.storage}"] if getattr(options, "storage", None) else []
        options.search = locate_benchmarks(options.command, [*storage, *options.pytest_arguments])
        try:
            yield stack, pool
        finally:
            pool.close()
