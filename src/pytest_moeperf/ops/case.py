"""A case is one thing to run. The same case always gives the same bytes."""

from dataclasses import dataclass, fields, replace
from functools import cache, cached_property
from typing import Any, ClassVar, Literal, get_args

from ..core.errors import one_of, true_or_false, whole_number
from ..core.limits import MAX_DRAWS, MAX_LAYERS, MAX_THREADS, MAX_TOKENS, Cache, Routing
from ..models.files import Source, Trace
from ..models.model import Model
from ..models.router import Router
from .forward import LayerDescription, describe_layer

Mixing = Literal["softmax", "signed", "uneven"]
Activations = Literal["normal", "small", "magnitudes", "large", "very_large", "outliers", "sparse", "flat", "nan"]
Layout = Literal["dense", "sliced", "transposed", "unaligned"]
Reduction = Literal["atomic", "fp32", "plain"]
Logits = Literal["normal", "ties", "negative", "underflow", "large", "large_bias", "nonfinite"]
GuardPageSide = Literal["none", "end", "start", "malloc"]
PATTERNS = ("random", "uniform_scale", "alternating_scale", "ramp_scale")
DRAWN = ("drawn", "signed_scales", "zero_scales", "wide_scales", "extreme_codes", "code_bands", "subnormal_codes")
DEFAULT_OPERATION = "layer"
USUAL_CAPACITY = 4096
USUAL_BLOCK_SIZE = 16
WHOLE_ROW = -1
# The counts are odd and the widths unequal, so that a kernel cannot confuse two indices and go unnoticed.
PROBE = Model(experts=9, top_k=3, hidden=384, intermediate=256)
OPERATIONS: dict[str, type["Parameters"]] = {}


@dataclass(frozen=True)
class Parameters:
    """The fields of a case that belong to one operation. A subclass that has a `name` is registered under it."""

    name: ClassVar[str]
    takes_ids: ClassVar[bool] = False
    """Whether the batches of this operation have `ids`, which name the experts of each token."""
    activates: ClassVar[bool] = False
    """Whether it computes the model's activation. The other operations take only the shape from a model."""
    has_weights: ClassVar[bool] = True
    """Without any, a kernel needs no `load`."""
    has_format: ClassVar[bool] = True
    """Without one, a kernel declares no `formats`."""

    def __init_subclass__(cls) -> None:
        super().__init_subclass__()
        if "name" in vars(cls):
            OPERATIONS[cls.name] = cls

    def size_label(self, tokens: int) -> str:
        return f"t{tokens}"

    def variations(self) -> dict[str, object]:
        """Words for a test's id, each with whether it applies."""
        return {}


@dataclass(frozen=True)
class Plan:
    """The fields of a case that say how large it is made on this machine."""

    resident_experts: int
    layers: int
    draws: int
    stand_in: bool
    scale: int
    pools: int


@dataclass(frozen=True, kw_only=True)
class Case:
    """An operation, a shape, a weight format and the kinds of input. docs/api.md lists the values.

    A marker may name several operations, so another operation's parameter is accepted too. It shows in the id, but the
    case does not keep it, and the attribute gives its default.
    """

    op: str = DEFAULT_OPERATION
    model: Model = PROBE
    format: str = ""
    """In a marker, an empty format stands for every format that the kernel takes."""
    group: int = 0
    """The weights that share a scale, where that is not the format's usual number. -1 is the whole row."""
    weights: str = "drawn"
    expert_map: bool = False
    tokens: int = 1
    routing: Routing = "uniform"
    mixing: Mixing = "softmax"
    activations: Activations = "normal"
    layout: Layout = "dense"
    """How the activations, ids and routing weights lie in memory."""
    cache: Cache = "cold"
    neighbour: bool = False
    """A second layer with other weights is loaded too, and runs before every call."""
    reloaded: bool = False
    """A layer with other weights at the same addresses was loaded, run and dropped before this one."""
    sub_pools: int = 0
    """The kernel gets this many sub-pools of threads on one NUMA node, whatever the options say."""
    threads: int = 0
    """The kernel gets this many threads, whatever the options say and however few cores there are."""
    fence: GuardPageSide = "none"
    """At this end, each input, output and weight lies against a guard page, which the kernel must not even read.

    With `malloc`, one follows each block that the kernel allocates itself.
    """
    dirty: bool = False
    """A larger batch of NaN runs before every call, and fresh memory is full of NaN."""
    soak: int = 0
    """After the batches are judged, their calls are made this often in all, and judged again. Memory must not grow."""
    switch: str = ""
    """The one of the adapter's `switches` that is on. In a marker, `each` stands for each of them in turn."""
    fixed_size: bool = False
    """The case is about its very size, so it is never made smaller, and no other model or token count replaces it."""
    seed: int = 0
    source: Source | None = None
    """A checkpoint's layer. Its weights replace the random ones, and its router replaces uniform routing."""
    trace: Trace | None = None
    """Recorded routing, which replaces uniform routing. Recorded inputs replace normal activations there."""

    # Each of these is a parameter of one operation, whose class explains and checks it.
    ranks: int = 1
    block: int = 0
    multiply: bool = False
    reduce: Reduction = "atomic"
    capacity: int = USUAL_CAPACITY
    rows: tuple[int, ...] = ()
    router: Router | None = None
    logits: Logits = "normal"
    block_size: int = USUAL_BLOCK_SIZE
    other_words: tuple[tuple[str, str], ...] = ()
    """The words in its id that come from other operations' parameters, each after the name of its operation."""

    # The planner fills in whichever of these is 0.
    layers: int = 0
    """The copies of the layer that calls rotate over."""
    draws: int = 0
    """The batches to run."""
    resident_experts: int = 0
    """The experts in memory, where those are fewer than the model has."""
    # Saved dumps have this name as a key, so it cannot change.
    stand_in: bool = False
    """It is a reduced layer, in which each expert gets the load that one of the model's would get."""
    scale: int = 1
    """A reduced layer has the model's top_k divided by this, and so does that much less work."""
    pools: int = 1
    """The sub-pools of threads, among which a kernel may divide the layer."""

    def __post_init__(self) -> None:
        self._validate()
        own = _parameter_names(self.op)
        for op in OPERATIONS:
            given = [name for name in _parameter_names(op) if getattr(self, name) != getattr(Case, name)]
            if not given:
                continue
            # An operation checks its parameters as it is built.
            parameters = self._parameters_of(op)
            foreign = [name for name in given if name not in own]
            if foreign:
                self._keep_only_in_id(op, foreign, _words(parameters.variations()))

    def _keep_only_in_id(self, op: str, names: list[str], words: list[str]) -> None:
        pairs = [pair for pair in self.other_words if pair[0] != op] + [(op, word) for word in words]
        object.__setattr__(self, "other_words", tuple(sorted(pairs, key=lambda pair: pair[0])))
        for name in names:
            object.__setattr__(self, name, getattr(Case, name))

    def _parameters_of(self, op: str) -> Parameters:
        return OPERATIONS[op](**{name: getattr(self, name) for name in _parameter_names(op)})

    @cached_property
    def parameters(self) -> Parameters:
        return self._parameters_of(self.op)

    @property
    def plan(self) -> Plan:
        return Plan(self.resident_experts, self.layers, self.draws, self.stand_in, self.scale, self.pools)

    @property
    def experts(self) -> int:
        """The experts that the kernel is given, which may be fewer than the model's."""
        return self.resident_experts or self.model.experts

    @property
    def has_fewer_experts(self) -> bool:
        return self.experts < self.model.experts

    @property
    def top_k(self) -> int:
        """The experts for each token in this run, which for a reduced layer may be fewer than the model's."""
        return self.model.top_k // self.scale

    @property
    def ep(self) -> int:
        """The ranks of expert parallelism. They matter only to an operation that takes ids."""
        return self.model.ep if OPERATIONS[self.op].takes_ids else 1

    @property
    def all_experts(self) -> int:
        """The experts that an id can name, on this rank or on another."""
        return self.experts * self.ep

    @property
    def first_expert(self) -> int:
        """The id of this rank's first expert. The rank is the middle one, since rank 0 hides a wrong offset."""
        return self.ep // 2 * self.experts

    @property
    def own_experts(self) -> range:
        return range(self.first_expert, self.first_expert + self.experts)

    @property
    def whole(self) -> "Case":
        """The case with all the model's experts."""
        return self.planned(resident_experts=0, stand_in=False, scale=1)

    @property
    def hidden(self) -> int:
        return self.model.hidden

    @property
    def intermediate(self) -> int:
        return self.model.intermediate

    @property
    def description(self) -> LayerDescription:
        """What the layer computes between its GEMMs."""
        return describe_layer(self.model) if OPERATIONS[self.op].activates else LayerDescription()

    @property
    def is_traced(self) -> bool:
        """A case that is about some kind of routing or activations, or has another shape, keeps its random inputs."""
        fits = self.trace and (self.trace.experts, self.trace.top_k) == (self.model.experts, self.model.top_k)
        return bool(
            fits and OPERATIONS[self.op].takes_ids and (self.routing, self.activations) == ("uniform", "normal")
        )

    @property
    def features(self) -> frozenset[str]:
        """What a kernel must declare to be given this case."""
        skips = self.routing == "skipped" and OPERATIONS[self.op].takes_ids
        used = {
            "expert_map": self.expert_map,
            "skipped_ids": skips,
            "strided_inputs": self.layout in ("sliced", "transposed"),
            "unaligned_inputs": self.layout == "unaligned",
            "sub_pools": self.sub_pools > 0,
        }
        return frozenset(name for name, applies in used.items() if applies)

    @property
    def weights_key(self) -> tuple[object, ...]:
        """This is equal for two cases exactly when one set of loaded weights serves both."""
        layer = (self.experts, self.ep, self.top_k, self.hidden, self.intermediate, self.description)
        return (self.op, *layer, self.format, self.group, self.weights, self.expert_map, self.seed, self.source)

    @property
    def shown_format(self) -> str:
        return self.format if self.parameters.has_format else ""

    @property
    def size_label(self) -> str:
        return self.parameters.size_label(self.tokens)

    @property
    def variations(self) -> list[str]:
        """Short words for the ways in which this case differs from the plain one."""
        words: dict[str, object] = {
            **dict.fromkeys(self.description.words, not self.model.name),
            "traced": self.is_traced,
            self.weights: self.weights != "drawn",
            "mapped": self.expert_map,
            self.routing: self.routing != "uniform",
            f"{self.mixing}_mix": self.mixing != "softmax",
            f"{self.activations}_x": self.activations != "normal",
            self.layout: self.layout != "dense",
        }
        for op in OPERATIONS:
            others = {word: True for other, word in self.other_words if other == op}
            words |= self.parameters.variations() if op == self.op else others
        words |= {self.cache: self.cache != "cold", "neighbour": self.neighbour, "reloaded": self.reloaded}
        words |= {f"pools{self.sub_pools}": self.sub_pools, f"threads{self.threads}": self.threads}
        words |= {f"fenced_{self.fence}": self.fence != "none", "dirty": self.dirty, f"soak{self.soak}": self.soak}
        return _words(words | {self.switch: self.switch})

    def planned(self, **changes: Any) -> "Case":
        """The same case with some fields of its plan changed."""
        is_unchanged = all(getattr(self, name) == value for name, value in changes.items())
        return self if is_unchanged else replace(self, **changes)

    def label(self, kernel: str = "") -> str:
        """The case as it was asked for. Saved runs know a benchmark by this, however large it was made."""
        weight_format = f"{self.format}_g{self.group if self.group > 0 else 'row'}" if self.group else self.shown_format
        parts = [self.op, kernel, weight_format, str(self.model), self.size_label, *self.variations]
        return "-".join(part for part in parts if part)

    def true_label(self, kernel: str = "") -> str:
        """With the experts that the kernel gets, where those are fewer than the model's."""
        reduction = f"-{self.experts}of{self.model.experts}experts" if self.has_fewer_experts else ""
        return self.label(kernel) + reduction + (f"-top{self.top_k}" if self.scale > 1 else "")

    def __str__(self) -> str:
        return self.true_label()

    def _validate(self) -> None:
        one_of("operation", self.op, OPERATIONS)
        one_of("kind of weights", self.weights, DRAWN + PATTERNS)
        one_of("routing", self.routing, get_args(Routing))
        one_of("mixing", self.mixing, get_args(Mixing))
        one_of("kind of activations", self.activations, get_args(Activations))
        one_of("layout", self.layout, get_args(Layout))
        one_of("cache state", self.cache, get_args(Cache))
        whole_number("group", self.group, WHOLE_ROW, 1 << 20)
        whole_number("sub_pools", self.sub_pools, 0, 64)
        one_of("fence", self.fence, get_args(GuardPageSide))
        whole_number("threads", self.threads, self.sub_pools if self.threads else 0, MAX_THREADS)
        whole_number("soak", self.soak, 0, 1 << 30)
        whole_number("tokens", self.tokens, 0, MAX_TOKENS)
        whole_number("draws", self.draws, 0, MAX_DRAWS)
        whole_number("layers", self.layers, 0, MAX_LAYERS)
        for name in ("expert_map", "neighbour", "reloaded", "dirty", "fixed_size"):
            true_or_false(name, getattr(self, name))


def marker_fields() -> list[str]:
    """The arguments of `Case` that a `moe_cases` marker may give."""
    internal = ("seed", "source", "trace", "other_words", "resident_experts", "stand_in", "scale", "pools")
    return [field.name for field in fields(Case) if field.name not in internal]


@cache
def _parameter_names(op: str) -> tuple[str, ...]:
    return tuple(field.name for field in fields(OPERATIONS[op]))


def _words(variations: dict[str, object]) -> list[str]:
    return [word for word, applies in variations.items() if applies]
