"""What kernels did on the emulated GPU. None of it is a time, and docs/counts.md says what each count means."""

from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass, fields

LANES = 32
Figures = dict[str, float | None]
"""By name, counts and the ratios that follow from them. One that is not known, or has no meaning, is None."""
# A call needs as much of these as its most demanding launch does. All other counts add up.
RESOURCES = ("block_threads", "registers", "spill_bytes", "shared_bytes")


@dataclass(frozen=True)
class Counts:
    """Of one launch, or of several."""

    launches: int = 0
    blocks: int = 0
    tensor_flops: int = 0
    bytes_read: int = 0
    bytes_written: int = 0
    sectors_read: int = 0
    sectors_written: int = 0
    global_loads: int = 0
    warp_instructions: int = 0
    lane_instructions: int = 0
    """The active lanes, summed over the warp instructions."""
    block_threads: int = 0
    registers: int | None = 0
    spill_bytes: int | None = 0
    """These two are None if no assembler could be asked."""
    shared_bytes: int = 0

    def figures(self) -> Figures:
        figures: Figures = asdict(self)
        del figures["lane_instructions"]
        return figures | {"active_lanes": _ratio(self.lane_instructions, LANES * self.warp_instructions)}


def total_of(parts: Sequence[Counts]) -> Counts:
    def total(name: str) -> int | None:
        values = [getattr(part, name) for part in parts]
        if None in values:
            return None
        return max(values, default=0) if name in RESOURCES else int(sum(values))

    return Counts(**{field.name: total(field.name) for field in fields(Counts)})  # type: ignore[arg-type]


@dataclass(frozen=True)
class CallCounts:
    """One call, with one autotune config."""

    kernels: Mapping[str, Counts]
    """By the name of each kernel, in the order of their first launches."""
    torch_operators: int = 0
    """They run on the CPU, so their work is in no other count."""
    config: str = ""


@dataclass(frozen=True, kw_only=True)
class Counted:
    """A benchmark that passed its check on the emulated GPU, with all that is needed to read its counts."""

    name: str = ""
    test_file: str | None = None
    """These two are those of its test."""
    workload: str
    """A fingerprint of the inputs and the GPU. Only counts with the same one are compared."""
    table: str
    op: str
    kernel: str
    kernel_version: str
    format: str
    gpu: str
    model: str
    model_experts: int
    model_top_k: int
    experts: int
    top_k: int
    hidden: int
    intermediate: int
    tokens: int
    variations: list[str]
    needed_flops: int
    needed_bytes: int
    rel_error: float
    arithmetic: str
    calls: list[CallCounts]
    """One for each autotune config, since only a GPU can say which is the best."""

    @property
    def key(self) -> tuple[str, str]:
        return self.name, self.workload

    @property
    def reduction(self) -> str:
        """How the layer is smaller than the model's, if it is."""
        if self.experts == self.model_experts:
            return ""
        top_k = f" at top-k {self.top_k} of {self.model_top_k}" if self.top_k < self.model_top_k else ""
        return f"{self.experts} of {self.model_experts} experts{top_k}"

    def figures(self, call: CallCounts) -> Figures:
        total = total_of(list(call.kernels.values()))
        return total.figures() | {
            "torch_operators": call.torch_operators,
            "useful_flops_share": _ratio(self.needed_flops, total.tensor_flops),
            "bytes_over_needed": _ratio(total.bytes_read + total.bytes_written, self.needed_bytes),
        }


def _ratio(part: int, whole: int) -> float | None:
    return part / whole if whole else None
