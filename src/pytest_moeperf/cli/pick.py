"""`moeperf pick`: which kernel, format and thread count should run a model here."""

from argparse import ArgumentParser, Namespace
from dataclasses import asdict
from pathlib import Path

from ..core import machine
from ..core.errors import BadInput
from ..core.files import replace_file
from ..core.outcome import Outcome, exit_status, explained, never_ran
from ..core.units import parse_percent, parse_size
from ..kernels.registry import names_by_choice
from ..kernels.spec import KernelSpec
from ..measure.picking import Picker
from ..measure.settings import Settings
from ..measure.storages import Storage, storage_named, storage_of_file, usual_storages
from ..measure.sweeps import Scope
from ..models.gguf_file import is_gguf
from ..models.model import Model
from ..models.presets import parse_model
from ..ops.case import DEFAULT_OPERATION
from ..render.pick import pick_page, pick_text
from ..runs.candidates import FOUR_BITS, USABLE, Picked, Standing
from .arguments import (
    INTERRUPTED,
    MAX_TOKENS,
    MODEL,
    add_allowances,
    add_json,
    add_kernels,
    add_time,
    checked,
    count_from,
    print_result,
)
from .kernels import add_format_and_threads, chosen_kernels, split_choices, with_threads, without_advice, workers
from .outputs import output_file


def add_arguments(parser: ArgumentParser) -> None:
    def page(text: str) -> Path:
        if not text.lower().endswith((".html", ".htm")):
            raise BadInput(f"it takes a file that ends in .html, not {text}")
        return output_file(text)

    add = parser.add_argument
    add("model", nargs="+", help=f"{MODEL}; or several GGUF files of one model")
    add_kernels(parser)
    usual = f"(default: {FOUR_BITS:.0%}%, and {USABLE:.0%}% for the smallest choice)"
    add("--max-error", type=checked(parse_percent), metavar="PERCENT", help=f"of format and kernel together {usual}")
    add("--memory", type=checked(parse_size), metavar="SIZE", help="for the experts (default: what is free here)")
    add("--prompt", type=count_from(1, MAX_TOKENS), default=512, metavar="TOKENS", help="in one call (default: 512)")
    add("--generate", type=count_from(1, MAX_TOKENS), default=128, metavar="TOKENS", help="after it (default: 128)")
    add("-o", "--output", type=checked(page), metavar="FILE.html", help="also plot speed against error")
    add_time(parser, 900, "the most that it may take")
    add_format_and_threads(parser)
    add_allowances(parser, [Outcome.UNCHECKED, Outcome.UNCLEAR])
    add_json(parser)


def run(options: Namespace) -> int:
    model, memory = parse_model(options.model[0]), options.memory or machine.available_memory()
    specs = with_threads(chosen_kernels(options.kernel), options)
    specs = [spec for spec in specs if spec.adapter.operation == DEFAULT_OPERATION and not spec.is_never_timed]
    specs = [spec for spec in specs if spec.adapter.served or options.kernel]
    offers = _offers(specs, model, options)
    layers = model.facts.moe_layers or 1
    errors = (FOUR_BITS, USABLE) if options.max_error is None else (options.max_error,) * 2
    title = str(model) if len(options.model) > 1 else model.title or str(model)
    found = Picked(title, layers, options.prompt, options.generate, memory, *errors)
    found.notes += model.facts.notes
    if not model.facts.moe_layers:
        found.notes.append("The count of layers is not known, so sizes and speeds are those of one layer.")
    # No option raises this command's budget, so a kernel that needs more counts only if it was asked for.
    scope = Scope(models=(model,)) if options.kernel else Scope()
    with workers(options.time) as pool:
        picker = Picker(found, model, offers, Settings(specs, scope=scope), pool)
        picker.run(must_fit=bool(options.memory))
    unoffered = ((spec.name, "it takes none of these formats") for spec in specs if spec not in dict(offers))
    problems = never_ran(names_by_choice(split_choices(options.kernel)), [*picker.attempts(), *unoffered])
    problems |= picker.problems()
    found.notes += [] if found.interrupted else map(without_advice, explained(problems, options.allowed))
    found.candidates.sort(key=lambda each: (list(Standing).index(each.verdict), each.request_seconds or 0))
    for each in found.candidates:
        each.reason = each.reason and without_advice(each.reason)
    print_result(pick_text(found), "\n\n", asdict(found), options)
    if options.output:
        replace_file(options.output, pick_page(found).encode())
    all_wrong = all(each.verdict is Standing.WRONG for each in found.candidates)
    outcomes = [Outcome.RIGHT] if found.recommended else [Outcome.WRONG] * all_wrong
    return INTERRUPTED if found.interrupted else exit_status([*outcomes, *problems.values()], options.allowed)


def _offers(specs: list[KernelSpec], model: Model, options: Namespace) -> list[tuple[KernelSpec, Storage]]:
    """Quantized files are ranked as they are, unless formats are named."""
    files = [storage_of_file(path) if is_gguf(path := Path(name).expanduser()) else None for name in options.model]
    for name, storage in zip(options.model, files, strict=True):
        if len(files) > 1 and (storage is None or parse_model(name) != model):
            raise BadInput(f"several models must be quantized GGUF files with the same layer, and {name} is not")
    names = dict.fromkeys(filter(None, map(str.strip, options.format.split(","))))
    named = [storage_named(name, model) for name in names]
    offers = [
        (spec, storage)
        for spec in specs
        for storage in named or [*filter(None, files)] or usual_storages(spec.adapter, model)
        if all(map(spec.adapter.takes_format, storage.layers))
    ]
    if not offers:
        raise BadInput("none of the chosen kernels runs a whole layer in these formats")
    return offers
