"""Tables of what kernels did on the emulated GPU, and of how that changed."""

from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

from tabulate import tabulate

from ..core.counts import RESOURCES, Counted, Figures
from ..core.text import grouped, printable, text_table, wrapped
from ..core.units import show_widths
from ..runs.compared import Compared

NOT_TIMES = "Counts are not times: a kernel that executes more may still be faster."
LEGEND = (
    "useful FLOPs: those that the case needs, over the tensor cores'; the rest is padding",
    "bytes over needed: those read and written, over one pass through the experts in use, the input and the output",
    "torch operators: they run on the CPU, so their work is in no other count",
    "From threads per block on, a count is the largest of any launch.",
    NOT_TIMES,
)
LABELS = {
    "launches": "launches",
    "torch_operators": "torch operators",
    "blocks": "blocks",
    "tensor_flops": "tensor-core FLOPs",
    "useful_flops_share": "useful FLOPs",
    "bytes_read": "bytes read",
    "bytes_written": "bytes written",
    "bytes_over_needed": "bytes over needed",
    "sectors_read": "sectors read",
    "sectors_written": "sectors written",
    "global_loads": "global loads",
    "warp_instructions": "warp instructions",
    "active_lanes": "active lanes",
    "block_threads": "threads per block",
    "registers": "registers",
    "spill_bytes": "spill bytes",
    "shared_bytes": "shared bytes",
}
RATIOS = {"useful_flops_share": "{:.1%}", "active_lanes": "{:.1%}", "bytes_over_needed": "{:.2f}x"}
# These say which of a call's kernels changed. The totals have the rest.
OF_EACH_KERNEL = ("launches", "warp_instructions", *RESOURCES)
CHANGE_HEADINGS = ("count", "baseline", "candidate", "change")


class Column(NamedTuple):
    heading: dict[str, str]
    figures: Figures


def show_count(name: str, value: float | None) -> str:
    return "-" if value is None else RATIOS.get(name, "{:,.0f}").format(value)


def count_tables(benchmarks: Sequence[Counted], width: int, verbose: bool = False) -> Iterator[str]:
    """A table for each shape, with a column for each benchmark and autotune config."""
    ordered = sorted(benchmarks, key=lambda one: (_title(one), one.variations, one.tokens, one.kernel, one.format))
    for title, group in grouped(ordered, _title).items():
        yield printable(title)
        yield from _fitted([column for benchmark in group for column in _columns(benchmark)], width)
        for benchmark in group if verbose else ():
            yield from _by_kernel(benchmark, width)
    if not benchmarks:
        return
    configs = (
        f"{benchmark.kernel}, config {number}: {call.config}"
        for benchmark in ordered
        for number, call in enumerate(benchmark.calls, 1)
        if call.config
    )
    reduced = ["A reduced layer has the model's load on each expert. Its counts are its own, and are not scaled up."]
    notes = [*dict.fromkeys(configs), *(reduced if any(one.reduction for one in ordered) else ()), *LEGEND]
    yield from (wrapped(printable(note), width) for note in notes)
    if not verbose:
        yield "-v shows each kernel of a call."


def _title(benchmark: Counted) -> str:
    widths = show_widths(benchmark.hidden, benchmark.intermediate)
    shape = ", ".join([f"{benchmark.model_experts} experts", *widths])
    return f"{benchmark.op} {benchmark.model} on an emulated {benchmark.gpu}: {shape}"


def _columns(benchmark: Counted) -> Iterator[Column]:
    heading = {"kernel": benchmark.kernel, "format": benchmark.format, "tokens": str(benchmark.tokens)}
    heading["case"] = ", ".join(benchmark.variations)
    if benchmark.reduction:
        heading["reduced to"] = f"{benchmark.experts} experts, top-{benchmark.top_k}"
    for number, call in enumerate(benchmark.calls, 1):
        yield Column(heading | {"config": str(number) if call.config else ""}, benchmark.figures(call))


def _by_kernel(benchmark: Counted, width: int) -> Iterator[str]:
    for column, call in zip(_columns(benchmark), benchmark.calls, strict=True):
        if call.kernels:
            yield printable(", ".join(f"{name} {value}" for name, value in column.heading.items() if value))
            columns = [Column({"kernel": name}, counts.figures()) for name, counts in call.kernels.items()]
            yield from _fitted(columns, width)


def _fitted(columns: Sequence[Column], width: int) -> Iterator[str]:
    """As many tables as it takes to stay within the width."""
    while columns:
        count = len(columns)
        while count > 1 and max(map(len, _table(columns[:count]).splitlines())) > width:
            count -= 1
        yield f"{_table(columns[:count])}\n"
        columns = columns[count:]


def _table(columns: Sequence[Column]) -> str:
    names = dict.fromkeys(name for column in columns for name, value in column.heading.items() if value)
    first, *others = ([name, *(printable(column.heading.get(name) or "-") for column in columns)] for name in names)
    counts = [
        [label, *(show_count(name, column.figures[name]) for column in columns)]
        for name, label in LABELS.items()
        if name in columns[0].figures
    ]
    return text_table([*others, *counts], first, text_columns=1)


def changed_counts(case: Compared) -> list[list[str]]:
    """A line for each count that differs, first of the whole call and then of its kernels."""
    lines = _changes(case.base_counts or {}, case.new_counts or {}, list(LABELS))
    before, after = case.base_counts_by_kernel or {}, case.new_counts_by_kernel or {}
    kernels = {**before, **after}
    for kernel in kernels if len(kernels) > 1 and before and after else ():
        names = OF_EACH_KERNEL if kernel in before and kernel in after else OF_EACH_KERNEL[:2]
        own = _changes(before.get(kernel, {}), after.get(kernel, {}), names)
        lines += [[f"{kernel}: {label}", *cells] for label, *cells in own]
    return lines


def _changes(before: Figures, after: Figures, names: Sequence[str]) -> list[list[str]]:
    lines = []
    for name in names:
        old, new = before.get(name), after.get(name)
        # A ratio may move in a digit that is not shown. The counts that it comes from are listed anyway.
        if show_count(name, old) != show_count(name, new):
            lines.append([LABELS[name], show_count(name, old), show_count(name, new), _change(old, new)])
    return lines


def _change(old: float | None, new: float | None) -> str:
    if not old or new is None:
        return "new" if new else "gone" if old else "-"
    return f"x{new / old:.2f}" if new >= 2 * old else f"{new / old - 1:+.2%}"


def changes_table(case: Compared, escape: Callable[[str], str], style: str = "simple") -> str:
    lines = [[escape(label), *cells] for label, *cells in changed_counts(case)]
    return tabulate(lines, CHANGE_HEADINGS, style, colalign=("left", *["right"] * 3), disable_numparse=True)


def changes_text(cases: Sequence[Compared], escape: Callable[[str], str], style: str) -> list[str]:
    """Blocks of text about the counted cases of a comparison."""
    changed = [case for case in cases if changed_counts(case)]
    gap = "\n\n" if style == "pipe" else "\n"
    blocks = [f"{escape(case.case)}{gap}{changes_table(case, escape, style)}" for case in changed]
    if same := [escape(case.case) for case in cases if case not in changed]:
        blocks.append(f"No count changed in {', '.join(same)}.")
    return blocks


def counts_tally(cases: Sequence[Compared]) -> str:
    changed = sum(bool(changed_counts(case)) for case in cases)
    return f"Counted on the emulator: {changed} changed, {len(cases) - changed} unchanged. {NOT_TIMES}"
