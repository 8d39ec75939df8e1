"""The speed tables: one for each workload, with a line for each kernel."""

import math
from collections.abc import Iterator, Sequence

from ..core.row import Row
from ..core.text import counted, grouped, printable, text_table, wrapped
from ..core.units import QUANTIZATION_ERROR, show_estimate, show_time, show_widths
from ..ops.base import Operation
from ..ops.case import OPERATIONS
from .speed_notes import STARVED, notes

# Only -v shows these, and the one of GB/s and TFLOP/s that does not bound the workload.
DETAILS = ("declared arithmetic", "valid rows")
# A table that is still too wide loses these columns, in this order.
OPTIONAL = ("scaled", "weights", "isa", "roofline", QUANTIZATION_ERROR)
TEXT_COLUMNS = ("#", "kernel", "format", "isa", "cache")


def speed_tables(rows: Sequence[Row], width: int, verbose: bool = False) -> Iterator[str]:
    ordered = sorted(rows, key=lambda row: (row.op, row.model, row.size, _title(row)))
    for table in grouped(ordered, lambda row: row.table).values():
        table.sort(key=lambda row: (-(row.speedup or 0), row.seconds))
        caches = {row.cache for row in table}
        lines = [_cells(row, rank, len(caches) > 1) for row, rank in zip(table, _ranks(table), strict=True)]
        unbound = "TFLOP/s" if 2 * sum(row.is_bound_by_memory for row in table) >= len(table) else "GB/s"
        yield ""
        yield wrapped(printable(_title(table[0]) + _cache_words(caches, "warm" in table[0].variations)), width)
        yield _fitted(lines, math.inf, ()) if verbose else _fitted(lines, width, (*DETAILS, unbound))
    if rows:
        yield ""
        yield from (wrapped(printable(note), width) for note in notes(ordered, verbose))


def _title(row: Row) -> str:
    experts = f"{row.experts} of {row.model_experts}" if row.experts < row.model_experts else row.experts
    name, count = row.size
    top_k = f" at top-k {row.details['top_k']}" if row.projected else ""
    details = [
        f"{experts} experts{top_k}",
        *show_widths(row.hidden, row.intermediate),
        counted(int(count), name.removesuffix("s")),
    ]
    details += [counted(row.threads, "thread"), *row.variations, *([] if row.computes else [row.format])]
    return f"{row.op} {row.model_name}{f' on {row.device}' if row.device else ''}: {', '.join(details)}"


def _cache_words(caches: set[str], asked_warm: bool) -> str:
    """The title already says so if a warm cache was asked for, and a column tells mixed states apart."""
    if asked_warm:
        return ", but too large to stay in the cache" if caches == {"cold"} else ""
    return f", {min(caches)} cache" if len(caches) == 1 else ""


def _ranks(table: Sequence[Row]) -> Iterator[int | None]:
    """A kernel shares the rank above it only if it ties with all of that rank, since a noisy one ties with any."""
    rank = 1
    for place, row in enumerate(table, 1):
        if not all(_tied(faster, row) for faster in table[rank - 1 : place - 1]):
            rank = place
        yield rank if row.speedup else None


def _tied(faster: Row, slower: Row) -> bool:
    """The outliers of two kernels can spoil their own ratio, although their speed-ups lie clearly apart."""
    overlap = (faster.speedup_low or 0) <= (slower.speedup_high or math.inf)
    return overlap and faster.case in (slower.tied_with or ())


def _cells(row: Row, rank: int | None, with_cache: bool) -> dict[str, str]:
    # A saved run may hold an operation that is not installed here.
    operation = OPERATIONS[row.op]() if row.op in OPERATIONS else None
    own = operation.columns(row) if isinstance(operation, Operation) else {}
    heading = f"projected x{row.scale}" if row.projected else "latency"
    name = [row.kernel]
    if row.case == row.speedup_over:
        name.append("*")
    if row.was_starved:
        name.append(STARVED)
    cells: dict[str, str | None] = {
        "#": str(rank) if rank else None,
        "kernel": " ".join(name),
        "format": row.format,
        "isa": row.isa,
        "cache": row.cache if with_cache else None,
        heading: show_time(row.layer_seconds),
        "speed-up": _speedup(row),
    }
    cells |= {heading: None for heading in own if heading not in row.cells()} | row.cells() | own
    return {heading: printable(text) for heading, text in cells.items() if text is not None}


def _speedup(row: Row) -> str | None:
    if not (row.speedup and row.speedup_high):
        return None
    show = "{:.2f}x".format
    return show(row.speedup) if row.case == row.speedup_over else show_estimate(row.speedup, row.speedup_high, show)


def _fitted(lines: list[dict[str, str]], width: float, hidden: Sequence[str]) -> str:
    every = dict.fromkeys(heading for line in sorted(lines, key=len, reverse=True) for heading in line)
    headings = [heading for heading in every if heading not in hidden]
    optional = [heading for heading in OPTIONAL if heading in headings]
    while True:
        cells = [[line.get(heading, "-") for heading in headings] for line in lines]
        text = text_table(cells, headings, sum(heading in TEXT_COLUMNS for heading in headings))
        if max(map(len, text.splitlines())) <= width or not optional:
            return text
        headings.remove(optional.pop(0))
