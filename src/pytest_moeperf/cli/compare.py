"""`moeperf compare`: two saved runs, case by case."""

from argparse import ArgumentParser, Namespace
from collections.abc import Mapping
from dataclasses import asdict, replace

from ..core.outcome import Outcome
from ..render.comparison import FORMATS
from ..runs.comparison import Comparison, compare_runs
from ..runs.gate import decide, stopped_in
from ..runs.storage import Storage
from ..stats.intervals import THRESHOLD
from .arguments import SAVED_RUN, add_allowances, add_json, add_percent, add_storage, warn
from .outputs import write_json


def add_arguments(parser: ArgumentParser) -> None:
    for name in ("base", "new"):
        parser.add_argument(name, help=SAVED_RUN)
    add_percent(parser, "--threshold", THRESHOLD, "the change that counts")
    add_output_format(parser)
    add_allowances(parser, (Outcome.LOST, Outcome.UNCLEAR, Outcome.LESS_ACCURATE))
    add_json(parser)
    add_storage(parser)
    parser.add_argument("--allow-other-hardware", action="store_true", help="compare runs from different machines")


def add_output_format(parser: ArgumentParser) -> None:
    parser.add_argument("--format", choices=FORMATS, default="terminal", help="of the standard output")


def run(options: Namespace) -> int:
    storage = Storage(options.storage, warn)
    base, new = storage.baseline(options.base), storage.find(options.new)
    override = None if options.allow_other_hardware else "--allow-other-hardware"
    found = compare_runs(base, new, options.threshold, override, storage.latest())
    return print_comparison(found, stopped_in(max(new, key=lambda run: run.saved).status), options)


def print_comparison(found: Comparison, problems: Mapping[str, Outcome], options: Namespace) -> int:
    """Returns the exit status."""
    decision = decide(found.cases, found.unmatched, problems, found.threshold, options.allowed)
    found = replace(found, notes=found.notes + decision.notes, broken=decision.broken)
    print(FORMATS[options.format](found), end="", flush=True)
    write_json(asdict(found), options.json)
    return decision.status
