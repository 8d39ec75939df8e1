"""How a kernel rounds. The suite derives the tolerance from this."""

from dataclasses import dataclass

from .errors import BadInput, one_of, whole_number

FLOATS = ("bf16", "fp16", "fp32")
QUANTIZED = ("int8", "fp8")


@dataclass(frozen=True, kw_only=True)
class Arithmetic:
    """How a kernel rounds, from which the suite derives its tolerance.

    The default is a kernel that keeps everything in the batch's dtype and accumulates in fp32.
    """

    activations: str | None = None
    """What each matrix product's input is rounded or quantized to."""
    group: int | None = None
    """Channels that share a scale when activations are quantized. None is the whole row."""
    intermediates: str | None = None
    """The dtype of results between the steps."""
    weights: str | None = None
    """The dtype that decoded weights are rounded to, if the kernel scales them before the product."""
    offset_on_exact_input: bool = False
    """Weight offsets multiply the activations before quantization, and codes multiply them after it."""
    partial_sums: int = 1
    """A product's K may be split into this many parts, which are rounded and added as intermediates."""

    def __post_init__(self) -> None:
        if self.activations is not None:
            one_of("activation type", self.activations, FLOATS + QUANTIZED)
        for dtype in (self.intermediates, self.weights):
            if dtype is not None:
                one_of("float type", dtype, FLOATS)
        whole_number("partial_sums", self.partial_sums, 1, 64)
        if self.group is not None:
            whole_number("an activation group", self.group, 1, 1 << 20)
            if not self.quantizes:
                raise BadInput(f"Arithmetic(group=...) needs quantized activations: {' or '.join(QUANTIZED)}")

    @property
    def quantizes(self) -> bool:
        return self.activations in QUANTIZED

    def __str__(self) -> str:
        per = f" per {self.group or 'row'}" if self.quantizes else ""
        parts = [
            self.activations and f"{self.activations} activations{per}",
            self.intermediates and f"{self.intermediates} intermediates",
            self.weights and f"weights decoded to {self.weights}",
            self.partial_sums > 1 and f"{self.partial_sums} partial sums",
            self.offset_on_exact_input and "offsets on the exact input",
        ]
        return ", ".join(part for part in parts if part) or "the batch's dtype throughout"
