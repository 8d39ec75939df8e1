"""`moeperf pick`: which kernel, format and thread count should run a model here."""

from argparse import ArgumentParser, Namespace
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from ..core import machine
from ..core.errors import BadInput
from ..core.files import replace_file
from ..core.outcome import Outcome
from ..core.report import Finding, Report, never_ran
from ..core.units import parse_percent, parse_size
from ..kernels.registry import installed
from ..kernels.spec import KernelSpec
from ..measure.configure import settings_from
from ..measure.options import KERNEL, LAYER, MEMORY, MODEL, Values
from ..measure.pick.findings import attempts_of, findings_of, notes_of
from ..measure.pick.offers import Offer, Origin
from ..measure.pick.picker import Picker
from ..measure.settings import Settings
from ..measure.storages import storage_named, storage_of_file, usual_storages
from ..models.files import ModelFiles
from ..models.gguf_file import is_gguf
from ..models.model import Model
from ..models.presets import PRESETS, parse_model
from ..ops.case import DEFAULT_OPERATION
from ..render.pick import pick_page, pick_text
from ..runs.candidates import FOUR_BITS, USABLE, Question, Ties, picked
from .arguments import (
    A_MODEL,
    MAX_PROMPT,
    add_allowances,
    add_json,
    add_option,
    add_time,
    checked,
    count_from,
    values_of,
)
from .kernels import add_timing_options, workers
from .outputs import deliver, output_file

ONE_LAYER = "The count of layers is not known, so sizes and speeds are those of one layer."
OVERRUN = "It took {} s more than --time. One candidate is always measured, and the choices are always checked."


def add_arguments(parser: ArgumentParser) -> None:
    def page(text: str) -> Path:
        if not text.lower().endswith((".html", ".htm")):
            raise BadInput(f"it takes a file that ends in .html, not {text}")
        return output_file(text)

    add = parser.add_argument
    add("model", nargs="+", help=f"{A_MODEL}; or several GGUF files of one model")
    add_option(parser, KERNEL)
    add("--format", default="", metavar="NAMES", help="only these weight formats or file types, such as int4,Q4_K_M")
    usual = f"(default: {FOUR_BITS:.0%}%, and {USABLE:.0%}% for the smallest choice)"
    add("--max-error", type=checked(parse_percent), metavar="PERCENT", help=f"the limit on the total error {usual}")
    fitting = "that the whole model's experts must fit in (default: what is free here)"
    add("--memory", type=checked(parse_size), metavar="SIZE", help=f"the memory {fitting}")
    add("--prompt", type=count_from(1, MAX_PROMPT), default=512, metavar="TOKENS", help="in one call (default: 512)")
    add("--generate", type=count_from(1, MAX_PROMPT), default=128, metavar="TOKENS", help="after it (default: 128)")
    add("-o", "--output", type=checked(page), metavar="FILE.html", help="also plot speed against error")
    add_time(parser, 900, "the most that it may take")
    add_timing_options(parser)
    add_option(parser, MEMORY, f"for this command's own measurements: {MEMORY.help}", short=False)
    add_allowances(parser, [Outcome.UNCHECKED, Outcome.INCONCLUSIVE])
    add_json(parser)


def run(options: Namespace) -> int:
    values = values_of(options)
    model, settings = _model_and_settings(values, options.model[0])
    question = _question(model, options)
    offers = _offers(settings.specs, model, options)
    interrupted = False
    with workers(options.time) as pool:
        picker = Picker(question, offers, settings, pool)
        try:
            ties = picker.run()
        except KeyboardInterrupt:
            ties, interrupted = Ties(), True
        overrun = round(-pool.progress.seconds_left)

    rows, results = picker.rows, picker.results
    notes = list(model.facts.notes)
    if not model.facts.moe_layers:
        notes.append(ONE_LAYER)
    notes += notes_of(rows, results, question.prompt_tokens)
    if overrun > 0 and not interrupted:
        notes.append(OVERRUN.format(overrun))
    offered = {offer.spec for offer in offers}
    unoffered = [(spec.name, "it takes none of these formats") for spec in settings.specs if spec not in offered]
    findings = [
        *never_ran(settings.named, [*attempts_of(rows, results), *unoffered]),
        *findings_of(rows, results, ties),
    ]
    if KERNEL not in values:
        findings += [Finding(Outcome.BROKEN, f"A kernel was left out, as {problem}") for problem in installed()[1]]

    answer = picked(question, list(rows.values()), ties)
    report = Report(answer, [] if interrupted else findings, notes, options.allowed, interrupted)
    status = deliver(report, pick_text(report), options)
    if options.output:
        replace_file(options.output, pick_page(report).encode())
    return status


def _model_and_settings(values: Values, model_spec: str) -> tuple[Model, Settings]:
    settings = settings_from(values.with_default(MODEL, model_spec).with_default(KERNEL, "*"))
    model = settings.scope.models[0]
    specs = [spec for spec in settings.specs if spec.adapter.operation == DEFAULT_OPERATION and not spec.is_never_timed]
    if KERNEL in values:
        return model, replace(settings, specs=specs)
    # Nobody asked for these kernels by name, so one that needs more than the budget is only listed.
    served = [spec for spec in specs if spec.adapter.served]
    return model, replace(settings, specs=served, named={}, scope=replace(settings.scope, models=()))


def _question(model: Model, options: Namespace) -> Question:
    return Question(
        model=str(model) if len(options.model) > 1 else model.title or str(model),
        moe_layers=model.facts.moe_layers or 1,
        prompt_tokens=options.prompt,
        generated_tokens=options.generate,
        memory_bytes=options.memory or machine.available_memory(),
        max_error=FOUR_BITS if options.max_error is None else options.max_error,
        usable_error=USABLE if options.max_error is None else options.max_error,
        must_fit=options.memory is not None,
    )


def _offers(specs: Sequence[KernelSpec], model: Model, options: Namespace) -> list[Offer]:
    """Quantized files are ranked as they are, unless formats are named."""
    files, layer = [], values_of(options).one(LAYER)
    for name in options.model:
        path = Path(name).expanduser()
        storage = storage_of_file(path) if is_gguf(path) else None
        if len(options.model) > 1 and (storage is None or parse_model(name, layer=layer) != model):
            raise BadInput(f"several models must be quantized GGUF files with the same layer, and {name} is not")
        if storage:
            files.append(storage)
    names = dict.fromkeys(name.strip() for name in options.format.split(","))
    named = [storage_named(name, model) for name in names if name]
    origin = _origin(options.model[0].strip(), model)
    offers = [
        Offer(spec, storage, model, origin)
        for spec in specs
        for storage in named or files or usual_storages(spec.adapter, model)
        if all(map(spec.adapter.takes_format, storage.layers))
    ]
    if not offers:
        raise BadInput("none of the chosen kernels runs a whole layer in these formats")
    return offers


def _origin(model_spec: str, model: Model) -> Origin:
    if model_spec.lower() in PRESETS:
        return Origin(preset=model_spec.lower())
    # Only a model that was read from files has a title.
    if not model.facts.title:
        return Origin()
    location = ModelFiles.at(model_spec, Path()).location
    if isinstance(location, str):
        return Origin(hub_id=location)
    folder = location.parent if location.name == "config.json" else location
    return Origin(folder=folder) if folder.is_dir() and any(folder.glob("*.safetensors")) else Origin()
