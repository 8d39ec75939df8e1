"""Making `Settings` from the values of the options, for pytest and the commands alike."""

import re
import shlex
import shutil
import sys
from collections.abc import Sequence
from dataclasses import replace
from fnmatch import fnmatchcase
from pathlib import Path

from ..checkpoints.layer import RealLayer
from ..checkpoints.traces import open_trace
from ..core import machine
from ..core.errors import BadInput
from ..core.markers import HARDWARE
from ..core.text import first_few
from ..kernels.registry import names_by_choice, select
from ..kernels.spec import KernelSpec, Process, Threads
from ..kernels.tunables import on_threads, parse_choices, with_settings
from ..models.files import ModelFiles, Trace
from ..models.model import Model, rank_share
from ..models.presets import parse_model
from . import options
from .faults import BUILT_IN, KnownFault, read_faults
from .options import Option, Values, flag
from .settings import Settings
from .sweeps import Scope


def settings_from(values: Values, *, in_process: bool = False) -> Settings:
    # Some options are read only late in a run, and a mistake in them must show now.
    for option in options.OPTIONS:
        values.all(option)
    scope = _scope(values)
    specs = _kernels(values)
    names = list(dict.fromkeys(spec.name for spec in specs))
    with values.blaming(options.REQUIRE):
        for required in values.all(options.REQUIRE):
            _matching(required, [*HARDWARE, *names])
    threads = _threads(values)
    settings = Settings(
        scope=scope,
        specs=[],
        formats=_formats(values, specs),
        named=names_by_choice(values.all(options.KERNEL)),
        process=Process(threads=threads[-1], timeout=values.one(options.TIMEOUT), in_process=in_process),
        pythons=tuple(_python(values, text, names) for text in values.all(options.PYTHON)),
        launchers=tuple(_launcher(values, text, names) for text in values.all(options.LAUNCHER)),
        emulate=options.emulated_hardware(values),
        faults=_faults(values),
        dump=_dump_folder(values),
    )
    for_workers = {
        flag(options.PYTHON.name): settings.pythons,
        flag(options.LAUNCHER.name): settings.launchers,
        f"{flag(options.EMULATE.name)}=amx": "amx" in settings.emulate,
    }
    for name, chosen in for_workers.items():
        if in_process and chosen:
            raise BadInput(f"--moe-in-process runs no worker, so {name} cannot apply")
    budget = values.one(options.MEMORY)
    if budget is not None:
        settings = replace(settings, budget=budget, whole_layers=machine.asks_for_whole_layers(budget))
    return replace(settings, specs=on_threads([settings.configured(spec) for spec in specs], threads))


def select_from_here(choices: Sequence[str]) -> list[KernelSpec]:
    """The module of a `module:name` may lie in the working folder."""
    if any(":" in choice.partition("@")[0] for choice in choices):
        sys.path.append(str(Path.cwd()))
    return select(choices)


def _kernels(values: Values) -> list[KernelSpec]:
    with values.blaming(options.KERNEL):
        specs = select_from_here(values.all(options.KERNEL))
    with values.blaming(options.PARAM):
        return with_settings(specs, parse_choices(values.all(options.PARAM)))


def _formats(values: Values, specs: Sequence[KernelSpec]) -> tuple[str, ...]:
    formats = values.all(options.FORMAT)
    if formats and not any(spec.adapter.takes_format(name) for name in formats for spec in specs):
        taken = list(dict.fromkeys(name for spec in specs for name in spec.adapter.formats))
        raise BadInput(
            f"none of the chosen kernels takes {' or '.join(formats)} weights; choose from {first_few(taken, 12)}"
        )
    return formats


def _faults(values: Values) -> list[KnownFault]:
    faults = list(read_faults(BUILT_IN))
    with values.blaming(options.FAULTS):
        for text in values.all(options.FAULTS):
            faults += read_faults(values.path(options.FAULTS, text))
    return faults


def _dump_folder(values: Values) -> Path | None:
    text = values.one(options.DUMP)
    if text is None:
        return None
    folder = values.path(options.DUMP, text)
    with values.blaming(options.DUMP):
        if folder.exists() and not folder.is_dir():
            raise BadInput(f"it takes a folder, and {folder} is a file")
    return folder


def _scope(values: Values) -> Scope:
    checkpoint = _checkpoint(values)
    models = (checkpoint.model,) if checkpoint else _named_models(values)
    tp, ep = values.one(options.TP), values.one(options.EP)
    if options.LAYER in values and not models:
        raise BadInput(
            "--moe-layer chooses a layer of a --moe-checkpoint or a --moe-model; "
            "--moe-layers sets how many copies the calls rotate over"
        )
    if tp * ep > 1 and not models:
        raise BadInput("--moe-tp and --moe-ep divide a model, so name one with --moe-model or --moe-checkpoint")
    overrides: dict[str, tuple[object, ...]] = {
        "tokens": values.all(options.TOKENS),
        "routing": values.all(options.ROUTING),
        "layers": values.all(options.LAYERS),
        "draws": values.all(options.DRAWS),
        "cache": values.all(options.CACHE),
    }
    return Scope(
        sweep=values.one(options.SWEEP),
        seed=values.one(options.SEED),
        models=tuple(rank_share(model, tp, ep) for model in models),
        overrides=overrides,
        source=checkpoint.source if checkpoint else None,
        trace=_trace(values, models, checkpoint),
    )


def _checkpoint(values: Values) -> RealLayer | None:
    text, layer = values.one(options.CHECKPOINT), values.one(options.LAYER)
    if text is None:
        return None
    if not values.of(options.MODEL).is_default:
        raise BadInput("--moe-checkpoint brings its own shape, so --moe-model cannot apply")
    with values.blaming(options.CHECKPOINT):
        return RealLayer(ModelFiles.at(text, values.of(options.CHECKPOINT).folder), layer)


def _named_models(values: Values) -> tuple[Model, ...]:
    folder, layer = values.of(options.MODEL).folder, values.one(options.LAYER)
    with values.blaming(options.MODEL):
        return tuple(parse_model(text, folder, layer) for text in values.all(options.MODEL))


def _trace(values: Values, models: Sequence[Model], checkpoint: RealLayer | None) -> Trace | None:
    text = values.one(options.TRACE)
    if text is None:
        return None
    layer, moe_layers = (checkpoint.layer, checkpoint.layers) if checkpoint else (values.one(options.LAYER), [])
    with values.blaming(options.TRACE):
        if len(models) != 1 or values.one(options.EP) > 1:
            raise BadInput(
                "a trace is of one whole model; name it with --moe-model or --moe-checkpoint, without --moe-ep"
            )
        return open_trace(values.path(options.TRACE, text), models[0], layer, moe_layers)


def _threads(values: Values) -> list[Threads]:
    nodes = values.one(options.NUMA)
    counts = values.one(options.THREADS) or (machine.default_threads(nodes),)
    with values.blaming(options.NUMA):
        if len(nodes) > counts[0]:
            raise BadInput(
                f"{len(nodes)} sub-pools need at least as many threads, not {counts[0]}; raise --moe-threads"
            )
    interop = values.one(options.INTEROP_THREADS)
    return [Threads(count, interop, nodes or tuple(machine.numa_nodes()[:count])) for count in counts]


def _python(values: Values, text: str, kernels: list[str]) -> tuple[str, str]:
    with values.blaming(options.PYTHON):
        glob, path = _for_kernels(text, kernels)
        interpreter = _executable(values, options.PYTHON, path)
        if interpreter is None:
            raise BadInput(f"{path!r} is not an executable; give the path of a Python interpreter")
    return glob, interpreter


def _launcher(values: Values, text: str, kernels: list[str]) -> tuple[str, tuple[str, ...]]:
    with values.blaming(options.LAUNCHER):
        glob, command = _for_kernels(text, kernels)
        try:
            program, *arguments = shlex.split(command) or [""]
        except ValueError as error:
            raise BadInput(f"cannot split {command!r} into words: {error}") from error
        path = _executable(values, options.LAUNCHER, program)
        if path is None:
            raise BadInput(f"{program!r} is not an executable; give a program and its arguments, as in 'numactl -l'")
    # A bare name stays as it is, so that rows match wherever the program is installed.
    return glob, (path if "/" in program else program, *arguments)


def _for_kernels(text: str, kernels: list[str]) -> tuple[str, str]:
    """Split [GLOB=]VALUE. The value may have an equals sign of its own, after a slash or a space."""
    glob, equals, value = text.partition("=")
    if not equals or re.search(r"[/\s]", glob):
        return "*", text
    return _matching(glob, kernels), value


def _executable(values: Values, option: Option[str], program: str) -> str | None:
    path = shutil.which(values.path(option, program) if "/" in program else program)
    # Links are not followed: a virtual environment is known by where its link lies.
    return path and str(Path(path).absolute())


def _matching(glob: str, names: list[str]) -> str:
    if not any(fnmatchcase(name, glob) for name in names):
        raise BadInput(f"{glob!r} matches none of {', '.join(names)}")
    return glob
