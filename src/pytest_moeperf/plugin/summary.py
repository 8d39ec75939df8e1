"""The tables at the end of a run."""

import math
import statistics
from collections import Counter, defaultdict
from collections.abc import Iterator

import pytest

from ..core.arithmetic import PLAIN
from ..core.hardware import NO_LAUNCH
from ..core.outcome import Ground
from ..core.text import grouped, table_width, text_table, wrapped
from ..core.units import KERNEL_ERROR, QUANTIZATION_ERROR, TOTAL_ERROR, error_legend, show_error
from ..render.comparison import HEADERS, cells, remark
from ..render.counts import count_tables
from ..runs.comparison import WEAK_EVIDENCE
from .gpu_summary import gpu_lines, missed_lines
from .known_faults import faults_gone, faults_met
from .record import Record, kernels_of
from .traits import common_traits


def write_summary(terminal: pytest.TerminalReporter, records: list[Record], problems: list[str]) -> None:
    width, counted = table_width(), [record.counted for record in records if record.counted]
    sections = {
        "accuracy": _accuracy(records, width),
        "reduced layers": (wrapped(line, width) for line in _reductions(records)),
        "why it is wrong": (wrapped(line, width) for line in _causes(records)),
        "emulated tile instructions": _tiles(records, width),
        "emulated GPU": gpu_lines(records, width),
        "lines that no case executed": missed_lines(records, width, terminal.config.get_verbosity() > 0),
        "not checked": (wrapped(line, width) for line in _idle(records)),
        "relative L1 error by weight pattern": _patterns(records),
        "speed": _speed(records, width, terminal.config.get_verbosity() > 0),
        "counts": count_tables(counted, width, terminal.config.get_verbosity() > 0),
        "against the baseline": _compared(records),
        "known faults": (wrapped(line, width) for line in faults_met(records, terminal.config)),
        "known faults that are gone": faults_gone(records, width),
        "skipped": (wrapped(line, width) for line in _skips(records, terminal.config.get_verbosity())),
    }
    for title, lines in sections.items():
        if text := "\n".join(lines).strip("\n"):
            terminal.write_sep("=", f"moeperf: {title}")
            terminal.write_line(text)
    if problems:
        terminal.write_sep("=", "moeperf: FAILED", red=True, bold=True)
        terminal.write_line("\n".join(problems), red=True)


def _accuracy(records: list[Record], width: int) -> Iterator[str]:
    # A kernel that crashes never says which instruction set it ran on.
    ran = [record for record in records if record.isas or (record.build and record.outcome in ("failed", "xfailed"))]
    ran = [record for record in ran if not record.row and (record.outcome != "skipped" or record.refused_timing)]
    if all(record.outcome == "xfailed" for record in ran):
        return
    groups = grouped(ran, lambda record: (record.op, record.kernel, record.format))
    lines = [[*names, *_accuracy_cells(group)] for names, group in sorted(groups.items())]
    headings = ["op", "kernel", "format", "isa", "passed", "failed", "xfailed", KERNEL_ERROR, "tolerance used"]
    errors = [KERNEL_ERROR]
    if any(line[-1] != "-" for line in lines):
        headings.append(QUANTIZATION_ERROR)
        errors.append(QUANTIZATION_ERROR)
    lines = [line[: len(headings)] for line in lines]
    table = text_table(lines, headings, text_columns=4)
    if max(map(len, table.splitlines())) <= width:
        yield table
    else:
        for op, op_lines in grouped(lines, lambda line: line[0]).items():
            yield f"\n{op}\n{text_table([line[1:] for line in op_lines], headings[1:], text_columns=3)}"
    yield ""
    yield from (f"{line} (L2, median over tests)" for line in error_legend(*errors))
    yield "tolerance used: the worst error in any test, as a share of that test's tolerance; over 100% fails"
    if any(record.outcome == "xfailed" for record in ran):
        yield "xfailed: cases that hit a known fault of the library, as listed below"
    yield "In test ids, e9k3h384i256-t1 means 9 experts, top-k 3, hidden size 384, intermediate size 256 and 1 token."
    yield from _declarations(ran, width)


def _accuracy_cells(records: list[Record]) -> list[object]:
    outcomes = Counter("passed" if record.refused_timing else record.outcome for record in records)
    judged = [record for record in records if record.outcome != "xfailed" and record.rel_error is not None]
    # An output that is NaN or was never written has no error that could be put in a number.
    errors = [record.rel_error or 0 for record in judged if math.isfinite(record.rel_error or 0)]
    worst_share = max((record.share_of_limit for record in judged), default=0)
    if any(errors):
        kernel_error, tolerance_used = show_error(statistics.median(errors)), f"{worst_share:.0%}"
    else:
        kernel_error = "bit-exact" if errors and not outcomes["failed"] else "-"
        tolerance_used = "-"
    if not math.isfinite(worst_share):
        tolerance_used = "over 100%"
    quantization = [record.quantization_error for record in judged if record.quantization_error is not None]
    return [
        _widest({isa for record in records for isa in record.isas}),
        outcomes["passed"],
        outcomes["failed"],
        outcomes["xfailed"],
        kernel_error,
        tolerance_used,
        show_error(statistics.median(quantization)) if quantization else "-",
    ]


def _widest(isas: set[str]) -> str:
    """A name such as avx512_bf16 includes avx512. The calls that launched no kernel are counted below the table."""
    isas = isas - {NO_LAUNCH} or isas
    return ", ".join(sorted(isa for isa in isas if not any(other.startswith(f"{isa}_") for other in isas))) or "-"


def _declarations(records: list[Record], width: int) -> Iterator[str]:
    """A kernel that declares coarser arithmetic gets a larger tolerance, so the reader must see what it declared."""
    declaring = [record for record in records if record.arithmetics]
    if not declaring:
        return
    yield "\nTolerances are derived from the arithmetic that each kernel declares:"
    names_by_declaration = defaultdict(list)
    for kernel, own in sorted(grouped(declaring, lambda record: record.kernel or "function").items()):
        formats_by_declaration = defaultdict(list)
        for format_name, group in sorted(grouped(own, lambda record: record.format).items()):
            formats_by_declaration[_longest(group)].append(format_name)
        for declaration, formats in formats_by_declaration.items():
            is_uniform = len(formats_by_declaration) == 1
            names_by_declaration[declaration].append(kernel if is_uniform else f"{kernel} ({', '.join(formats)})")
    for declaration, names in names_by_declaration.items():
        yield wrapped(f"{', '.join(names)}: {declaration}", width, bullet=True)


def _longest(records: list[Record]) -> str:
    """A declaration may depend on the group or the widths, so a sweep has several."""
    declarations = (text for record in records for text in record.arithmetics)
    return max(declarations, key=lambda text: (text != PLAIN, len(text), text))


def _reductions(records: list[Record]) -> Iterator[str]:
    """A table of times or of counts names its own shape."""
    checks = (record for record in records if not (record.row or record.counted))
    reductions = [(record, reduction) for record in checks for reduction in record.reductions]
    for (model, total), group in grouped(reductions, lambda pair: (pair[1].model, pair[1].model_experts)).items():
        counts = [reduction.experts for _, reduction in group]
        span = f"{min(counts)} to {max(counts)}" if min(counts) < max(counts) else str(counts[0])
        kernels = kernels_of([record for record, _ in group])
        yield f"{kernels} got only {span} of the {total} experts of {model}; raise --moe-memory for more"


def _causes(records: list[Record]) -> Iterator[str]:
    for (kernel, op), group in grouped(records, lambda record: (record.kernel or "function", record.op)).items():
        if wrong := [record for record in group if record.wrong]:
            yield from (f"{kernel}: {cause}" for cause in dict.fromkeys(record.cause for record in wrong) if cause)
            passing = [record.shape for record in group if record.shape and record.outcome == "passed"]
            if traits := common_traits([record.shape for record in wrong if record.shape], passing):
                others = f"only {traits.passing} of the {len(passing)}" if traits.passing else "none"
                yield f"{kernel}: in all its failing {op} cases, and in {others} that passed, {traits.words}"


def _tiles(records: list[Record], width: int) -> Iterator[str]:
    if counts := sum((Counter(record.tiles) for record in records), Counter[str]()):
        kinds = ", ".join(f"{count:,} {kind}" for kind, count in counts.most_common())
        yield wrapped(f"{counts.total():,} in all: {kinds}", width)
    called = [record for record in records if record.emulated == "amx" and record.isas]
    using = {record.kernel for record in called if any("amx" in isa.lower() for isa in record.isas)}
    if without := [record for record in called if record.kernel not in using]:
        yield wrapped(f"No call of {kernels_of(without)} used a tile, so no tile code of theirs was checked.", width)


def _idle(records: list[Record]) -> Iterator[str]:
    if idle := [record for record in records if record.idle]:
        yield f"{len(idle)} x {kernels_of(idle)}: the test took moe_kernel and never called it, so it checked nothing"
    for kernel, group in grouped(records, lambda record: record.kernel).items():
        if kernel and all(record.outcome == "skipped" and record.unsupported for record in group):
            yield f"{kernel} skipped every case"


def _patterns(records: list[Record]) -> Iterator[str]:
    tables = defaultdict(list)
    for record in sorted(records, key=lambda record: (record.format, record.kernel)):
        if record.pattern and record.outcome == "passed":
            model, pattern, errors = record.pattern
            means = map(statistics.fmean, (errors.kernel, errors.quantization, errors.total))
            figures = map(show_error, (*means, max(errors.total), min(errors.total)))
            tables[model, pattern, len(errors.total)].append([record.kernel, record.format, *figures])
    headings = ["kernel", "format", KERNEL_ERROR, QUANTIZATION_ERROR, TOTAL_ERROR, "max total", "min total"]
    for (model, pattern, batches), lines in sorted(tables.items()):
        yield f"\n{pattern} on {model}, mean of {batches} random inputs"
        yield text_table(lines, headings, text_columns=2)
    if tables:
        yield ""
        yield from error_legend(QUANTIZATION_ERROR, TOTAL_ERROR)


def _speed(records: list[Record], width: int, verbose: bool) -> Iterator[str]:
    if rows := [record.row for record in records if record.row]:
        # A project that uses only the hardware markers gets here too, and must not pay for torch.
        from ..render.speed_table import speed_tables

        yield from speed_tables(rows, width, verbose)


def _compared(records: list[Record]) -> Iterator[str]:
    if compared := [record.compared for record in records if record.compared]:
        yield text_table([*map(cells, compared)], HEADERS, text_columns=1)
        yield from (f"{case.case}: {remark(case)}" for case in compared if remark(case))
        yield wrapped(WEAK_EVIDENCE, table_width())
    yield from (f"not compared: {record.unmatched}" for record in records if record.unmatched)


def _skips(records: list[Record], verbosity: int) -> Iterator[str]:
    groups = grouped((record for record in records if record.skip), lambda record: record.skip)
    refused = [group for group in groups.values() if group[0].ground is Ground.UNSUPPORTED]
    # A sweep of ragged shapes has many such reasons, and they would bury those that call for action.
    brief = len(refused) > 5 and verbosity <= 0
    for reason, group in groups.items():
        if not (brief and group in refused):
            yield f"{len(group)} x {kernels_of(group) or 'test'}: {reason}"
    if brief:
        yield f"{sum(map(len, refused))} x cases that a format or a library does not take (-v lists them)"
