"""How a kernel rounds. The suite derives the tolerance from this."""

import math
from dataclasses import dataclass, fields, replace

from .errors import BadInput, one_of, whole_number

FLOATS = ("bf16", "fp16", "fp32")
# These types have a group and a kind of scale of their own.
BLOCK_SCALED = {"mxfp8": 32, "mxfp4": 32, "nvfp4": 16}
QUANTIZED = ("int8", "fp8", *BLOCK_SCALED)
TF32 = "tf32"
POWER_OF_TWO = "e8m0"
# That type rounds a scale up, so that nothing clips. OCP's specification takes the floor of the exponent instead.
FLOOR = "e8m0_floor"
POWERS_OF_TWO = (POWER_OF_TWO, FLOOR)
# The significant bits of each type. A value that is not rounded at all has more than any of them.
BITS: dict[str | None, int] = {"mxfp4": 2, "nvfp4": 2, "mxfp8": 4, "fp8": 4, "int8": 7, "bf16": 8, "fp16": 11, TF32: 11}
BITS |= {"fp32": 24, None: 24, "e4m3": 4} | dict.fromkeys(POWERS_OF_TWO, 1)
# No library splits K further, and each part makes the reference slower and the tolerance wider.
MAX_PARTIAL_SUMS = 256
PLAIN = "the batch's dtype throughout"


@dataclass(frozen=True, kw_only=True, repr=False)
class Arithmetic:
    """How a kernel rounds, from which the suite derives its tolerance.

    The default is a kernel that keeps everything in the batch's dtype and accumulates in fp32.
    """

    activations: str | None = None
    """What each matmul's input is rounded or quantized to. tf32 cuts the weights short too."""
    group: int | None = None
    """Channels that share a scale when activations are quantized. None is the whole row, or the type's own group."""
    activation_scales: str | None = None
    """The type of the scales of quantized activations, if that is not fp32. The e8m0 types are powers of two."""
    static_scales: bool = False
    """Activations are quantized with the `input_scales` of the weights. For nvfp4 those are the global ones."""
    per_tensor: bool = False
    """All the tokens of a call share a scale, for nvfp4 the global one. Of static scales, it is the largest."""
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
            one_of("activation type", self.activations, (*FLOATS, TF32, *QUANTIZED))
        if self.activation_scales is not None:
            one_of("type of activation scales", self.activation_scales, FLOATS + POWERS_OF_TWO)
        for dtype in (self.intermediates, self.weights, self.routing_weights):
            if dtype is not None:
                one_of("float type", dtype, FLOATS)
        whole_number("partial_sums", self.partial_sums, 1, MAX_PARTIAL_SUMS)
        whole_number("down_slices", self.down_slices, 1, 64)
        if self.group is not None:
            whole_number("an activation group", self.group, 1, 1 << 20)
        for name in ("static_scales", "per_tensor", "quantized_input"):
            if not isinstance(getattr(self, name), bool):
                raise BadInput(f"Arithmetic({name}=...) takes True or False")
        for name in ("group", "activation_scales", "static_scales", "per_tensor"):
            if getattr(self, name) and not self.quantizes:
                raise BadInput(f"Arithmetic({name}=...) needs quantized activations: {', '.join(QUANTIZED)}")
        if contradiction := self._contradiction():
            raise BadInput(f"{self!r} cannot be: {contradiction}")

    def _contradiction(self) -> str | None:
        kind, scales = self.activations, self.activation_scales
        if kind == "nvfp4":
            # With fp8 activations ModelOpt has NVFP4 weights in groups of 32, so a quantizer may have those too.
            if self.group not in (None, 16, 32):
                return "nvfp4 has groups of 16, or of 32"
            return "nvfp4 has e4m3 scales; FP4 with powers of two is mxfp4" if scales else None
        if kind in ("mxfp8", "mxfp4"):
            if self.group not in (None, 32):
                return f"{kind} has groups of 32"
            if scales not in (None, *POWERS_OF_TWO):
                return f"the scales of {kind} are {POWER_OF_TWO} or {FLOOR}"
        if self.group_size and (self.static_scales or self.per_tensor):
            return "a static scale, or one for the tensor, leaves none for each group"
        if self.static_scales and scales:
            return "static scales are used as they are given"
        if kind == "int8" and scales == FLOOR:
            return f"{scales} is a rule for floating-point codes"
        return None

    @property
    def quantizes(self) -> bool:
        return self.activations in QUANTIZED

    @property
    def is_coarse(self) -> bool:
        """Its steps are so large that other rounding seldom changes a code."""
        return BITS[self.activations] <= BITS["fp8"]

    @property
    def group_size(self) -> int | None:
        """The channels that share a scale, also where the type says how many."""
        return self.group or BLOCK_SCALED.get(self.activations or "")

    @property
    def scale_type(self) -> str | None:
        """The type of a group's scale, also where the type of the activations says which."""
        if self.activations in BLOCK_SCALED and not self.activation_scales:
            return "e4m3" if self.activations == "nvfp4" else POWER_OF_TWO
        return self.activation_scales

    @property
    def needs_peaks(self) -> bool:
        """A token's scale depends on the largest value in its whole call."""
        return self.per_tensor and not self.static_scales

    @property
    def keeps_nan(self) -> bool:
        """FP4 has no NaN. A cast that saturates drops one too, and only a token's own scale could bring it back."""
        return not (self.activations in ("nvfp4", "mxfp4") or self.static_scales or self.per_tensor)

    @property
    def _scaled_per(self) -> int | str | None:
        """What shares a scale, unless that goes without saying."""
        if self.activations in BLOCK_SCALED:
            return None if self.group_size == BLOCK_SCALED[self.activations] else self.group
        if not self.quantizes:
            return None
        if self.per_tensor:
            return "tensor"
        return "expert" if self.static_scales else self.group or "row"

    def with_exact_input(self) -> "Arithmetic":
        """For a matmul that takes its input as it comes."""
        return replace(
            self, activations=None, group=None, activation_scales=None, static_scales=False, per_tensor=False
        )

    def __repr__(self) -> str:
        """Only what differs from the default, so that it can be pasted."""
        given = (field.name for field in fields(self) if getattr(self, field.name) != field.default)
        return f"Arithmetic({', '.join(f'{name}={getattr(self, name)!r}' for name in given)})"

    def __str__(self) -> str:
        per = f" per {self._scaled_per}" if self._scaled_per else ""
        parts = [
            self.activations and f"{self.activations} activations{per}",
            self.activation_scales and f"{self.activation_scales} activation scales",
            self.per_tensor and self.activations == "nvfp4" and "a global scale per tensor",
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
            f"{self.activations}/{self._scaled_per}" if self._scaled_per else self.activations,
            self.activation_scales and f"s:{self.activation_scales}",
            self.per_tensor and self.activations == "nvfp4" and "g:tensor",
            self.static_scales and "static",
            self.quantized_input and "prequantized",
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
        group = (self.group_size or math.inf) if self.quantizes else 0
        sums = self.partial_sums * self.down_slices
        bits = (
            activations,
            BITS[self.scale_type],
            BITS[between],
            min(BITS[self.weights], BITS[TF32 if self.activations == TF32 else None]),
            BITS[self.routing_weights],
        )
        may_clip = self.static_scales or self.scale_type == FLOOR
        quantizes_input = self.quantizes and not self.quantized_input
        habits = (may_clip, self.per_tensor, quantizes_input, self.offset_on_exact_input, self.rounded_total)
        return [*(-count for count in bits), group, sums, *habits]
