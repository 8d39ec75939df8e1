"""One thing to run. The same case always gives the same bytes."""

import hashlib
from dataclasses import dataclass

from ..errors import BadInput, one_of, whole_number
from .model import Model
from .model_files import ModelFiles

OPERATIONS = ("layer", "export", "routed_gemm", "grouped_gemm")
PATTERNS = ("random", "uniform_scale", "alternating_scale", "ramp_scale")
DRAWN = ("drawn", "signed_scales", "zero_scales", "wide_scales", "extreme_codes", "code_bands", "subnormal_codes")
ROUTINGS = ("uniform", "skewed", "same", "overloaded", "skipped", "repeated")
MIXINGS = ("softmax", "signed", "uneven")
ACTIVATIONS = ("normal", "small", "magnitudes", "large", "outliers", "sparse", "flat", "nan")
LIMITS = {"tokens": 1 << 20, "draws": 1 << 16, "layers": 1 << 10, "ranks": 1 << 10, "capacity": 1 << 20}
BLOCKS = (8, 16, 32, 48, 64)
REDUCTIONS = ("atomic", "fp32", "plain")
CACHES = ("cold", "warm")
WHOLE_ROW = -1
USUAL_CAPACITY = 4096
MAX_SEED = (1 << 63) - 1

# Odd counts and unequal widths, so that no index can be confused with another and go unnoticed.
PROBE = Model(experts=9, top_k=3, hidden=384, intermediate=256)


@dataclass(frozen=True)
class Source:
    """A layer of a real checkpoint."""

    files: ModelFiles
    layer: int
    fingerprint: str
    routes: bool
    """It has a router."""


@dataclass(frozen=True, kw_only=True)
class Case:
    op: str = "layer"
    model: Model = PROBE
    format: str = ""
    """Empty in a sweep stands for every format that the kernel takes."""
    group: int = 0
    """Weights per scale, where it is not the format's usual number. -1 is the whole row."""
    weights: str = "drawn"
    expert_map: bool = False
    tokens: int = 1
    routing: str = "uniform"
    mixing: str = "softmax"
    activations: str = "normal"
    ranks: int = 1
    block: int = 0
    """routed_gemm: slots to a block. 0 is what production chooses for the token count."""
    multiply: bool = False
    """routed_gemm: scale each slot by its routing weight."""
    reduce: str = "atomic"
    capacity: int = USUAL_CAPACITY
    """grouped_gemm: rows that each group has room for. `tokens` is the number expected."""
    rows: tuple[int, ...] = ()
    """grouped_gemm: each group's valid rows, where they are not drawn."""
    cache: str = "cold"
    neighbour: bool = False
    """A second layer with other weights is loaded too, and runs before every call."""
    draws: int = 0
    """Batches to run. 0 leaves it to the plan."""
    layers: int = 0
    """Copies of the layer that take turns. 0 leaves it to the plan."""
    held: int = 0
    """Experts in memory, where the plan holds fewer than the model has."""
    seed: int = 0
    source: Source | None = None
    """Its weights take the place of drawn ones, and its router that of uniform routing and softmax mixing."""

    def __post_init__(self) -> None:
        one_of("operation", self.op, OPERATIONS)
        one_of("kind of weights", self.weights, DRAWN + PATTERNS)
        one_of("routing", self.routing, ROUTINGS)
        one_of("mixing", self.mixing, MIXINGS)
        one_of("kind of activations", self.activations, ACTIVATIONS)
        one_of("reduction", self.reduce, REDUCTIONS)
        one_of("cache state", self.cache, CACHES)
        one_of("block size", str(self.block), [str(block) for block in (0, *BLOCKS)])
        whole_number("group", self.group, WHOLE_ROW, 1 << 20)
        for flag in ("expert_map", "multiply", "neighbour"):
            if not isinstance(getattr(self, flag), bool):
                raise BadInput(f"{flag} must be True or False, not {getattr(self, flag)!r}")
        for count in self.rows:
            whole_number("a group's rows", count, 0, LIMITS["capacity"])
        for field, limit in LIMITS.items():
            whole_number(field, getattr(self, field), 1 if field in ("ranks", "capacity") else 0, limit)

    @property
    def experts(self) -> int:
        return self.held or self.model.experts

    @property
    def top_k(self) -> int:
        return self.model.top_k

    @property
    def hidden(self) -> int:
        return self.model.hidden

    @property
    def intermediate(self) -> int:
        return self.model.intermediate

    @property
    def features(self) -> frozenset[str]:
        """What a kernel must declare to be given this case."""
        wanted = {"expert_map": self.expert_map, "skipped_ids": self.routing == "skipped"}
        return frozenset(feature for feature, used in wanted.items() if used)

    @property
    def weights_key(self) -> tuple[object, ...]:
        """Equal for cases that have the same weights."""
        shape = (self.experts, self.top_k, self.hidden, self.intermediate)
        return (self.op, *shape, self.format, self.group, self.weights, self.expert_map, self.seed, self.source)

    @property
    def size_label(self) -> str:
        return f"tp{self.ranks}" if self.op == "export" else f"t{self.tokens}"

    @property
    def variations(self) -> list[str]:
        """Short words for the ways in which this differs from the plain case."""
        words = [
            self.weights != "drawn" and self.weights,
            self.expert_map and "mapped",
            self.routing != "uniform" and self.routing,
            self.mixing != "softmax" and f"{self.mixing}_mix",
            self.activations != "normal" and f"{self.activations}_x",
            self.block and f"b{self.block}",
            self.multiply and "multiply",
            self.reduce != "atomic" and f"{self.reduce}_reduce",
            self.capacity != USUAL_CAPACITY and f"cap{self.capacity}",
            self.rows and "m" + "_".join(map(str, self.rows)),
            self.cache != "cold" and self.cache,
            self.neighbour and "neighbour",
        ]
        return [word for word in words if word]

    def label(self, kernel: str = "") -> str:
        weight_format = f"{self.format}_g{self.group if self.group > 0 else 'row'}" if self.group else self.format
        parts = [self.op, kernel, weight_format, str(self.model), self.size_label, *self.variations]
        return "-".join(part for part in parts if part)

    def __str__(self) -> str:
        return self.label()


def digest(*content: object) -> int:
    """64 bits that depend on the content alone: not on the process, nor on what was drawn before."""
    return int.from_bytes(hashlib.sha256(repr(content).encode()).digest()[:8], "little")
