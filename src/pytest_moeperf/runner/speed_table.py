"""The speed tables: one for each workload, with a line for each kernel."""

from collections.abc import Iterable, Iterator

from ..ops.base import Operation
from ..ops.case import OPERATIONS
from ..row import Row
from ..text import counted, grouped, text_table
from ..units import show_time

# The measured peaks are torch's and may be beaten, but not by these factors. FP4 has four times bf16's rate.
IMPOSSIBLE_READING, IMPOSSIBLE_COMPUTING = 4, 8


def speed_tables(rows: list[Row]) -> Iterator[str]:
    ordered = sorted(rows, key=lambda row: (row.op, row.model, row.size, _title(row), row.seconds))
    for title, table in grouped(ordered, _title).items():
        baseline = next((row for row in table if row.baseline), None)
        lines = [_cells(row, baseline) for row in table]
        headings = list(dict.fromkeys(heading for line in lines for heading in line))
        yield f"\n{title}"
        yield text_table([[line.get(heading, "-") for heading in headings] for line in lines], headings, text_columns=4)
        yield from (f"{row.kernel}: {warning}" for row in table for warning in _warnings(row))
    if rows:
        yield "\nLatency is the median. Speed-up is over the torch baseline (*). The roofline's peaks:"
        yield _peaks(rows)


def _operation(row: Row) -> Operation:  # type: ignore[type-arg]
    return OPERATIONS[row.op]()  # type: ignore[return-value]


def _title(row: Row) -> str:
    """Rows with the same title did the same work, and may be ranked."""
    experts = f"{row.experts} of {row.model_experts}" if row.experts < row.model_experts else row.experts
    name, count = row.size
    details = [f"{experts} experts", f"{row.hidden} x {row.intermediate}", counted(int(count), name.removesuffix("s"))]
    details += [counted(row.threads, "thread"), *row.variations, *([] if row.computes else [row.format])]
    return f"{row.op} {row.model}{f' on {row.device}' if row.device else ''}: {', '.join(details)}"


def _cells(row: Row, baseline: Row | None) -> dict[str, str]:
    own = _operation(row).columns(row)
    cells: dict[str, str | None] = {
        "kernel": f"{row.kernel} *" if row.baseline else row.kernel,
        "format": row.format,
        "isa": row.isa,
        "cache": row.cache,
        "latency": show_time(row.seconds),
        "speed-up": f"{baseline.seconds / row.seconds:.2f}x" if baseline else "-",
    }
    cells |= {heading: None for heading in own if heading not in row.cells()} | row.cells() | own
    return {heading: text for heading, text in cells.items() if text is not None}


def _warnings(row: Row) -> Iterator[str]:
    if row.throttled:
        yield f"the GPU was throttled ({', '.join(row.throttled)})"
    unread = row.cache == "cold" and row.gb_per_s > IMPOSSIBLE_READING * row.peak_gb_per_s
    if unread or row.tflops > IMPOSSIBLE_COMPUTING * row.peak_tflops:
        yield "too fast to have used the weights; is the work done before the timed call?"
    if row.launches_hidden is False:
        yield "the call waits for the GPU, so its time includes launch gaps"


def _peaks(rows: Iterable[Row]) -> str:
    moving = sorted({(row.device or ("reading" if row.computes else "copying"), row.peak_gb_per_s) for row in rows})
    text = ", ".join(f"{rate:.3g} GB/s for {what}" for what, rate in moving)
    computing = sorted({f"{row.peak_tflops:.3g}" for row in rows if row.flops}, key=float)
    return f"{text}; {' or '.join(computing)} TFLOP/s, by the kernel's number type" if computing else text
