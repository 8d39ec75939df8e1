"""The arguments that `ab`, `history` and `bisect` share, and the workers and folders of their builds."""

import sys
from argparse import ArgumentParser, Namespace
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, closing, contextmanager
from dataclasses import dataclass, replace
from pathlib import Path

from ...builds.cache import remove_unused
from ...builds.prepare import Build, prepared, ready_made
from ...core.errors import BadInput
from ...core.machine import cache_folder
from ...measure.pool import WorkerPool
from ...measure.settings import Settings
from ...runner.collection import Collection, collect_benchmarks
from ...runner.process import PytestRunner
from ...stats.intervals import THRESHOLD
from ..arguments import add_allowances, add_json, add_percent, add_time
from ..kernels import workers

BUILD_HELP = "a build folder, a git ref, . for the working tree, or a Python interpreter's path"


def add_build_arguments(parser: ArgumentParser, operands: str, seconds: int, unit: str = "case") -> None:
    parser.usage = f"%(prog)s {operands} [options] [-- pytest arguments]"
    add_percent(parser, "--threshold", THRESHOLD, "the change that counts")
    parser.add_argument("--build", metavar="COMMAND", help="run in a copy of each commit, such as 'pip install .'")
    parser.add_argument("--cache", type=Path, metavar="FOLDER", help="of the builds (default: ~/.cache/moeperf)")
    add_time(parser, seconds, f"the budget for each {unit}")
    add_allowances(parser)
    add_json(parser)
    parser.add_argument("--no-accuracy", dest="accuracy", action="store_false", help="leave out the accuracy sweep")


@dataclass(frozen=True)
class Workbench:
    """What a command that compares builds works with."""

    collection: Collection
    runner: PytestRunner
    pool: WorkerPool
    prepare: Callable[[str], Build]
    """What it builds stays until the workers have ended."""

    @property
    def settings(self) -> Settings:
        return self.collection.settings


@contextmanager
def workbench(options: Namespace, specs: Sequence[str], known_faults: bool = False) -> Iterator[Workbench]:
    """Bad usage is refused here, before the first build.

    Known faults go by a version, which an edit does not change. So builds are run to see which faults they have.
    """
    ready = [*map(ready_made, specs)]
    if all(ready) and options.build:
        raise BadInput("--build is for git refs, and the builds are all folders or interpreters")
    # Nothing is written beside the user's sources.
    sys.dont_write_bytecode = True
    # An adapter may come with its library, and the cases come from the latest.
    sys.path += [str(build.folder) for build in reversed(ready) if build and build.folder]
    options.cache = options.cache or cache_folder()
    remove_unused(options.cache)
    storage = [f"--benchmark-storage={options.storage}"] if getattr(options, "storage", None) else []
    with ExitStack() as stack, closing(PytestRunner()) as runner, workers() as pool:

        def prepare(spec: str) -> Build:
            return stack.enter_context(prepared(spec, options.build, options.cache))

        collection = collect_benchmarks(options.command, [*storage, *options.pytest_arguments], runner, pool)
        if not known_faults:
            collection = replace(collection, settings=collection.settings.without_known_faults())
        yield Workbench(collection, runner, pool, prepare)
