"""The tables at the end of a run."""

import statistics
from collections import Counter
from collections.abc import Iterable, Iterator

import pytest

from ..core.outcome import Ground
from ..core.text import first_few, grouped, table_width, text_table, wrapped
from ..core.units import show_error
from ..render.comparison import HEADERS, cells
from ..runs.comparison import WEAK_EVIDENCE
from .options import listed
from .record import Record
from .traits import common_traits


def write_summary(terminal: pytest.TerminalReporter, records: list[Record], problems: list[str]) -> None:
    width = table_width()
    sections = {
        "accuracy": _accuracy(records, width),
        "reduced layers": (wrapped(line, width) for line in _reductions(records)),
        "why it is wrong": (wrapped(line, width) for line in _causes(records)),
        "emulated tile instructions": _tiles(records, width),
        "not checked": (wrapped(line, width) for line in _idle(records)),
        "relative L1 error by weight pattern": _patterns(records),
        "speed": _speed(records, width, terminal.config.get_verbosity() > 0),
        "against the baseline": _compared(records),
        "known faults": (wrapped(line, width) for line in _faults(records, terminal.config)),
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
    ran = [record for record in records if record.isas or (record.build and record.outcome == "failed")]
    ran = [record for record in ran if not record.row and (record.outcome != "skipped" or record.refused_timing)]
    if all(record.outcome == "xfailed" for record in ran):
        return
    lines = []
    for names, group in sorted(grouped(ran, lambda record: (record.op, record.kernel, record.format)).items()):
        outcomes = Counter("passed" if r.refused_timing else r.outcome for r in group)
        judged = [r for r in group if r.outcome != "xfailed" and r.rel_error is not None]
        errors = [r.rel_error or 0 for r in judged]
        costs = [r.quantization_error for r in judged if r.quantization_error is not None]
        line: list[object] = [*names, _widest({isa for r in group for isa in r.isas})]
        line += [outcomes["passed"], outcomes["failed"], outcomes["xfailed"]]
        if any(errors):
            line += [show_error(statistics.median(errors)), f"{max(r.share_of_limit for r in judged):.0%}"]
        else:
            line += ["bit-exact" if errors and not outcomes["failed"] else "-", "-"]
        line.insert(-1, _longest(each for r in group for each in r.arithmetics))
        lines.append([*line, show_error(statistics.median(costs)) if costs else "-"])
    headings = ["op", "kernel", "format", "isa", "passed", "failed", "known", "error", "declared", "worst/limit"]
    if any(line[-1] != "-" for line in lines):
        headings.append("quantization")
    lines = [line[: len(headings)] for line in lines]
    if max(map(len, (whole := text_table(lines, headings, text_columns=4)).splitlines())) <= width:
        yield whole
        return
    for op, group_lines in grouped(lines, lambda line: line[0]).items():
        yield f"\n{op}\n{text_table([line[1:] for line in group_lines], headings[1:], text_columns=3)}"


def _widest(isas: set[str]) -> str:
    """A name such as avx512_bf16 includes avx512."""
    return ", ".join(sorted(isa for isa in isas if not any(other.startswith(f"{isa}_") for other in isas))) or "-"


def _longest(declarations: Iterable[str]) -> str:
    """A declaration may depend on the group or the widths, so a sweep has several."""
    return max(declarations, key=lambda text: (text != "plain", len(text), text), default="-")


def _reductions(records: list[Record]) -> Iterator[str]:
    """A speed table names its own shape."""
    reductions = [(record, reduction) for record in records if not record.row for reduction in record.reductions]
    for (model, total), group in grouped(reductions, lambda pair: (pair[1].model, pair[1].model_experts)).items():
        counts = [reduction.experts for _, reduction in group]
        span = f"{min(counts)} to {max(counts)}" if min(counts) < max(counts) else str(counts[0])
        kernels = _kernels([record for record, _ in group])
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
        yield wrapped(f"No call of {_kernels(without)} used a tile, so no tile code of theirs was checked.", width)


def _idle(records: list[Record]) -> Iterator[str]:
    if idle := [record for record in records if record.idle]:
        yield f"{len(idle)} x {_kernels(idle)}: the test took moe_kernel and never called it, so it checked nothing"
    for kernel, group in grouped(records, lambda record: record.kernel).items():
        if kernel and all(record.unsupported for record in group):
            yield f"{kernel} skipped every case"


def _patterns(records: list[Record]) -> Iterator[str]:
    measured = [(r, *r.pattern) for r in sorted(records, key=lambda r: (r.format, r.kernel)) if r.pattern]
    tables = grouped((each for each in measured if each[0].outcome == "passed"), lambda each: each[1:3])
    for (model, pattern), group in sorted(tables.items()):
        lines = []
        for record, _, _, errors in group:
            means = map(statistics.fmean, (errors.kernel, errors.quantization, errors.total))
            figures = map(show_error, (*means, max(errors.total), min(errors.total)))
            lines.append([record.kernel, record.format, _longest(record.arithmetics), *figures])
        yield f"\n{pattern} on {model}, {len(errors.total)} draws"
        yield text_table(
            lines, ["kernel", "format", "declared", "kernel error", "quantization", "total: mean", "max", "min"], 3
        )


def _speed(records: list[Record], width: int, verbose: bool) -> Iterator[str]:
    if rows := [record.row for record in records if record.row]:
        # A project that uses only the hardware markers gets here too, and must not pay for torch.
        from ..render.speed_table import speed_tables

        yield from speed_tables(rows, width, verbose)


def _compared(records: list[Record]) -> Iterator[str]:
    if compared := [record.compared for record in records if record.compared]:
        yield text_table([*map(cells, compared)], HEADERS, text_columns=1)
        yield from (f"{each.case}: {each.note}" for each in compared if each.note)
        yield wrapped(WEAK_EVIDENCE, table_width())
    yield from (f"not compared: {record.unmatched}" for record in records if record.unmatched)


def _faults(records: list[Record], config: pytest.Config) -> Iterator[str]:
    matched = dict.fromkeys(fault for record in records for fault in record.faults)
    for fault in matched:
        group = [record for record in records if fault in record.faults]
        yield f"{len(group)} x {_kernels(group)}: {fault}"
    if listed(config, "moe_faults"):
        from .settings import settings_of

        # A user's own entry that matches no kernel, version or case may be a typing mistake.
        own = dict.fromkeys(fault.description for fault in settings_of(config).faults if not fault.built_in)
        yield from (f"matched no test in this run: {fault}" for fault in own if fault not in matched)


def _skips(records: list[Record], verbosity: int) -> Iterator[str]:
    groups = grouped((record for record in records if record.skip), lambda record: record.skip)
    refused = [group for group in groups.values() if group[0].ground is Ground.UNSUPPORTED]
    # A sweep of ragged shapes has many such reasons, and they would bury those that call for action.
    brief = len(refused) > 5 and verbosity <= 0
    for reason, group in groups.items():
        if not (brief and group in refused):
            yield f"{len(group)} x {_kernels(group) or 'test'}: {reason}"
    if brief:
        yield f"{sum(map(len, refused))} x cases that a format or a library does not take (-v lists them)"


def _kernels(records: list[Record]) -> str:
    return first_few(sorted({record.kernel for record in records if record.kernel}))
