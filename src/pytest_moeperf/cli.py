"""The `moeperf` command. Exit 0: fine. 1: slower or wrong. 2: bad usage, or nothing was compared."""

import argparse
import re
import shutil
import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, redirect_stdout, suppress
from dataclasses import asdict
from functools import partial
from importlib.metadata import version
from pathlib import Path

from .commands import questions
from .commands.arguments import checked, chosen_kernels, number, output_file, print_result, write_json
from .endings import interrupt_when_told_to_end
from .errors import BadInput
from .history.comparison import Comparison, compare_runs
from .history.evidence import THRESHOLD, parse_threshold
from .history.git import commit_of, commits_in
from .history.scratch import clear_abandoned
from .history.sides import BuildFailed, Side, cached, interpreter, kernel_side, prepared
from .history.storage import DEFAULT_FOLDER, Storage
from .history.tables import FORMATS
from .machine import cache_folder
from .memory import BUDGETS
from .models.model import MAX_RANKS, rank_share
from .models.presets import parse_model
from .text import printable, table_width
from .units import parse_seconds, parse_size

INTERRUPTED = 130
PICTURE = "an .html page, or an .svg or .png of its charts"
# Each build of a history has a Python process of its own for as long as the command runs.
MOST_BUILDS = 64
KERNEL = re.compile(r"([a-z_]\w*(\.[A-Za-z_]\w*)+|[\w.]+:\w+)(@.+)?")
RANGE = re.compile(r"(?<!/)\.\.(?!/)")


def main(arguments: Sequence[str] | None = None) -> int:
    given = list(sys.argv[1:] if arguments is None else arguments)
    runs_pytest = given[:1] in (["ab"], ["history"], ["bisect"])
    split = given.index("--") if runs_pytest and "--" in given else len(given)
    parser = _parser()
    options, unknown = parser.parse_known_args(given[:split], argparse.Namespace(pytest_arguments=given[split + 1 :]))
    if unknown:
        advice = "; arguments for pytest go after --" if runs_pytest else ""
        parser.error(f"unrecognized arguments: {' '.join(unknown)}{advice}")
    try:
        return int(options.command(options))
    except (BadInput, OSError) as error:
        print(f"moeperf: {error}", file=sys.stderr)
        return 2
    except KeyboardInterrupt:
        # A file from an earlier run must not pass for this one's result.
        if runs_pytest and options.json:
            with suppress(OSError):
                write_json({"broken": True, "notes": ["The command was interrupted before it had a result."]}, options)
        print("moeperf: interrupted", file=sys.stderr)
        return INTERRUPTED


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="moeperf",
        description="Inspect and compare Mixture-of-Experts kernels.",
        epilog=str(__doc__).partition(". ")[2],
    )
    parser.add_argument("--version", action="version", version=version("pytest-moeperf"))
    commands = parser.add_subparsers(required=True, metavar="COMMAND")

    def command(run: Callable[[argparse.Namespace], int], **settings: str) -> argparse.ArgumentParser:
        added = commands.add_parser(
            run.__name__.strip("_"), help=run.__doc__, description=run.__doc__, usage=settings.get("usage")
        )
        added.set_defaults(command=run)
        return added

    questions.add_to(command)
    listing, model = command(_list), command(_model)
    model.add_argument("spec", help="a preset, a config.json, a model's folder, a GGUF file, a hub id or a shape")
    model.add_argument(
        "--layer", "--moe-layer", type=number(0, 1 << 20), metavar="N", help="for a config whose layers differ"
    )
    model.add_argument("--json", action="store_true", help="print JSON")
    for name, kind in (("tp", "tensor"), ("ep", "expert")):
        model.add_argument(
            f"--{name}",
            f"--moe-{name}",
            type=number(1, MAX_RANKS),
            default=1,
            metavar="N",
            help=f"{kind}-parallel ranks",
        )
    model.add_argument(
        "--memory",
        "--moe-memory",
        type=checked(parse_size),
        default=BUDGETS["standard"],
        metavar="SIZE",
        help="the budget (default: 4GiB)",
    )
    for each in (listing, model):
        each.add_argument(
            "--kernel", "--moe-kernel", action="append", default=[], help="a name, a glob or module:Class; repeatable"
        )
    compare, report, show = command(_compare), command(_report), command(_show)
    ab = command(_ab, usage="%(prog)s BASE NEW [options] [-- pytest arguments]")
    history = command(_history, usage="%(prog)s A..B | SIDE SIDE... [options] [-- pytest arguments]")
    bisect = command(_bisect, usage="%(prog)s GOOD BAD [options] [-- pytest arguments]")
    saved_run, side = (
        "a run's number, its file, a git ref, or several with commas",
        "a git ref, a Python interpreter's path, or . for the working tree",
    )
    for name in ("base", "new"):
        compare.add_argument(name, help=saved_run)
        ab.add_argument(name, help=f"{side}; or a kernel, such as kt.llamafile@m_block=16")
    show.add_argument("run", help=saved_run)
    show.add_argument("-v", dest="verbose", action="store_true", help="show every column")
    history.add_argument("sides", nargs="+", metavar="SIDE", help=f"a range of commits, {side}")
    history.add_argument(
        "-o", "--output", type=Path, default=Path("history.html"), help=f"{PICTURE} (default: history.html)"
    )
    for name in ("good", "bad"):
        bisect.add_argument(name, help="a git ref")
    for each in (compare, ab, history, bisect):
        each.add_argument(
            "--threshold",
            type=checked(parse_threshold),
            default=THRESHOLD,
            help="the change that counts (default: 3%%)",
        )
    for each in (compare, ab):
        each.add_argument("--format", choices=FORMATS, default="terminal", help="of the standard output")
        each.add_argument("--allow-lost", action="store_true", help="pass although the new side lost cases")
    for each in (compare, ab, history, bisect, show):
        each.add_argument("--json", type=checked(output_file), metavar="FILE", help="also write the JSON here")
    for each in (compare, ab, history, report, show):
        each.add_argument("--storage", metavar="FOLDER", help=f"of the saved runs (default: {DEFAULT_FOLDER})")
    compare.add_argument("--allow-other-hardware", action="store_true", help="compare runs from different machines")
    for each, seconds, what in ((ab, 90, "case"), (history, 360, "case"), (bisect, 60, "commit")):
        each.add_argument(
            "--build", metavar="COMMAND", help="run by the shell in a copy of each commit, such as 'pip install .'"
        )
        each.add_argument(
            "--time",
            type=checked(parse_seconds),
            default=seconds,
            metavar="SECONDS",
            help=f"the budget for each {what} (default: {seconds})",
        )
    for each in (history, bisect):
        each.add_argument(
            "--cache",
            type=Path,
            default=cache_folder(),
            metavar="FOLDER",
            help="of the builds (default: ~/.cache/moeperf)",
        )
    for each in (ab, bisect):
        each.add_argument(
            "--no-accuracy", dest="accuracy", action="store_false", help="leave out the quick accuracy sweep"
        )
    report.add_argument("runs", nargs="*", help="numbers, files, folders or git refs (default: every saved run)")
    report.add_argument("-o", "--output", type=Path, default=Path("report.html"), help=PICTURE)
    report.add_argument("-k", dest="keyword", default="", help="only the cases whose names contain this")
    return parser


def _list(options: argparse.Namespace) -> int:
    """Show the hardware, kernels and formats, and what cannot run here."""
    from .commands.overview import listing
    from .kernels.registry import registered

    print(*listing(chosen_kernels(options) if options.kernel else registered()), sep="\n\n")
    return 0


def _model(options: argparse.Namespace) -> int:
    """Show a model's shape as understood, and its memory plan."""
    model = rank_share(parse_model(options.spec, layer=options.layer), options.tp, options.ep)
    from .commands.overview import describe_model

    print(describe_model(model, chosen_kernels(options), options.memory, options.json))
    return 0


def _compare(options: argparse.Namespace) -> int:
    """Compare two saved runs, or all the runs of two commits."""
    storage = _storage(options)
    base, new = storage.baseline(options.base), storage.find(options.new)
    override = None if options.allow_other_hardware else "--allow-other-hardware"
    return _print_comparison(compare_runs(base, new, options.threshold, override, storage.latest()), options)


def _show(options: argparse.Namespace) -> int:
    """Print the speed tables of a saved run again."""
    runs = _storage(options).find(options.run)
    from .runner.speed_table import speed_tables

    lines = []
    for run in runs:
        lines.append(printable(f"{run.path}{'' if run.status.complete else ' (incomplete)'}"))
        lines += speed_tables([result.row for result in run.results], 1000 if options.verbose else table_width())
        lines += [printable(f"wrong: {failure.message}") for failure in run.status.failed]
    rows = [{**result.row.to_saved(), "seconds": result.row.seconds} for run in runs for result in run.results]
    failed = [{"case": each.name, "message": each.message} for run in runs for each in run.status.failed]
    print_result(lines, "\n", {"rows": rows, "failed": failed}, options)
    return 1 if failed else 0 if rows else 2


def _ab(options: argparse.Namespace) -> int:
    """Run two builds, kernels or settings in turns, for a verdict that can be trusted."""
    texts = [options.base, options.new]
    kernels = all(KERNEL.fullmatch(text) and not commit_of(text) and not shutil.which(text) for text in texts)
    with _building(options, [sys.executable] if kernels else texts) as stack:
        base, new = (
            _kernel_side(text) if kernels else stack.enter_context(prepared(text, options.build)) for text in texts
        )
        from .commands.ab import ab

        comparison = ab(base, new, options.threshold, options.time, options.accuracy, _pytest_arguments(options))
    return _print_comparison(comparison, options)


def _kernel_side(text: str) -> Side:
    if len({spec.title for spec in chosen_kernels(argparse.Namespace(kernel=[text]))}) > 1:
        raise BadInput(f"a side is one setting of one kernel, and {text} stands for several")
    return kernel_side(text)


def _history(options: argparse.Namespace) -> int:
    """Time a series of commits in turns, save a run for each, and draw the trend."""
    from .history.report import kind_of

    kind_of(options.output)
    # A path to an interpreter may have two dots too, but only next to a slash.
    specs = [each for spec in options.sides for each in (commits_in(spec) if RANGE.search(spec) else [spec])]
    if not 2 <= len(specs) <= MOST_BUILDS:
        advice = "give a range or more sides" if len(specs) < 2 else "`moeperf bisect` searches a long range"
        raise BadInput(f"a history takes 2 to {MOST_BUILDS} builds, not {len(specs)}; {advice}")
    with _building(options, specs) as stack:
        sides, unbuilt = [], []
        for spec in specs:
            try:
                sides.append(stack.enter_context(prepared(spec, options.build, options.cache)))
            except BuildFailed as failure:
                unbuilt.append(f"Left out: {failure}.")
        from .commands.history import history, history_text

        found = history(sides, options.threshold, options.time, options.output, _pytest_arguments(options))
    found.notes += unbuilt
    print_result(history_text(found), "\n\n", asdict(found), options)
    return found.exit_code


def _bisect(options: argparse.Namespace) -> int:
    """Find the commit that made a case slower or wrong."""
    good, bad = commit_of(options.good), commit_of(options.bad)
    if not (good and bad):
        raise BadInput(f"{options.bad if good else options.good!r} is not a git ref of this repository")
    with _building(options, [good, bad]):
        from .commands.bisect import Bisector, bisection_text

        build = partial(cached, build=options.build, cache=options.cache)
        found = Bisector(good, bad, build, options.threshold, options.time).run(
            options.accuracy, options.pytest_arguments
        )
    print_result(bisection_text(found), "\n", asdict(found), options)
    return found.exit_code


@contextmanager
def _building(options: argparse.Namespace, specs: Sequence[str]) -> Iterator[ExitStack]:
    """Temporary builds are removed on the way out, and nothing is written beside the user's sources."""
    if all(list(map(interpreter, specs))) and options.build:
        raise BadInput("--build is for git refs, and the sides are all interpreters")
    interrupt_when_told_to_end()
    sys.dont_write_bytecode = True
    clear_abandoned()
    with ExitStack() as stack, redirect_stdout(sys.stderr):
        yield stack


def _pytest_arguments(options: argparse.Namespace) -> list[str]:
    return [*([f"--benchmark-storage={options.storage}"] if options.storage else []), *options.pytest_arguments]


def _report(options: argparse.Namespace) -> int:
    """Write one self-contained page about saved runs."""
    from .history.report import write_report

    storage = _storage(options)
    runs = {run.path.resolve(): run for spec in options.runs for run in storage.find(spec)}
    write_report(list(runs.values()) if options.runs else storage.runs, options.output, options.keyword)
    print(options.output)
    return 0


def _storage(options: argparse.Namespace) -> Storage:
    folder = Path((options.storage or DEFAULT_FOLDER).removeprefix("file://"))
    return Storage(folder, lambda warning: print(f"moeperf: {printable(warning)}", file=sys.stderr))


def _print_comparison(comparison: Comparison, options: argparse.Namespace) -> int:
    comparison.allow_lost = options.allow_lost
    print(FORMATS[options.format](comparison), end="", flush=True)
    write_json(asdict(comparison), options)
    return comparison.exit_code
