"""The arguments of `pick`, `tune`, `replay` and `record`. Each imports torch only once it runs."""

import argparse
import faulthandler
import sys
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager, redirect_stdout
from dataclasses import asdict, replace
from pathlib import Path
from typing import TYPE_CHECKING

from .. import machine
from ..endings import interrupt_when_told_to_end
from ..errors import BadInput, one_of
from ..history.evidence import parse_threshold
from ..history.journal import replace_file
from ..models.files import ModelFiles
from ..models.presets import EXAMPLE, parse_model
from ..progress import ProgressBar
from ..text import counted
from ..units import parse_seconds, parse_size
from .arguments import checked, chosen_kernels, number, output_file, print_result

if TYPE_CHECKING:
    from ..kernels.spec import KernelSpec
    from ..runner.pool import WorkerPool

MODEL = "a preset, a config.json, a model's folder, a GGUF file, a hub id or a shape"
MAX_TOKENS = 1 << 16


def add_to(command: Callable[[Callable[[argparse.Namespace], int]], argparse.ArgumentParser]) -> None:
    pick, tune, replay, record = map(command, (_pick, _tune, _replay, _record))
    pick.add_argument("model", help=MODEL)
    pick.add_argument("--kernel", action="append", default=[], help="a name, a glob or module:Class (default: all)")
    pick.add_argument(
        "--max-error",
        type=checked(parse_threshold),
        default=0.2,
        metavar="PERCENT",
        help="of format and kernel together (default: 20%%)",
    )
    pick.add_argument(
        "--memory", type=checked(parse_size), metavar="SIZE", help="for the experts (default: what is free here)"
    )
    pick.add_argument(
        "--prompt",
        type=number(1, MAX_TOKENS),
        default=512,
        metavar="TOKENS",
        help="in one call of prefill (default: 512)",
    )
    pick.add_argument("-o", "--output", type=checked(_page), metavar="FILE.html", help="also plot speed against error")
    tune.add_argument("kernel", nargs=1, help="a name or module:Class")
    tune.add_argument(
        "--param", action="append", default=[], metavar="NAME=VALUES", help="repeatable (default: all that it declares)"
    )
    tune.add_argument("--tokens", type=checked(_counts), default=[1, 64], metavar="COUNTS", help="(default: 1,64)")
    replay.add_argument("dump", help="a folder that --moe-dump wrote; or a kernel, to run it on a drawn case")
    replay.add_argument("--kernel", action="append", default=[], help="run this kernel on the dump instead")
    replay.add_argument(
        "--loop", type=checked(parse_seconds), default=0, metavar="SECONDS", help="repeat the call, for a profiler"
    )
    replay.add_argument("--tokens", type=number(1, MAX_TOKENS), metavar="N", help="of a drawn case (default: 1)")
    for each, seconds in ((pick, 180), (tune, 90)):
        each.add_argument(
            "--time",
            type=checked(parse_seconds),
            default=seconds,
            metavar="SECONDS",
            help=f"the budget (default: {seconds})",
        )
    for each in (tune, replay):
        each.add_argument("--model", default=EXAMPLE, help=f"{MODEL} (default: {EXAMPLE})")
    for each in (pick, tune, replay):
        each.add_argument("--format", default="", help="of the weights, or for pick several with commas")
        example = "such as 8" if each is replay else "such as 8 or 1,2,4"
        each.add_argument("--threads", metavar="COUNTS", help=f"{example} (default: usable cores minus one)")
    record.add_argument("model", help="a model's folder or hub id")
    record.add_argument("--text", type=Path, required=True, metavar="FILE", help="what the model reads")
    record.add_argument("-o", "--output", type=checked(output_file), default=Path("trace.safetensors"), metavar="FILE")
    record.add_argument(
        "--layer", type=number(0, 1 << 20), action="append", default=[], metavar="N", help="repeatable (default: all)"
    )
    record.add_argument(
        "--tokens", type=number(1, MAX_TOKENS), default=2048, metavar="N", help="the most to read (default: 2048)"
    )
    for each in (pick, tune, replay, record):
        each.add_argument("--json", type=checked(output_file), metavar="FILE", help="also write the JSON here")


def _page(text: str) -> Path:
    if not text.lower().endswith((".html", ".htm")):
        raise BadInput(f"it takes a file that ends in .html, not {text}")
    return output_file(text)


def _counts(text: str) -> list[int]:
    return sorted({number(1, MAX_TOKENS)(part.strip()) for part in text.split(",")})


def _pick(options: argparse.Namespace) -> int:
    """Find the kernel, format and thread count that should run a model here."""
    with _working(options.time) as pool:
        from .pick import Wishes, pick
        from .pick_report import pick_page, pick_text

        specs, formats = _on_threads(chosen_kernels(options), options), _formats(options)
        wishes = Wishes(options.max_error, options.memory, options.prompt, formats)
        found = pick(parse_model(options.model), specs, wishes, pool)
    print_result(pick_text(found), "\n\n", asdict(found), options)
    if options.output:
        replace_file(options.output, pick_page(found).encode())
    return found.exit_code


def _tune(options: argparse.Namespace) -> int:
    """Find a kernel's fastest setting that is right."""
    with _working(options.time) as pool:
        from ..kernels.tunables import parse_choices, with_settings
        from .tune import tune, tuning_text

        spec = _one_kernel(options)
        choices = parse_choices(
            options.param or [name for name in spec.adapter.tunables if name not in dict(spec.setting)]
        )
        specs = _on_threads(with_settings([spec], choices), options)
        if len(specs) < 2:
            raise BadInput(
                f"{spec.name} has nothing to tune; declare `tunables` in its adapter, or give several --threads"
            )
        found = tune(specs, parse_model(options.model), _one_format(spec, options), options.tokens, pool)
    print_result(tuning_text(found), "\n\n", asdict(found), options)
    return found.exit_code


def _replay(options: argparse.Namespace) -> int:
    """Make one call in the foreground, for a debugger, a sanitizer or a profiler."""
    from ..ops import Case
    from ..runner.dump import read_dump
    from .replay import replay

    # The call runs in this process, so a crash would otherwise end it without a word.
    faulthandler.enable(sys.__stderr__ or sys.stderr)
    dump = read_dump(Path(options.dump)) if Path(options.dump).exists() or "/" in options.dump else None
    options.kernel = options.kernel or [dump.kernel if dump else options.dump]
    try:
        kernel = _one_kernel(options, dump.case.op if dump else "")
    except BadInput as error:
        raise error if dump else BadInput(f"there is no folder {options.dump}, and {error}") from None
    spec, *others = _on_threads([kernel], options)
    if others:
        raise BadInput(f"--threads: one call takes one count, not {options.threads}")
    if dump:
        if options.tokens or options.format or options.model != EXAMPLE:
            raise BadInput("a dump has its own case, so it takes no --tokens, --format or --model")
        case = dump.case
        threads = replace(spec.process.threads, count=dump.threads, numa_nodes=dump.numa_nodes)
        spec = spec if options.threads else spec.with_process(threads=threads)
    else:
        model, weight_format = parse_model(options.model), _one_format(spec, options)
        case = Case(
            op=spec.adapter.operation, model=model, format=weight_format, tokens=options.tokens or 1, draws=1, layers=1
        )
    with closing(ProgressBar()) as bar:
        found = replay(spec, case, dump, options.loop, bar)
    print_result(found.lines(), "\n", asdict(found), options)
    return int(not found.right)


def _record(options: argparse.Namespace) -> int:
    """Run a transformers model on a text, and save what its experts are given, for --moe-trace."""
    from ..checkpoints.traces import record_bytes
    from .record import read_text, record

    files, text = ModelFiles.at(options.model, Path()), read_text(options.text, options.tokens)
    with closing(ProgressBar()) as bar:
        layers = record(files, text, options.tokens, options.layer, bar)
    replace_file(options.output, record_bytes(layers, files.name))
    tokens = len(next(iter(layers.values())).ids)
    said = f"{options.output} has {counted(tokens, 'token')} in {counted(len(layers), 'MoE layer')}."
    print_result([said], "", {"file": str(options.output), "tokens": tokens, "layers": sorted(layers)}, options)
    return 0


@contextmanager
def _working(seconds: float) -> Iterator["WorkerPool"]:
    """The budget counts from here, so it includes importing torch."""
    interrupt_when_told_to_end()
    with closing(ProgressBar(seconds)) as bar, redirect_stdout(sys.stderr):
        from ..runner.pool import WorkerPool

        with closing(WorkerPool(bar)) as pool:
            yield pool


def _on_threads(specs: "list[KernelSpec]", options: argparse.Namespace) -> "list[KernelSpec]":
    from ..kernels.spec import Threads
    from ..kernels.tunables import on_threads, thread_counts

    try:
        counts = thread_counts(options.threads) if options.threads else [machine.default_threads()]
    except BadInput as error:
        raise BadInput(f"--threads: {error}") from error
    return on_threads(specs, [Threads(count, numa_nodes=tuple(machine.numa_nodes()[:count])) for count in counts])


def _one_kernel(options: argparse.Namespace, op: str = "") -> "KernelSpec":
    """Of a kernel's operations, the one that is asked for, or else the whole layer."""
    from ..ops.case import DEFAULT_OPERATION

    specs = chosen_kernels(options)
    if len(titles := {spec.title for spec in specs}) > 1:
        raise BadInput(f"it takes one kernel, and {options.kernel[0]} stands for {len(titles)}")
    return next((spec for spec in specs if spec.adapter.operation == (op or DEFAULT_OPERATION)), specs[0])


def _formats(options: argparse.Namespace) -> tuple[str, ...]:
    from ..formats import FORMATS

    return tuple(one_of("format", name.strip(), FORMATS) for name in options.format.split(",") if name.strip())


def _one_format(spec: "KernelSpec", options: argparse.Namespace) -> str:
    return one_of(f"format of {spec.name}", options.format or spec.adapter.formats[0], spec.adapter.formats)
