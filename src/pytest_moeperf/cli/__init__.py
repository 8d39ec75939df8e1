"""The `moeperf` command. Each command has a module of its name here, with `add_arguments` and `run`."""

import argparse
import io
import sys
import traceback
from collections.abc import Sequence
from contextlib import suppress
from importlib import import_module
from importlib.metadata import version
from pathlib import Path

from ..core.errors import BadInput, KernelFailure, NotEmulated, cannot_emulate, exhaustion
from ..core.imports import importing_torch
from ..core.report import COULD_NOT_TELL, INTERRUPTED
from ..core.signals import interrupt_when_told_to_end
from .outputs import claim_outputs, write_json

COMMANDS = {
    "pick": "Find the kernel, format and thread count that should run a model here.",
    "tune": "Find a kernel's fastest correct setting.",
    "replay": "Make one call in the foreground, for a debugger, a sanitizer or a profiler.",
    "record": "Run a transformers model on a text, and save what its experts are given, for --moe-trace.",
    "list": "Show the hardware, kernels and formats, and what cannot run here.",
    "model": "Show a model's shape as understood, and its memory plan.",
    "compare": "Compare two saved runs, or all the runs of two commits.",
    "report": "Write one self-contained page about saved runs.",
    "show": "Print the speed tables of a saved run again.",
    "ab": "Check and time two builds, kernels or settings, interleaved.",
    "history": "Time a series of commits, interleaved, save a run for each, and plot the trend.",
    "bisect": "Find the commit that made a case slower, wrong, less accurate or lost.",
}
WITH_PYTEST_ARGUMENTS = ("ab", "history", "bisect")


def main(arguments: Sequence[str] | None = None) -> int:
    given, options = sys.argv[1:] if arguments is None else arguments, argparse.Namespace()
    if isinstance(sys.stdout, io.TextIOWrapper):
        # Tables have signs such as ±, which the output's encoding may lack.
        sys.stdout.reconfigure(errors="backslashreplace")
    undo = interrupt_when_told_to_end()
    try:
        parsed = _parse(given)
        claim_outputs(parsed)
        # Only now may a failure be reported in the file of --json.
        options = parsed
        return _run(options)
    except KeyboardInterrupt:
        return _end("interrupted", INTERRUPTED, options)
    except NotEmulated as error:
        return _end(cannot_emulate("cuda", error), COULD_NOT_TELL, options)
    except Exception as error:
        if not (cause := str(error) if isinstance(error, BadInput | OSError | KernelFailure) else exhaustion(error)):
            traceback.print_exc()
            cause = f"internal error: {type(error).__name__}: {error}"
        return _end(cause, COULD_NOT_TELL, options)
    finally:
        undo()


def _run(options: argparse.Namespace) -> int:
    try:
        return int(options.run(options))
    except SystemExit as error:
        # The status of an adapter or a library that exits would be read as our verdict.
        raise RuntimeError(f"code that the command ran called sys.exit({error.code!r})") from error


def _end(cause: str, status: int, options: argparse.Namespace) -> int:
    print(f"moeperf: {cause}", file=sys.stderr)
    if isinstance(path := getattr(options, "json", None), Path) and not path.exists():
        with suppress(OSError):
            write_json({"broken": True, "notes": [f"The command had no result: {cause}"]}, path)
    return status


def _parse(given: Sequence[str]) -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        prog="moeperf",
        description="Inspect and compare Mixture-of-Experts kernels.",
        epilog="Exit 0: passed. 1: slower, wrong, less accurate or lost. 2: bad usage, could not run, or inconclusive.",
    )
    parser.add_argument("--version", action="version", version=version("pytest-moeperf"))
    commands = parser.add_subparsers(required=True, metavar="COMMAND", dest="command")
    for name, summary in COMMANDS.items():
        own = commands.add_parser(name, help=summary, description=summary, allow_abbrev=False)
        # Most commands import torch, which takes seconds, so only the chosen one is loaded.
        if name in given[:1]:
            with importing_torch():
                module = import_module(f".{name}", __name__)
            module.add_arguments(own)
            own.set_defaults(run=module.run)
    takes_more = bool(given) and given[0] in WITH_PYTEST_ARGUMENTS
    split = given.index("--") if takes_more and "--" in given else len(given)
    options, unknown = parser.parse_known_args(given[:split], argparse.Namespace(pytest_arguments=given[split + 1 :]))
    if unknown:
        advice = "; arguments for pytest go after --" if takes_more else ""
        parser.error(f"unrecognized arguments: {' '.join(unknown)}{advice}")
    return options
