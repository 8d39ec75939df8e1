"""The `moeperf` command. Exit 0: fine. 1: slower or wrong. 2: bad usage, or nothing was compared."""

import argparse
import signal
import sys
from collections.abc import Callable, Sequence
from contextlib import ExitStack, redirect_stdout
from importlib.metadata import version
from pathlib import Path
from typing import TYPE_CHECKING, TypeVar

from .errors import BadInput, whole_number
from .history.comparison import Comparison, compare_runs
from .history.evidence import THRESHOLD, parse_threshold
from .history.journal import replace_file
from .history.storage import DEFAULT_FOLDER, Storage
from .history.tables import FORMATS
from .memory import BUDGETS
from .models.model import MAX_RANKS, rank_share
from .models.presets import parse_model
from .text import printable
from .units import parse_seconds, parse_size

if TYPE_CHECKING:
    from .kernels.spec import KernelSpec

T = TypeVar("T")
INTERRUPTED = 130


def main(arguments: Sequence[str] | None = None) -> int:
    given = list(sys.argv[1:] if arguments is None else arguments)
    split = given.index("--") if given[:1] == ["ab"] and "--" in given else len(given)
    options = _parser().parse_args(given[:split], argparse.Namespace(pytest_arguments=given[split + 1 :]))
    try:
        return int(options.command(options))
    except (BadInput, OSError) as error:
        print(f"moeperf: {error}", file=sys.stderr)
        return 2
    except KeyboardInterrupt:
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

    listing, model = command(_list), command(_model)
    model.add_argument("spec", help="a preset, a config.json, a model's folder, a hub id or a shape")
    model.add_argument("--json", action="store_true", help="print JSON")
    for name, kind in (("tp", "tensor"), ("ep", "expert")):
        model.add_argument(
            f"--{name}", f"--moe-{name}", type=_checked(_ranks), default=1, metavar="N", help=f"{kind}-parallel ranks"
        )
    model.add_argument(
        "--memory",
        "--moe-memory",
        type=_checked(parse_size),
        default=BUDGETS["standard"],
        metavar="SIZE",
        help="the budget (default: 4GiB)",
    )
    for each in (listing, model):
        each.add_argument(
            "--kernel", "--moe-kernel", action="append", default=[], help="a name, a glob or module:Class; repeatable"
        )
    compare, report = command(_compare), command(_report)
    ab = command(_ab, usage="%(prog)s BASE NEW [options] [-- pytest arguments]")
    for side in ("base", "new"):
        compare.add_argument(side, help="a run's number, its file, a git ref, or several with commas")
        ab.add_argument(side, help="a Python interpreter's path, or a git ref")
    for each in (compare, ab):
        each.add_argument(
            "--threshold",
            type=_checked(parse_threshold),
            default=THRESHOLD,
            help="the change that counts (default: 3%%)",
        )
        each.add_argument("--format", choices=FORMATS, default="terminal", help="of the standard output")
        each.add_argument("--json", type=Path, metavar="FILE", help="also write the JSON here")
    for each in (compare, ab, report):
        each.add_argument("--storage", metavar="FOLDER", help=f"of the saved runs (default: {DEFAULT_FOLDER})")
    compare.add_argument("--allow-other-hardware", action="store_true", help="compare runs from different machines")
    ab.add_argument(
        "--build", metavar="COMMAND", help="run by the shell in each git ref's worktree, such as 'pip install .'"
    )
    ab.add_argument(
        "--time",
        type=_checked(parse_seconds),
        default=90,
        metavar="SECONDS",
        help="the budget for each case (default: 90)",
    )
    report.add_argument("runs", nargs="*", help="numbers, files, folders or git refs (default: every saved run)")
    report.add_argument(
        "-o", "--output", type=Path, default=Path("report.html"), help="an .html page, or an .svg or .png of its charts"
    )
    report.add_argument("-k", dest="keyword", default="", help="only the cases whose names contain this")
    return parser


def _checked(parse: Callable[[str], T]) -> Callable[[str], T]:
    def checked(text: str) -> T:
        try:
            return parse(text)
        except BadInput as error:
            raise argparse.ArgumentTypeError(error) from error

    return checked


def _ranks(text: str) -> int:
    return whole_number("it", int(text) if text.isdecimal() else text, 1, MAX_RANKS)


def _list(options: argparse.Namespace) -> int:
    """Show the hardware, kernels and formats, and what cannot run here."""
    from .commands.overview import listing
    from .kernels.registry import registered

    print(*listing(_kernels(options) if options.kernel else registered()), sep="\n\n")
    return 0


def _model(options: argparse.Namespace) -> int:
    """Show a model's shape as understood, and its memory plan."""
    model = rank_share(parse_model(options.spec), options.tp, options.ep)
    from .commands.overview import describe_model

    print(describe_model(model, _kernels(options), options.memory, options.json))
    return 0


def _kernels(options: argparse.Namespace) -> "list[KernelSpec]":
    from .kernels.registry import select

    sys.path.append(str(Path.cwd()))
    return select([spec for specs in options.kernel for spec in specs.split(",")] or ["*"])


def _compare(options: argparse.Namespace) -> int:
    """Compare two saved runs, or all the runs of two commits."""
    base, new = map(_storage(options).find, (options.base, options.new))
    override = None if options.allow_other_hardware else "--allow-other-hardware"
    return _show(compare_runs(base, new, options.threshold, override), options)


def _ab(options: argparse.Namespace) -> int:
    """Run two builds in turns, for a verdict that can be trusted."""
    from .history.sides import interpreter, prepared

    if all([interpreter(options.base), interpreter(options.new)]) and options.build:
        raise BadInput("--build is for git refs, and both sides are interpreters")
    if options.json and options.json.is_dir():
        raise BadInput(f"--json takes a file, and {options.json} is a folder")
    # The worktrees are removed on the way out, and nothing is written beside the user's sources.
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    sys.dont_write_bytecode = True
    with ExitStack() as stack:
        base, new = (stack.enter_context(prepared(spec, options.build)) for spec in (options.base, options.new))
        from .commands.ab import ab

        storage = [f"--benchmark-storage={options.storage}"] if options.storage else []
        with redirect_stdout(sys.stderr):
            comparison = ab(base, new, options.threshold, options.time, [*storage, *options.pytest_arguments])
    return _show(comparison, options)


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


def _show(comparison: Comparison, options: argparse.Namespace) -> int:
    print(FORMATS[options.format](comparison), end="", flush=True)
    if options.json:
        replace_file(options.json, FORMATS["json"](comparison).encode())
    return comparison.exit_code
