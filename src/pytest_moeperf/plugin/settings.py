"""The options, parsed once."""

import shutil
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from fnmatch import fnmatchcase
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeVar

import pytest

from .. import machine
from ..cases.case import CACHES, LIMITS, MAX_SEED, ROUTINGS, Source
from ..cases.faults import BUILT_IN, KnownFault, read_faults
from ..cases.memory import BUDGETS
from ..cases.model import Model, rank_share
from ..cases.model_files import ModelFiles
from ..cases.model_spec import parse_model
from ..cases.sweeps import SWEEPS, Scope
from ..errors import BadInput, one_of, whole_number
from ..history.evidence import THRESHOLD, parse_threshold
from ..units import parse_seconds, parse_size
from .options import flag
from .state import HARDWARE_MARKERS, listed

if TYPE_CHECKING:
    from ..kernels.registry import Adapter
    from ..runner.lab import WorkerOptions

T = TypeVar("T")
MAX_THREADS = 4096
_SETTINGS = pytest.StashKey["Settings"]()


@dataclass(frozen=True)
class Settings:
    scope: Scope
    adapters: "list[Adapter]"
    formats: tuple[str, ...]
    budget: int
    workers: "WorkerOptions"
    faults: list[KnownFault]
    baseline: str
    threshold: float
    allow_other_hardware: bool


def validate(config: pytest.Config) -> None:
    try:
        settings(config)
    except BadInput as error:
        raise pytest.UsageError(str(error)) from None


def settings(config: pytest.Config) -> Settings:
    if _SETTINGS not in config.stash:
        config.stash[_SETTINGS] = _parse(_Options(config))
    return config.stash[_SETTINGS]


@dataclass(frozen=True)
class _Options:
    config: pytest.Config

    def one(self, name: str, parse: Callable[[str], T], default: T) -> T:
        given = self.config.getoption(f"moe_{name}")
        with self.blaming(name):
            text = given if given is not None else self.config.getini(f"moe_{name}")
            return default if given is None and text == "" else parse(str(text).strip())

    def each(self, name: str, parse: Callable[[str], T], *, commas: bool = True) -> tuple[T, ...]:
        with self.blaming(name):
            return tuple(map(parse, listed(self.config, name, commas=commas)))

    def switch(self, name: str) -> bool:
        return bool(self.config.getoption(f"moe_{name}") or self.config.getini(f"moe_{name}"))

    def path(self, name: str, text: str) -> Path:
        """Paths in an ini file are relative to it."""
        from_ini = self.config.getoption(f"moe_{name}") is None
        return (self.config.rootpath if from_ini else self.config.invocation_params.dir) / Path(text).expanduser()

    @contextmanager
    def blaming(self, name: str) -> Iterator[None]:
        try:
            yield
        except (BadInput, TypeError) as error:
            source = f"moe_{name}" if self.config.getoption(f"moe_{name}") is None else flag(name)
            raise BadInput(f"{source}: {error}") from error


def _parse(options: _Options) -> Settings:
    scope = _scope(options)
    budget = options.one("memory", parse_size, BUDGETS[scope.sweep])
    own_faults = options.each("faults", lambda text: read_faults(options.path("faults", text)), commas=False)
    faults = [fault for faults in (read_faults(BUILT_IN), *own_faults) for fault in faults]
    threshold = options.one("threshold", parse_threshold, THRESHOLD)

    # The cheap mistakes are out of the way. The rest needs torch.
    from ..formats import FORMATS
    from ..kernels.registry import select

    formats = options.each("format", lambda text: one_of("format", text, FORMATS))
    specs = options.each("kernel", str)
    if any(":" in spec for spec in specs):
        sys.path.append(str(options.config.invocation_params.dir))
    with options.blaming("kernel"):
        adapters = select(specs)
    if formats and not any(name in adapter.formats for name in formats for adapter in adapters):
        raise BadInput(f"none of the chosen kernels takes {' or '.join(formats)} weights")
    names = list(dict.fromkeys(adapter.name for adapter in adapters))
    options.each("require", lambda text: _known(text, [*HARDWARE_MARKERS, *names]))
    gate = options.one("compare", str, ""), threshold, options.switch("allow_other_hardware")
    return Settings(scope, adapters, formats, budget, _workers(options, names), faults, *gate)


def _scope(options: _Options) -> Scope:
    models, source = _models(options)
    overrides: dict[str, tuple[Any, ...]] = {
        "model": models,
        "tokens": options.each("tokens", _number("a token count", 1, LIMITS["tokens"])),
        "routing": options.each("routing", lambda text: one_of("routing", text, ROUTINGS)),
    }
    for name in ("layers", "draws"):
        if count := options.one(name, _number("it", 1, LIMITS[name]), 0):
            overrides[name] = (count,)
    if cache := options.one("cache", lambda text: one_of("cache state", text, CACHES), ""):
        overrides["cache"] = (cache,)
    return Scope(
        sweep=options.one("sweep", lambda text: one_of("sweep", text, SWEEPS), "standard"),
        seed=options.one("seed", _number("it", 0, MAX_SEED), 0),
        overrides={name: values for name, values in overrides.items() if values},
        source=source,
    )


def _models(options: _Options) -> tuple[tuple[Model, ...], Source | None]:
    tp, ep = (options.one(name, _number("it", 1, LIMITS["ranks"]), 1) for name in ("tp", "ep"))
    layer = options.one("layer", _number("it", 0, 1 << 20), None)
    files = options.one("checkpoint", lambda text: ModelFiles.at(text, options.path("checkpoint", ".")), None)
    if files and options.config.getoption("moe_model"):
        raise BadInput("--moe-checkpoint brings its own shape, so --moe-model cannot apply")
    if layer is not None and not files:
        raise BadInput(
            "--moe-layer chooses a layer of a --moe-checkpoint; --moe-layers sets how many copies take turns"
        )
    source = None
    if files:
        from ..checkpoints.layer import RealLayer

        with options.blaming("checkpoint"):
            real = RealLayer(files, layer)
            models: tuple[Model, ...] = (real.model,)
            source = real.source
    else:
        models = options.each("model", lambda text: parse_model(text, options.path("model", ".")), commas=False)
    if tp * ep > 1 and not models:
        raise BadInput("--moe-tp and --moe-ep divide a model, so name one with --moe-model or --moe-checkpoint")
    return tuple(rank_share(model, tp, ep) for model in models), source


def _workers(options: _Options, kernels: list[str]) -> "WorkerOptions":
    from ..runner.lab import WorkerOptions
    from ..worker.host import Threads

    count = options.one("threads", _number("it", 1, MAX_THREADS), machine.default_threads())
    nodes = options.one("numa", lambda text: _nodes(text, count), tuple(machine.numa_nodes()[:count]))
    workers = WorkerOptions(
        threads=Threads(count, options.one("interop_threads", _number("it", 1, MAX_THREADS), 1), nodes),
        timeout=options.one("timeout", parse_seconds, 300.0),
        in_process=options.switch("in_process"),
        pythons=options.each("python", lambda text: _python(text, kernels, options), commas=False),
    )
    if workers.in_process and workers.pythons:
        raise BadInput("--moe-in-process runs no worker, so --moe-python cannot apply")
    return workers


def _number(what: str, low: int, high: int) -> Callable[[str], int]:
    return lambda text: whole_number(what, int(text) if text.isdecimal() and len(text) < 30 else text, low, high)


def _nodes(text: str, threads: int) -> tuple[int, ...]:
    usable = [str(node) for node in machine.numa_nodes()]
    nodes = tuple(int(one_of("NUMA node", node.strip(), usable)) for node in text.split(","))
    if len(nodes) > threads:
        raise BadInput(f"{len(nodes)} sub-pools need at least as many threads, not {threads}; raise --moe-threads")
    return nodes


def _python(text: str, kernels: list[str], options: _Options) -> tuple[str, str]:
    glob, equals, path = text.partition("=")
    if not equals or "/" in glob:
        glob, path = "*", text
    found = shutil.which(options.path("python", path) if "/" in path else path)
    if found is None:
        raise BadInput(f"{path!r} is not an executable; give the path of a Python interpreter")
    # Links are not followed: a virtual environment is known by where its link lies.
    return _known(glob, kernels), str(Path(found).absolute())


def _known(glob: str, names: list[str]) -> str:
    if not any(fnmatchcase(name, glob) for name in names):
        raise BadInput(f"{glob!r} matches none of {', '.join(names)}")
    return glob
