"""A comparison as terminal text, Markdown or CSV."""

import csv
import io
import json
import re
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from dataclasses import asdict, fields

from tabulate import tabulate

from ..core.outcome import Outcome
from ..core.text import counted, grouped, printable
from ..core.units import KERNEL_ERROR, show_error, show_rate, show_time
from ..runs.compared import Compared
from ..runs.comparison import Comparison
from .counts import changes_text, counts_tally
from .sweep import sweep_remarks, sweep_table, tally_text

HEADERS = ("case", "baseline", "candidate", "time ratio", "interval", "runs", KERNEL_ERROR, "verdict")
MARKDOWN_HEADERS = (
    *("model", "kernel", "format", "test"),
    *("baseline tokens/s", "candidate tokens/s", "speed-up", "interval", KERNEL_ERROR, "verdict"),
)
MARKDOWN_LEGEND = " Tokens/s are those of one layer's experts, and not of the whole model."


def verdict_text(verdict: Outcome) -> str:
    """JSON and CSV keep the verdict's own value."""
    return "inconclusive" if verdict == Outcome.INCONCLUSIVE else verdict.replace("_", " ")


def cells(case: Compared) -> list[str]:
    shown = ("-" if error is None else show_error(error) for error in (case.base_error, case.new_error))
    errors = " -> ".join(dict.fromkeys(shown))
    if case.ratio is None:
        return [case.case, *["-"] * 5, errors, verdict_text(case.verdict)]
    digits = 3 if case.paired else 2
    verdicts = (verdict_text(case.verdict), case.accuracy, "coarser arithmetic" if case.coarser else "")
    return [
        case.case,
        *(show_time(seconds or 0) for seconds in (case.base_seconds, case.new_seconds)),
        f"{case.ratio:.3f}",
        f"{case.low:.{digits}f} to {case.high:.{digits}f}",
        f"{case.base_runs}+{case.new_runs}",
        errors,
        ", ".join(filter(None, verdicts)),
    ]


def remark(case: Compared) -> str:
    """The case's note already names arithmetic that became coarser, and this adds any other change to it."""
    if case.coarser or case.base_arithmetic == case.new_arithmetic:
        return case.note
    change = f"its declared arithmetic changed: {case.base_arithmetic} -> {case.new_arithmetic}"
    return f"{case.note}; {change}" if case.note else change


def _terminal_table(cases: Sequence[Compared]) -> str:
    headings = ["repetitions" if name == "runs" and any(case.paired for case in cases) else name for name in HEADERS]
    rows = [[*map(printable, cells(case))] for case in cases]
    return tabulate(rows, headings, colalign=("left", *["right"] * 6, "left"), disable_numparse=True)


def _markdown_table(cases: Sequence[Compared]) -> str:
    """It is for a pull request, whose readers know models and tokens/s, and expect larger to be better."""
    alike, rows = Counter(map(_workload, cases)), []
    for case in cases:
        *names, test = _workload(case)
        *_, errors, verdict = cells(case)
        # The ratio of interleaved builds is free of the machine's drift, and the quotient of their medians is not.
        new = case.base_seconds * case.ratio if case.paired and case.base_seconds and case.ratio else case.new_seconds
        rates = [_rate(case.tokens, seconds) for seconds in (case.base_seconds, new)]
        test = test if case.op and alike[_workload(case)] == 1 else case.case
        rows.append([*map(_markdown_text, (*names, test)), *rates, *_speedup(case), errors.replace("->", "→"), verdict])
    return tabulate(rows, MARKDOWN_HEADERS, "pipe", colalign=[*["left"] * 4, *["right"] * 5], disable_numparse=True)


def _workload(case: Compared) -> tuple[str, ...]:
    test = f"{case.op}, {counted(case.tokens, 'token')}" if case.tokens else case.op
    return tuple(name or "-" for name in (case.model, case.kernel, case.format, test))


def _rate(tokens: int | None, seconds: float | None) -> str:
    """An operation without tokens gets its time."""
    return "-" if not seconds else show_rate(tokens / seconds) if tokens else show_time(seconds)


def _speedup(case: Compared) -> list[str]:
    if not (case.ratio and case.low and case.high):
        return ["-", "-"]
    return [f"{1 / case.ratio:.3f}x", f"{1 / case.high:.3f} to {1 / case.low:.3f}"]


def _setting(comparison: Comparison) -> Iterator[str]:
    builds = {
        "baseline": (comparison.base, comparison.base_origin),
        "candidate": (comparison.new, comparison.new_origin),
    }
    for role, (name, origin) in builds.items():
        yield f"{role}: {name} ({origin})" if origin else f"{role}: {name}"
    threads = sorted({case.threads for case in comparison.cases if case.threads and not case.device})
    if comparison.cpu and not (comparison.cases and all(case.emulated or case.swept for case in comparison.cases)):
        yield ", ".join([f"CPU: {comparison.cpu}", *(counted(count, "thread") for count in threads)])
    yield from dict.fromkeys(f"GPU: {case.device}" for case in comparison.cases if case.device)


def _text(
    comparison: Comparison,
    escape: Callable[[str], str],
    table: Callable[[Sequence[Compared]], str],
    style: str,
    legend: str = "",
) -> str:
    swept = [case for case in comparison.cases if case.swept]
    cases = [case for case in comparison.cases if not case.swept]
    cases.sort(key=lambda case: list(Outcome).index(case.verdict))
    with_counts = [case for case in cases if case.was_counted]
    without_counts = [case for case in cases if case.emulated and not case.was_counted]
    others = [case for case in cases if not case.emulated]
    counts = Counter(case.verdict for case in others)
    tally = ", ".join(f"{count} {verdict_text(verdict)}" for verdict, count in counts.items()) or "nothing was compared"
    by_note = grouped((case for case in cases if remark(case)), remark)
    # A remark about the machine is often the same for every case.
    remarks = [
        f"{'every case' if len(group) == len(cases) > 1 else case.case}: {note}"
        for note, group in by_note.items()
        for case in group
    ]
    remarks = list(dict.fromkeys(remarks))
    remarks += map(str, comparison.unmatched)
    blocks = [
        "\n".join(f"- {escape(line)}" for line in _setting(comparison)),
        table(others) if others else "",
        sweep_table(without_counts, escape, style, "case") if without_counts else "",
        *changes_text(with_counts, escape, style),
        "\n".join(f"- {escape(line)}" for line in remarks),
        f"At a threshold of {100 * comparison.threshold:g}%: {tally}.{legend}" if others or not cases else "",
        counts_tally(with_counts) if with_counts else "",
        sweep_table(swept, escape, style) if swept else "",
        "\n".join(f"- {escape(line)}" for line in sweep_remarks(swept)),
        *(escape(tally_text(sweep)) for sweep in comparison.sweeps),
        *map(escape, comparison.notes),
    ]
    return "\n\n".join(filter(None, blocks)) + "\n"


def _markdown_text(text: str) -> str:
    # A zero-width space keeps a forge from mentioning people and linking issues.
    return re.sub(r"([@#])(?! )", "\\1\u200b", re.sub(r"([\\`*_\[\]<>|~&$!])", r"\\\1", printable(text)))


def _csv(comparison: Comparison) -> str:
    output = io.StringIO()
    writer = csv.DictWriter(output, [field.name for field in fields(Compared)], lineterminator="\n")
    writer.writeheader()
    unmatched = [
        {"case": missing.case, "verdict": "lost" if missing.lost else "unmatched", "note": missing.reason}
        for missing in comparison.unmatched
    ]
    for line in (*map(asdict, comparison.cases), *unmatched):
        writer.writerow({name: _inert(value) for name, value in line.items()})
    return output.getvalue()


def _inert(value: object) -> object:
    """A spreadsheet would run text that starts like a formula."""
    if isinstance(value, dict):
        return json.dumps(value)
    return re.sub(r"^(?=\s*[=+\-@])", "'", printable(value)) if isinstance(value, str) else value


FORMATS: dict[str, Callable[[Comparison], str]] = {
    "terminal": lambda comparison: _text(comparison, printable, _terminal_table, "simple"),
    "markdown": lambda comparison: _text(comparison, _markdown_text, _markdown_table, "pipe", MARKDOWN_LEGEND),
    "csv": _csv,
}
