"""A row is the result of one timing, with all that is needed to read it. It is saved as `extra_info`.

A field that is declared with `column` appears in the speed table, as well as in the saved form.
"""

import hashlib
from collections.abc import Callable
from dataclasses import dataclass, field, fields
from typing import Any

from .arithmetic import Arithmetic
from .units import KERNEL_ERROR, QUANTIZATION_ERROR, TOTAL_ERROR, show_error, show_figure

SCHEMA = 1
# A kernel is crowded out if it goes without this share of the core time that it wants.
CROWDED = 0.17
# A time is impossible if it beats the measured peaks by these factors. The peaks are torch's, on a machine that may
# have been busy, and a kernel may use narrower numbers than torch can.
IMPOSSIBLE_READING, IMPOSSIBLE_COMPUTING = 8, 16
# A time is inflated if the timer's own floor is over this share of it.
FLOOR_SHARE = 0.05
Detail = object
"""Any value that JSON can hold."""


def digest(*content: object) -> int:
    """64 bits that depend on the content alone: not on the process, nor on what was generated before."""
    return int.from_bytes(hashlib.sha256(repr(content).encode()).digest()[:8], "little")


def column(heading: str, show: Callable[[Any], str], **options: Any) -> Any:
    return field(metadata={"heading": heading, "show": show}, **options)


@dataclass(frozen=True)
class L1Errors:
    """For weights that were quantized from a pattern, the relative L1 errors of each call."""

    kernel: list[float]
    quantization: list[float]
    total: list[float]


@dataclass(frozen=True, kw_only=True)
class Workload:
    """Everything that makes two times incomparable, and nothing about the kernel that is being compared."""

    op: str
    format: str
    group: int
    experts: int
    hidden: int
    intermediate: int
    variations: list[str]
    source: str | None = None
    """The fingerprint of a checkpoint's layer."""
    stands_for: list[int] | None = None
    """For a reduced layer, the experts and top-k of the model whose load it has."""
    draws: int
    seed: int
    threads: int
    timer: str
    cache: str
    numa_nodes: list[int]
    launcher: str | None = None
    """The command in front of the worker."""
    details: dict[str, Detail] = field(default_factory=dict)
    """The operation's own keys, such as `tokens`. A saved row also keeps here whatever a user added."""

    def fingerprint(self) -> str:
        hashed = {name: value for name, value in _flat(self).items() if name != "numa_nodes"}
        return f"{digest(sorted(hashed.items())):016x}"[:12] + self.node_suffix

    @property
    def node_suffix(self) -> str:
        """NUMA nodes stand readably at the end of a fingerprint, where they matter."""
        return "" if self.numa_nodes == [0] or self.timer != "host" else f"-n{'.'.join(map(str, self.numa_nodes))}"

    def conditions(self) -> dict[str, object]:
        """The values to name when two fingerprints differ. Details that are fractions are results, so are left out."""
        named = {f.name: getattr(self, f.name) for f in fields(Workload) if f.name != "details"}
        return named | {name: value for name, value in self.details.items() if not isinstance(value, float)}

    def number(self, detail: str) -> float:
        value = self.details.get(detail)
        return value if isinstance(value, int | float) and abs(value) < 1e30 else 0


@dataclass(frozen=True, kw_only=True)
class DeviceState:
    """What a device went through while a kernel was timed on it. The CPU reports none of this."""

    launches_hidden: bool | None = None
    timer_floor_seconds: float | None = None
    """What the timer gives for a call that does nothing."""
    driver: str | None = None
    sm_clock_mhz: float | None = None
    memory_clock_mhz: float | None = None
    throttled: list[str] | None = None
    clocks_unavailable: str | None = None


@dataclass(frozen=True, kw_only=True)
class MachineState:
    """How the machine did at the calibration workloads, which are interleaved with the kernel's calls."""

    controls: dict[str, float] | None = None
    """The median seconds of each calibration workload."""
    controls_version: str | None = None
    """The release of torch that ran them."""
    controls_spread: float | None = None
    """The upper quartile over the lower, for the workload that varied most."""
    other_load: float | None = None
    """The cores that other programs kept busy, on average."""
    starved: float | None = None
    """The share of the core time that the kernel wanted during its saved samples, and did not get."""
    cores_wanted: float | None = None
    """The cores that its threads would have kept busy, which may be more than there are."""


@dataclass(frozen=True, kw_only=True)
class Standing:
    """How a kernel did against the others that it was interleaved with."""

    speedup: float | None = None
    speedup_low: float | None = None
    speedup_high: float | None = None
    speedup_over: str | None = None
    """The `case` of the row that the speed-up is measured against."""
    tied_with: list[str] | None = None
    """The `case` of each row in the table that cannot be told apart from this one."""
    paired: dict[str, list[float]] | None = None
    """For interleaved builds, by an id that they share: each repetition's log time, less the others'."""
    paired_risk: float | None = None
    """The chance of a wrong interval that each comparison of those builds was allowed."""

    def offsets(self, together: str) -> list[float]:
        return (self.paired or {}).get(together, [])


@dataclass(frozen=True, kw_only=True)
class Row(Standing, MachineState, DeviceState, Workload):
    schema: int = SCHEMA
    workload: str
    """The workload's fingerprint."""
    table: str
    """Rows with the same value did the same work, and may be ranked."""
    case: str
    kernel: str
    kernel_version: str
    torch_version: str
    isa: str
    baseline: bool
    model: str
    model_title: str | None = None
    """Where `model` is only a shape, the name of the file, folder or repository that it was read from."""
    model_experts: int
    layers: int
    interop_threads: int
    device: str | None = None
    """The name of the GPU, for a kernel that does not run on the CPU."""
    environment: dict[str, str] | None = None
    """The variables of the library's server, with which it was timed."""
    test_file: str | None = None
    """The test's file and class. It tells apart tests that have the same name."""
    seconds: float
    """The median call. pytest-benchmark saves it among its statistics."""
    scale: int
    layer_seconds: float
    """The whole layer's time, which is the median call times `scale`."""
    left_out: list[str] | None = None
    """The inputs that were cast or repacked before the call, which the time therefore leaves out."""
    bind_seconds: float | None = None
    """How long the adapter's `bind` took to do that."""
    bytes: int
    flops: int
    peak_gb_per_s: float
    peak_tflops: float
    gb_per_s: float = column("GB/s", show_figure)
    tflops: float = column("TFLOP/s", show_figure)
    rel_error: float = column(KERNEL_ERROR, show_error)
    arithmetic: str
    """The declared arithmetic in words, for readers. Comparisons use `declared`."""
    declared: Arithmetic | None = column("declared arithmetic", str, default=None)  # noqa: RUF009
    weights_from: str | None = column("weights", str, default=None)
    """For a checkpoint, what was done to its stored weights."""
    quantization_error: float | None = column(QUANTIZATION_ERROR, show_error, default=None)
    total_error: float | None = column(TOTAL_ERROR, show_error, default=None)
    roofline_share: float = column("roofline", "{:.0%}".format)
    caveats: list[str] | None = None
    """What a reader must know to trust its time."""

    @property
    def build(self) -> dict[str, str]:
        return {"version": self.kernel_version, "isa": self.isa}

    @property
    def model_name(self) -> str:
        return self.model_title or self.model

    @property
    def is_bound_by_memory(self) -> bool:
        """At the machine's peaks, moving its bytes takes longer than its operations do."""
        return self.gb_per_s * self.peak_tflops >= self.tflops * self.peak_gb_per_s

    @property
    def projected(self) -> bool:
        return bool(self.stands_for) and self.scale > 1

    @property
    def was_starved(self) -> bool:
        """Other programs took cores that the kernel needed, for most of the time in which it was timed."""
        return (self.starved or 0) > CROWDED and (self.other_load is None or self.other_load > CROWDED)

    @property
    def is_near_the_timers_floor(self) -> bool:
        return (self.timer_floor_seconds or 0) > FLOOR_SHARE * self.seconds

    @property
    def computes(self) -> bool:
        """An operation that only moves bytes has no peak of computing."""
        return self.peak_tflops > 0

    @property
    def size(self) -> tuple[str, float]:
        """The name and value of the count that a sweep varies, such as tokens."""
        name = "tokens" if "tokens" in self.details else next(iter(self.details), "size")
        return name, self.number(name)

    def cells(self) -> dict[str, str]:
        columns = (f for f in fields(self) if f.metadata and getattr(self, f.name) is not None)
        return {f.metadata["heading"]: f.metadata["show"](getattr(self, f.name)) for f in columns}

    def why_impossible(self, unproven: bool = False) -> str | None:
        """Weights in the cache come faster than the peak, but that is no excuse for a call that is `unproven`."""
        # A library may use more threads than it was given, and than the peaks were measured with.
        cores = 1 if self.device else max((self.cores_wanted or 0) / self.threads, 1)
        if (self.cache == "cold" or unproven) and self.gb_per_s > IMPOSSIBLE_READING * cores * self.peak_gb_per_s:
            return _over_peak(f"moving {show_figure(self.gb_per_s)} GB/s", self.peak_gb_per_s)
        if self.tflops > IMPOSSIBLE_COMPUTING * cores * self.peak_tflops:
            return _over_peak(f"{show_figure(self.tflops)} TFLOP/s", self.peak_tflops)
        return None

    def to_saved(self) -> dict[str, object]:
        saved = {name: value for name, value in _flat(self).items() if name != "seconds"}
        return saved | ({"declared": vars(self.declared)} if self.declared else {})


def _flat(workload: Workload) -> dict[str, object]:
    named = {name: value for name, value in vars(workload).items() if value is not None and name != "details"}
    return named | workload.details


def _over_peak(rate: str, peak: float) -> str:
    return f"it means {rate}, and this machine's peak is {show_figure(peak)}"
