"""How a kernel rounds. The suite derives the tolerance from this."""

import math
from dataclasses import dataclass

from .errors import BadInput, one_of, whole_number

FLOATS = ("bf16", "fp16", "fp32")
# These types have a group and a kind of scale of their own.
BLOCK_SCALED = {"mxfp8": 32, "mxfp4": 32, "nvfp4": 16}
QUANTIZED = ("int8", "fp8", *BLOCK_SCALED)
POWER_OF_TWO = "e8m0"
# The significant bits of each type. A value that is not rounded at all has more than any of them.
BITS: dict[str | None, int] = {
    "mxfp4": 2,
    "nvfp4": 2,
    "mxfp8": 4,
    "fp8": 4,
    "int8": 7,
    "bf16": 8,
    "fp16": 11,
    "fp32": 24,
}
BITS |= {POWER_OF_TWO: 1, None: 24}
# No library splits K further, and each part makes the reference slower and the tolerance wider.
MAX_PARTIAL_SUMS = 256
PLAIN = "the batch's dtype throughout"


@dataclass(frozen=True, kw_only=True)
class Arithmetic:
    """How a kernel rounds, from which the suite derives its tolerance.

    The default is a kernel that keeps everything in the batch's dtype and accumulates in fp32.
    """

    activations: str | None = None
    """What each matmul's input is rounded or quantized to."""
    group: int | None = None
    """Channels that share a scale when activations are quantized. None is the whole row."""
    activation_scales: str | None = None
    """The dtype in which the scales of quantized activations are kept, if that is not fp32. e8m0 is a power of two."""
    static_scales: bool = False
    """Activations are quantized with the `input_scales` of the weights. For nvfp4 those are the global ones."""
    quantized_input: bool = False
    """The layer's input comes quantized, so only that of `down` is quantized by the kernel."""
    intermediates: str | None = None
    """The dtype of results between the steps."""
    weights: str | None = None
    """The dtype that decoded weights are rounded to, if the kernel scales them before the matmul."""
    offset_on_exact_input: bool = False
    """Weight offsets multiply the activations before quantization, and codes multiply them after it."""
    partial_sums: int = 1
    """A matmul's K may be split into this many parts, which are rounded and added as intermediates."""
    down_slices: int = 1
    """`down` is cut along K into this many matmuls, each with its own scales for whatever the kernel quantizes."""
    rounded_total: bool = False
    """A token's total is an intermediate too, and is rounded each time that an expert's output is added to it."""
    routing_weights: str | None = None
    """The dtype that routing weights are rounded to before they multiply."""

    def __post_init__(self) -> None:
        if self.activations is not None:
            one_of("activation type", self.activations, FLOATS + QUANTIZED)
        if self.activation_scales is not None:
            one_of("type of activation scales", self.activation_scales, (*FLOATS, POWER_OF_TWO))
        for dtype in (self.intermediates, self.weights, self.routing_weights):
            if dtype is not None:
                one_of("float type", dtype, FLOATS)
        whole_number("partial_sums", self.partial_sums, 1, MAX_PARTIAL_SUMS)
        whole_number("down_slices", self.down_slices, 1, 64)
        if self.group is not None:
            whole_number("an activation group", self.group, 1, 1 << 20)
        for name in ("group", "activation_scales", "static_scales"):
            if getattr(self, name) and not self.quantizes:
                raise BadInput(f"Arithmetic({name}=...) needs quantized activations: {', '.join(QUANTIZED)}")

    @property
    def quantizes(self) -> bool:
        return self.activations in QUANTIZED

    @property
    def group_size(self) -> int | None:
        """The channels that share a scale, also where the type says how many."""
        return self.group or BLOCK_SCALED.get(self.activations or "")

    def __str__(self) -> str:
        has_groups = self.activations in ("int8", "fp8") and not self.static_scales
        per = f" per {self.group or 'row'}" if has_groups else ""
        parts = [
            self.activations and f"{self.activations} activations{per}",
            self.activation_scales and f"{self.activation_scales} activation scales",
            self.static_scales and "static activation scales",
            self.quantized_input and "an input that comes quantized",
            self.intermediates and f"{self.intermediates} intermediates",
            self.weights and f"weights decoded to {self.weights}",
            self.partial_sums > 1 and f"{self.partial_sums} partial sums",
            self.offset_on_exact_input and "offsets on the exact input",
            self.down_slices > 1 and f"down in {self.down_slices} slices",
            self.rounded_total and "a rounded total",
            self.routing_weights and f"{self.routing_weights} routing weights",
        ]
        return ", ".join(part for part in parts if part) or PLAIN

    @property
    def brief(self) -> str:
        """For the JSON of a comparison. docs/comparing.md explains the parts."""
        parts = [
            f"{self.activations}/{self.group or 'row'}" if self.quantizes else self.activations,
            self.activation_scales and f"s:{self.activation_scales}",
            self.intermediates and f"i:{self.intermediates}",
            self.weights and f"w:{self.weights}",
            self.partial_sums > 1 and f"sums:{self.partial_sums}",
            self.offset_on_exact_input and "offsets",
            self.down_slices > 1 and f"slices:{self.down_slices}",
            self.rounded_total and "total",
            self.routing_weights and f"r:{self.routing_weights}",
        ]
        return " ".join(part for part in parts if part) or "plain"

    def is_coarser_than(self, other: "Arithmetic", batch_dtype: str) -> bool:
        """Whether any one step rounds more, whatever the others gain."""
        pairs = zip(self._coarseness(batch_dtype), other._coarseness(batch_dtype), strict=True)
        return any(own > theirs for own, theirs in pairs)

    def _coarseness(self, batch_dtype: str) -> list[float]:
        between = self.intermediates or batch_dtype
        # Rounding a matmul's input changes nothing if it has no more bits than that already.
        activations = min(BITS[self.activations], max(BITS[between], BITS[batch_dtype]))
        group = (self.group or math.inf) if self.quantizes else 0
        sums = self.partial_sums * self.down_slices
        bits = (
            activations,
            BITS[self.activation_scales],
            BITS[between],
            BITS[self.weights],
            BITS[self.routing_weights],
        )
        return [*(-count for count in bits), group, sums, self.offset_on_exact_input, self.rounded_total]
