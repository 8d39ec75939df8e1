"""The speed tables: one for each workload, with a line for each kernel."""

import math
from collections.abc import Iterator, Sequence
from itertools import groupby

from ..core.row import Row
from ..core.text import counted, grouped, printable, text_table, wrapped
from ..core.units import show_time
from ..ops.base import Operation
from ..ops.case import OPERATIONS

# A quiet machine stays below both: the cores that others use, and the quartile ratio of fixed work.
BUSY_CORES, UNSTEADY = 0.3, 1.25
# A table that is too wide loses these columns, in this order.
OPTIONAL = ("TFLOP/s", "roofline", "GB/s", "scaled", "valid rows", "tokens/s", "isa")
TEXT_COLUMNS = ("#", "kernel", "format", "isa", "cache")


def speed_tables(rows: Sequence[Row], width: int) -> Iterator[str]:
    ordered = sorted(rows, key=lambda row: (row.op, row.model, row.size, _title(row)))
    dropped: set[str] = set()
    for table in grouped(ordered, lambda row: row.table).values():
        table.sort(key=lambda row: (-(row.speedup or 0), row.seconds))
        caches = {row.cache for row in table}
        yield ""
        yield wrapped(printable(_title(table[0]) + _cache_words(caches, "warm" in table[0].variations)), width)
        yield _fitted([_cells(row, table, len(caches) > 1) for row in table], width, dropped)
        yield from (wrapped(printable(remark), width) for remark in _remarks(table))
    if rows:
        yield ""
        yield wrapped(" ".join(_legend(rows, dropped)), width)


def _title(row: Row) -> str:
    experts = f"{row.experts} of {row.model_experts}" if row.experts < row.model_experts else row.experts
    name, count = row.size
    top_k = f" at top {row.details['top_k']}" if row.projected else ""
    details = [
        f"{experts} experts{top_k}",
        f"{row.hidden} x {row.intermediate}",
        counted(int(count), name.removesuffix("s")),
    ]
    details += [counted(row.threads, "thread"), *row.variations, *([] if row.computes else [row.format])]
    return f"{row.op} {row.model}{f' on {row.device}' if row.device else ''}: {', '.join(details)}"


def _cache_words(caches: set[str], asked_warm: bool) -> str:
    """The title already says so if a warm cache was asked for, and a column tells mixed states apart."""
    if asked_warm:
        return ", but too large to stay in the cache" * (caches == {"cold"})
    return f", {min(caches)} cache" * (len(caches) == 1)


def _cells(row: Row, table: Sequence[Row], with_cache: bool) -> dict[str, str]:
    # A saved run may hold an operation that is not installed here.
    operation = OPERATIONS[row.op]() if row.op in OPERATIONS else None
    own = operation.columns(row) if isinstance(operation, Operation) else {}
    ties = [place for place, other in enumerate(table, 1) if other.case in (row.tied_with or ())]
    cells: dict[str, str | None] = {
        "#": str(table.index(row) + 1) if row.speedup else None,
        "kernel": f"{row.kernel} *" if row.case == row.speedup_over else row.kernel,
        "format": row.format,
        "isa": row.isa,
        "cache": row.cache if with_cache else None,
        "projected" if row.projected else "latency": show_time(row.layer_seconds),
        "speed-up": _speedup(row),
        "tied with": _ranges(ties) if row.speedup else None,
    }
    cells |= {heading: None for heading in own if heading not in row.cells()} | row.cells() | own
    return {heading: printable(text) for heading, text in cells.items() if text is not None}


def _speedup(row: Row) -> str | None:
    if not (row.speedup and row.speedup_high):
        return None
    margin = "" if row.case == row.speedup_over else f" ±{math.ceil(100 * (row.speedup_high / row.speedup - 1))}%"
    return f"{row.speedup:.2f}x{margin}"


def _ranges(places: list[int]) -> str:
    runs = ([place for _, place in run] for _, run in groupby(enumerate(places), lambda pair: pair[1] - pair[0]))
    return ",".join(f"{run[0]}-{run[-1]}" if len(run) > 1 else str(run[0]) for run in runs) or "-"


def _fitted(lines: list[dict[str, str]], width: int, dropped: set[str]) -> str:
    headings = list(dict.fromkeys(heading for line in sorted(lines, key=len, reverse=True) for heading in line))
    optional = [heading for heading in OPTIONAL if heading in headings]
    while True:
        cells = [[line.get(heading, "-") for heading in headings] for line in lines]
        text = text_table(cells, headings, sum(heading in TEXT_COLUMNS for heading in headings))
        if max(map(len, text.splitlines())) <= width or not optional:
            return text
        dropped.add(optional[0])
        headings.remove(optional.pop(0))


def _remarks(table: Sequence[Row]) -> Iterator[str]:
    first = table[0]
    if first.projected:
        yield f"Projected: {first.scale} times the measured call, in which each expert has the model's own load."
    if (load := max(row.other_load or 0 for row in table)) > BUSY_CORES:
        yield f"The machine was busy: other programs used up to {load:.1f} of its cores."
    elif (spread := max(row.controls_spread or 1 for row in table)) > UNSTEADY:
        yield f"The machine was busy or unsteady: the time of fixed work varied by {spread:.1f}x."
    for row in table:
        yield from (f"{row.kernel}: {warning}" for warning in _warnings(row))


def _warnings(row: Row) -> Iterator[str]:
    if row.was_starved:
        yield "other programs took its cores, so its time is too long"
    if row.left_out:
        cost = f", which takes {show_time(row.bind_seconds)} in bind()" if row.bind_seconds else ""
        yield f"its time leaves out preparing {', '.join(row.left_out)}{cost}"
    if row.launcher:
        yield f"it ran under {row.launcher}"
    if row.throttled:
        yield f"the GPU was throttled ({', '.join(row.throttled)})"
    yield from row.caveats or ()
    if row.launches_hidden is False:
        yield "the call waits for the GPU, so its time includes launch gaps"


def _legend(rows: Sequence[Row], dropped: set[str]) -> Iterator[str]:
    yield "Times are medians. Times and tokens/s are those of one layer, and not of the whole model."
    if any(row.speedup for row in rows):
        yield "Speed-ups are over the kernel marked *, with which the others took turns."
        yield "They set the order, being free of the machine's drift. Tied kernels cannot be told apart."
    moving = grouped(rows, lambda row: printable(row.device or ("reading" if row.computes else "copying")))
    peaks = [f"{max(row.peak_gb_per_s for row in group):.3g} GB/s for {what}" for what, group in moving.items()]
    if computing := sorted({f"{row.peak_tflops:.3g}" for row in rows if row.computes}, key=float):
        peaks.append(f"{' or '.join(computing)} TFLOP/s by the kernel's number type")
    yield f"The roofline's peaks: {', '.join(peaks)}."
    if dropped:
        yield f"-v or a wider terminal also shows {', '.join(name for name in OPTIONAL if name in dropped)}."
