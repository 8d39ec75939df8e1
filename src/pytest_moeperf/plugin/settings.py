"""The options, parsed once."""

import re
import shlex
import shutil
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from fnmatch import fnmatchcase
from itertools import takewhile
from pathlib import Path
from typing import TypeVar, get_args

import pytest

from ..checkpoints.layer import RealLayer
from ..checkpoints.traces import open_trace
from ..core import machine
from ..core.errors import BadInput, one_of, parse_whole_number
from ..core.markers import HARDWARE
from ..core.units import parse_percent, parse_seconds, parse_size
from ..formats import mix_of, parts_of
from ..kernels.registry import names_by_choice, select
from ..kernels.spec import Process, Threads
from ..kernels.tunables import on_threads, parse_choices, thread_counts, with_settings
from ..measure.faults import BUILT_IN, read_faults
from ..measure.settings import Settings
from ..measure.sweeps import SWEEPS, Scope
from ..models.files import ModelFiles, Source, Trace
from ..models.model import MAX_RANKS, Model, rank_share
from ..models.presets import parse_model
from ..ops.case import MAX_DRAWS, MAX_LAYERS, MAX_SEED, MAX_THREADS, MAX_TOKENS, Cache, Routing
from .options import flag, listed, value_of

T = TypeVar("T")
SETTINGS = pytest.StashKey[Settings]()


def validate(config: pytest.Config) -> Settings:
    try:
        return settings_of(config)
    except BadInput as error:
        raise pytest.UsageError(str(error)) from None


def settings_of(config: pytest.Config) -> Settings:
    if SETTINGS not in config.stash:
        config.stash[SETTINGS] = _parse(_Options(config))
    return config.stash[SETTINGS]


@dataclass(frozen=True)
class _Options:
    config: pytest.Config

    def one(self, name: str, parse: Callable[[str], T], default: T) -> T:
        given = self.config.getoption(name)
        with self.blaming(name):
            text = given if given is not None else self.config.getini(name)
            return default if given is None and text == "" else parse(str(text).strip())

    def each(self, name: str, parse: Callable[[str], T], *, commas: bool = True) -> tuple[T, ...]:
        with self.blaming(name):
            return tuple(map(parse, listed(self.config, name, commas=commas)))

    def path(self, name: str, text: str) -> Path:
        """Paths in an ini file are relative to it."""
        from_ini = self.config.getoption(name) is None
        return (self.config.rootpath if from_ini else self.config.invocation_params.dir) / Path(text).expanduser()

    @contextmanager
    def blaming(self, name: str) -> Iterator[None]:
        try:
            yield
        except (BadInput, TypeError) as error:
            source = name if self.config.getoption(name) is None else flag(name)
            raise BadInput(f"{source}: {error}") from error


def _parse(options: _Options) -> Settings:
    scope, config = _scope(options), options.config
    formats = options.each("moe_format", lambda text: mix_of(parts_of(text)))
    choices = options.each("moe_kernel", str)
    if any(":" in choice for choice in choices):
        sys.path.append(str(config.invocation_params.dir))
    with options.blaming("moe_kernel"):
        specs = select(choices)
    with options.blaming("moe_param"):
        specs = with_settings(specs, parse_choices(listed(config, "moe_param", commas=False)))
    if formats and not any(spec.adapter.takes_format(name) for name in formats for spec in specs):
        raise BadInput(f"none of the chosen kernels takes {' or '.join(formats)} weights")
    names = list(dict.fromkeys(spec.name for spec in specs))
    options.each("moe_require", lambda text: _known(text, [*HARDWARE, *names]))
    own_faults = options.each("moe_faults", lambda text: read_faults(options.path("moe_faults", text)), commas=False)
    emulate = options.each("moe_emulate", lambda text: one_of("hardware to emulate", text, ["amx", "cuda", "none"]))
    # A later `none` cancels what came before it, such as a value in addopts.
    emulate = tuple(takewhile(lambda each: each != "none", reversed(emulate)))
    options.one("moe_threshold", parse_percent, 0.0)
    threads = _threads(options)
    memory = options.one("moe_memory", parse_size, None)
    settings = Settings(
        scope=scope,
        specs=[],
        formats=formats,
        budget=machine.default_budget() if memory is None else memory,
        whole_layers=machine.asks_for_whole_layers(memory),
        named=names_by_choice(choices),
        process=_process(options, threads[-1]),
        dump=options.one("moe_dump", lambda text: _folder(options.path("moe_dump", text)), None),
        launchers=options.each("moe_launcher", lambda text: _launcher(text, names, options), commas=False),
        emulate=emulate,
        pythons=options.each("moe_python", lambda text: _python(text, names, options), commas=False),
        faults=[fault for faults in (read_faults(BUILT_IN), *own_faults) for fault in faults],
        debugging=config.getoption("usepdb", False),
    )
    for name, given in (
        ("moe_python", settings.pythons),
        ("moe_launcher", settings.launchers),
        ("moe_emulate", emulate),
    ):
        if settings.process.in_process and given:
            raise BadInput(f"--moe-in-process runs no worker, so {flag(name)} cannot apply")
    return replace(settings, specs=on_threads([*map(settings.configured, specs)], threads))


def _scope(options: _Options) -> Scope:
    models, source, trace = _models(options)
    overrides: dict[str, tuple[object, ...]] = {
        "tokens": options.each("moe_tokens", _number("a token count", 1, MAX_TOKENS)),
        "routing": options.each("moe_routing", lambda text: one_of("routing", text, get_args(Routing))),
    }
    for name, limit in (("layers", MAX_LAYERS), ("draws", MAX_DRAWS)):
        if count := options.one(f"moe_{name}", _number("it", 1, limit), 0):
            overrides[name] = (count,)
    if cache := options.one("moe_cache", lambda text: one_of("cache state", text, get_args(Cache)), ""):
        overrides["cache"] = (cache,)
    sweep = options.one("moe_sweep", lambda text: one_of("sweep", text, SWEEPS), "standard")
    return Scope(sweep, options.one("moe_seed", _number("it", 0, MAX_SEED), 0), models, overrides, source, trace)


def _models(options: _Options) -> tuple[tuple[Model, ...], Source | None, Trace | None]:
    tp, ep = (options.one(name, _number("it", 1, MAX_RANKS), 1) for name in ("moe_tp", "moe_ep"))
    layer = options.one("moe_layer", _number("it", 0, 1 << 20), None)
    files = options.one("moe_checkpoint", lambda text: ModelFiles.at(text, options.path("moe_checkpoint", ".")), None)
    if files and options.config.getoption("moe_model"):
        raise BadInput("--moe-checkpoint brings its own shape, so --moe-model cannot apply")
    source, moe_layers = None, []
    if files:
        with options.blaming("moe_checkpoint"):
            real = RealLayer(files, layer)
            models: tuple[Model, ...] = (real.model,)
            source, layer, moe_layers = real.source, real.layer, real.layers
    else:
        folder = options.path("moe_model", ".")
        models = options.each("moe_model", lambda text: parse_model(text, folder, layer), commas=False)
    if layer is not None and not models:
        raise BadInput(
            "--moe-layer chooses a layer of a --moe-checkpoint or a --moe-model; "
            "--moe-layers sets how many copies take turns"
        )
    if tp * ep > 1 and not models:
        raise BadInput("--moe-tp and --moe-ep divide a model, so name one with --moe-model or --moe-checkpoint")

    def trace(text: str) -> Trace:
        if len(models) != 1 or ep > 1:
            raise BadInput(
                "a trace is of one whole model; name it with --moe-model or --moe-checkpoint, without --moe-ep"
            )
        return open_trace(options.path("moe_trace", text), models[0], layer, moe_layers)

    return tuple(rank_share(model, tp, ep) for model in models), source, options.one("moe_trace", trace, None)


def _threads(options: _Options) -> list[Threads]:
    named: tuple[int, ...] = options.one("moe_numa", _nodes, ())
    counts = options.one("moe_threads", thread_counts, [machine.default_threads(named)])
    if len(named) > counts[0]:
        with options.blaming("moe_numa"):
            raise BadInput(
                f"{len(named)} sub-pools need at least as many threads, not {counts[0]}; raise --moe-threads"
            )
    interop = options.one("moe_interop_threads", _number("it", 1, MAX_THREADS), 1)
    return [Threads(count, interop, named or tuple(machine.numa_nodes()[:count])) for count in counts]


def _folder(path: Path) -> Path:
    if path.exists() and not path.is_dir():
        raise BadInput(f"it takes a folder, and {path} is a file")
    return path


def _process(options: _Options, threads: Threads) -> Process:
    return Process(
        threads=threads,
        timeout=options.one("moe_timeout", parse_seconds, Process.timeout),
        in_process=value_of(options.config, "moe_in_process"),
    )


def _number(what: str, low: int, high: int) -> Callable[[str], int]:
    return lambda text: parse_whole_number(text, low, high, what)


def _nodes(text: str) -> tuple[int, ...]:
    usable = [str(node) for node in machine.numa_nodes()]
    return tuple(int(one_of("NUMA node", node.strip(), usable)) for node in text.split(","))


def _python(text: str, kernels: list[str], options: _Options) -> tuple[str, str]:
    glob, path = _for_kernels(text, kernels)
    if (found := _executable("moe_python", path, options)) is None:
        raise BadInput(f"{path!r} is not an executable; give the path of a Python interpreter")
    return glob, found


def _launcher(text: str, kernels: list[str], options: _Options) -> tuple[str, tuple[str, ...]]:
    glob, command = _for_kernels(text, kernels)
    try:
        program, *arguments = shlex.split(command) or [""]
    except ValueError as error:
        raise BadInput(f"cannot split {command!r} into words: {error}") from error
    if (found := _executable("moe_launcher", program, options)) is None:
        raise BadInput(f"{program!r} is not an executable; give a program and its arguments, as in 'numactl -l'")
    # A bare name stays as it is, so that rows match wherever the program is installed.
    return glob, (found if "/" in program else program, *arguments)


def _for_kernels(text: str, kernels: list[str]) -> tuple[str, str]:
    """Split [GLOB=]VALUE. The value may have an equals sign of its own, after a slash or a space."""
    glob, equals, value = text.partition("=")
    return ("*", text) if not equals or re.search(r"[/\s]", glob) else (_known(glob, kernels), value)


def _executable(option: str, path: str, options: _Options) -> str | None:
    found = shutil.which(options.path(option, path) if "/" in path else path)
    # Links are not followed: a virtual environment is known by where its link lies.
    return found and str(Path(found).absolute())


def _known(glob: str, names: list[str]) -> str:
    if not any(fnmatchcase(name, glob) for name in names):
        raise BadInput(f"{glob!r} matches none of {', '.join(names)}")
    return glob
