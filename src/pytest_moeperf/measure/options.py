"""The options of pytest and of the commands, each defined once. Every pytest run imports this, so it stays light."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import partial
from itertools import chain
from pathlib import Path
from typing import Any, Generic, TypeVar, get_args

from ..core.errors import BadInput, one_of, parse_whole_number
from ..core.limits import MAX_DRAWS, MAX_LAYERS, MAX_RANKS, MAX_SEED, MAX_THREADS, MAX_TOKENS, Cache, Routing
from ..core.outcome import ALLOWABLE
from ..core.units import parse_percent, parse_seconds, parse_size
from ..emulation.ptx.cards import CARDS

T = TypeVar("T")
GPUS = ("cuda", *CARDS)


def flag(name: str) -> str:
    return f"--{name.replace('_', '-')}"


@dataclass(frozen=True)
class Option(Generic[T]):
    name: str
    """As in an ini file."""
    metavar: str
    description: str
    parse: Callable[[str], T]
    """It judges the text alone. What a kernel's name or a path stands for is settled by `settings_from`."""
    default_text: str = field(default="", kw_only=True)

    @property
    def help(self) -> str:
        return f"{self.description} (default: {self.default_text})" if self.default_text else self.description

    def split(self, arguments: Iterable[str]) -> list[str]:
        """The texts to parse, from what followed each use of the option."""
        return [argument.strip() for argument in arguments][-1:]


@dataclass(frozen=True)
class Single(Option[T]):
    default: T

    @property
    def help(self) -> str:
        if self.default_text or self.default is None:
            return super().help
        return f"{self.description} (default: {self.default})"


@dataclass(frozen=True)
class Repeatable(Option[T]):
    commas: bool = True
    """Commas separate its values."""

    @property
    def help(self) -> str:
        return f"{super().help}; repeatable"

    def split(self, arguments: Iterable[str]) -> list[str]:
        if self.commas:
            arguments = [part for argument in arguments for part in argument.split(",")]
        texts = [argument.strip() for argument in arguments]
        # A stray comma is harmless, but an option that holds nothing else is a mistake to report.
        return [text for text in texts if text] or texts[:1]


@dataclass(frozen=True)
class Given:
    """What one option was set to."""

    texts: Sequence[str]
    spelling: str = ""
    """How a message names the option."""
    folder: Path = Path()
    """Relative paths start here."""
    is_default: bool = False
    """It comes from an ini file or from the command, and so yields to the command line."""


@dataclass(frozen=True)
class Values:
    """The options that were set, whether on pytest's command line, in an ini file or for a command."""

    given: Mapping[str, Given] = field(default_factory=dict)
    """By the option's name."""

    def __contains__(self, option: Option[Any]) -> bool:
        return option.name in self.given

    def of(self, option: Option[Any]) -> Given:
        return self.given.get(option.name, Given((), is_default=True))

    def one(self, option: Single[T]) -> T:
        parsed = self.all(option)
        return parsed[0] if parsed else option.default

    def all(self, option: Option[T]) -> tuple[T, ...]:
        with self.blaming(option):
            return tuple(map(option.parse, self.of(option).texts))

    def path(self, option: Option[Any], text: str) -> Path:
        return self.of(option).folder / Path(text).expanduser()

    def with_default(self, option: Option[Any], *texts: str) -> "Values":
        return Values({option.name: Given(texts, is_default=True), **self.given})

    @contextmanager
    def blaming(self, option: Option[Any]) -> Iterator[None]:
        """Bad input in this block is a mistake in this option."""
        try:
            yield
        except BadInput as error:
            spelling = self.of(option).spelling
            if not spelling:
                raise
            raise BadInput(f"{spelling}: {error}") from error


def _number(low: int, high: int, what: str = "it") -> Callable[[str], int]:
    return partial(parse_whole_number, low=low, high=high, what=what)


def _choice(what: str, choices: Sequence[str]) -> Callable[[str], str]:
    return partial(one_of, what, choices=choices)


def _hardware_to_emulate(text: str) -> tuple[str, ...]:
    parts = [part.strip() for part in text.split(",") if part.strip()] or [text]
    words = tuple(dict.fromkeys(one_of("hardware to emulate", part, ["amx", *GPUS, "none"]) for part in parts))
    if len(gpus := [word for word in words if word in GPUS]) > 1:
        raise BadInput(f"a run emulates one GPU, not {' and '.join(gpus)}; run pytest once for each")
    return words


def emulated_hardware(values: Values) -> tuple[str, ...]:
    """A later GPU replaces an earlier one, such as that in addopts, and `none` cancels all that came before it."""
    wanted: list[str] = []
    for word in chain.from_iterable(values.all(EMULATE)):
        if word == "none":
            wanted = []
        else:
            replaced = GPUS if word in GPUS else (word,)
            wanted = [*(earlier for earlier in wanted if earlier not in replaced), word]
    return tuple(wanted)


def _thread_counts(text: str) -> tuple[int, ...]:
    """From the fewest to the most."""
    parts = [part.strip() for part in text.split(",") if part.strip()] or [text]
    return tuple(sorted({parse_whole_number(part, 1, MAX_THREADS) for part in parts}))


def _numa_nodes(text: str) -> tuple[int, ...]:
    from ..core.machine import numa_nodes

    usable = [str(node) for node in numa_nodes()]
    return tuple(int(one_of("NUMA node", node.strip(), usable)) for node in text.split(","))


def _format(text: str) -> str:
    from ..formats import mix_of, parts_of

    return mix_of(parts_of(text))


def _sweep(text: str) -> str:
    from .sweeps import SWEEPS

    return one_of("sweep", text, SWEEPS)


KERNEL = Repeatable("moe_kernel", "NAME", "a name, a glob, module:function or module:Class", str, default_text="all")
MODEL = Repeatable(
    "moe_model",
    "SPEC",
    "a preset, config.json, folder, GGUF file, hub id, or experts=8,top_k=2,hidden=1024,intermediate=512",
    str,
    commas=False,
)
FORMAT = Repeatable("moe_format", "NAMES", "only these weight formats, such as int4,bf16", _format)
TOKENS = Repeatable(
    "moe_tokens",
    "COUNTS",
    "token counts, such as 1,16,256",
    _number(1, MAX_TOKENS, "a token count"),
    default_text="the sweep's",
)
ROUTING = Repeatable(
    "moe_routing",
    "KINDS",
    f"any of {', '.join(get_args(Routing))}",
    _choice("routing", get_args(Routing)),
    default_text="the sweep's",
)
REQUIRE = Repeatable(
    "moe_require",
    "WHAT",
    "amx, cuda, sm100 or kernel names: fail the run if they were skipped, or hardware fell back",
    str,
)
EMULATE = Repeatable(
    "moe_emulate",
    "WHAT",
    "check kernels on a CPU, and give no times: amx, and h100, b200, l40s, or cuda for each kernel's own GPU",
    _hardware_to_emulate,
    commas=False,
    default_text="none",
)
PYTHON = Repeatable(
    "moe_python",
    "[GLOB=]PATH",
    "the interpreter for the workers of matching kernels",
    str,
    commas=False,
    default_text="this one",
)
LAUNCHER = Repeatable(
    "moe_launcher",
    "[GLOB=]COMMAND",
    "a program to put in front of the workers of matching kernels, such as numactl",
    str,
    commas=False,
)
PARAM = Repeatable(
    "moe_param",
    "NAME=VALUES",
    "run each kernel that has this parameter with each value, such as block=16,64,256",
    str,
    commas=False,
)
FAULTS = Repeatable(
    "moe_faults", "FILE", "a TOML list of known faults, which are expected to fail and never timed", str, commas=False
)

SWEEP = Single("moe_sweep", "NAME", "quick, standard or full", _sweep, "standard")
TP = Single("moe_tp", "N", "one rank's share of the model under tensor parallelism", _number(1, MAX_RANKS), 1)
EP = Single("moe_ep", "N", "one rank's share of the model under expert parallelism", _number(1, MAX_RANKS), 1)
CHECKPOINT = Single[str | None](
    "moe_checkpoint",
    "PATH_OR_ID",
    "take the model, its weights and its router from safetensors or a GGUF file",
    str,
    None,
)
TRACE = Single[str | None](
    "moe_trace",
    "FILE",
    "replay recorded routing: vLLM's .npy of expert ids, or a file from `moeperf record`",
    str,
    None,
)
LAYER = Single[int | None](
    "moe_layer",
    "N",
    "which of the model's layers to take",
    _number(0, 1 << 20),
    None,
    default_text="the first with experts",
)
MEMORY = Single[int | None](
    "moe_memory",
    "SIZE",
    "the memory budget over all processes",
    parse_size,
    None,
    default_text="a share of this machine's",
)
THREADS = Single[tuple[int, ...]](
    "moe_threads",
    "COUNTS",
    "threads for every CPU kernel, such as 8 or 1,2,4",
    _thread_counts,
    (),
    default_text="usable cores minus one",
)
INTEROP_THREADS = Single("moe_interop_threads", "N", "torch's inter-op threads", _number(1, MAX_THREADS), 1)
NUMA = Single[tuple[int, ...]](
    "moe_numa",
    "NODES",
    "a sub-pool of threads on each of these NUMA nodes, such as 0,1",
    _numa_nodes,
    (),
    default_text="every usable node",
)
LAYERS = Single[int | None](
    "moe_layers",
    "N",
    "copies of the layer that the calls rotate over",
    _number(1, MAX_LAYERS),
    None,
    default_text="enough to defeat the cache",
)
DRAWS = Single[int | None](
    "moe_draws", "N", "batches per case", _number(1, MAX_DRAWS), None, default_text="enough to reach most experts"
)
CACHE = Single[str | None](
    "moe_cache", "STATE", "cold or warm", _choice("cache state", get_args(Cache)), None, default_text="cold"
)
SEED = Single("moe_seed", "N", "the seed of all weights and inputs", _number(0, MAX_SEED), 0)
COMPARE = Single[str | None](
    "moe_compare",
    "RUN",
    "fail each benchmark that is slower than in this saved run: a number, a file or a git ref",
    str,
    None,
)
THRESHOLD = Single[float | None](
    "moe_threshold", "PERCENT", "the slowdown that --moe-compare lets pass", parse_percent, None, default_text="3%%"
)
DUMP = Single[str | None]("moe_dump", "DIR", "save each failing case here, for `moeperf replay`", str, None)
TIMEOUT = Single[float]("moe_timeout", "SECONDS", "how long one load or call may take", parse_seconds, 300)

OPTIONS: tuple[Option[Any], ...] = (
    *(KERNEL, MODEL, FORMAT, TOKENS, ROUTING, REQUIRE, EMULATE, PYTHON, LAUNCHER, PARAM, FAULTS),
    *(SWEEP, TP, EP, CHECKPOINT, TRACE, LAYER, MEMORY, THREADS, INTEROP_THREADS, NUMA, LAYERS, DRAWS, CACHE, SEED),
    *(COMPARE, THRESHOLD, DUMP, TIMEOUT),
)
SWITCHES = {
    "moe_in_process": "run kernels inside pytest, for debuggers and profilers",
    **{f"moe_allow_{outcome}": f"pass although {what}" for outcome, what in ALLOWABLE.items()},
    "moe_allow_other_hardware": "let --moe-compare use a run from different hardware",
}
"""The options that take no value, each with its help."""
