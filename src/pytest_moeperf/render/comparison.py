"""A comparison as terminal text, Markdown, CSV or JSON."""

import csv
import io
import json
import re
from collections import Counter
from collections.abc import Callable
from dataclasses import asdict, fields

from tabulate import tabulate

from ..core.outcome import Outcome
from ..core.text import grouped, printable
from ..core.units import show_error, show_time
from ..runs.comparison import Compared, Comparison

HEADERS = ("case", "base", "new", "ratio", "interval", "runs", "error", "declared", "verdict")


def cells(case: Compared) -> list[str]:
    errors = " -> ".join(dict.fromkeys(show_error(error or 0) for error in (case.base_error, case.new_error)))
    if case.ratio is None:
        return [case.case, *["-"] * 5, errors if case.less_accurate else "-", "-", case.verdict.replace("_", " ")]
    digits = 3 if case.paired else 2
    return [
        case.case,
        *(show_time(seconds or 0) for seconds in (case.base_seconds, case.new_seconds)),
        f"{case.ratio:.3f}",
        f"{case.low:.{digits}f} to {case.high:.{digits}f}",
        f"{case.base_runs}+{case.new_runs}",
        errors,
        " -> ".join(dict.fromkeys(text or "-" for text in (case.base_declared, case.new_declared))),
        ", ".join(filter(None, (case.verdict, case.accuracy, "coarser" if case.coarser else ""))),
    ]


def _text(comparison: Comparison, escape: Callable[[str], str], style: str) -> str:
    cases = sorted(comparison.cases, key=lambda case: list(Outcome).index(case.verdict))
    counts = Counter(case.verdict for case in cases)
    tally = (
        ", ".join(f"{count} {verdict.replace('_', ' ')}" for verdict, count in counts.items()) or "nothing was compared"
    )
    rows = [[*map(escape, cells(case))] for case in cases]
    headings = ["repetitions" if name == "runs" and any(case.paired for case in cases) else name for name in HEADERS]
    alignment = ("left", *["right"] * 6, "left", "left")
    by_note = grouped((case for case in cases if case.note), lambda case: case.note)
    # A remark about the machine is often the same for every case.
    remarks = [
        f"{'every case' if len(group) == len(cases) > 1 else case.case}: {note}"
        for note, group in by_note.items()
        for case in group
    ]
    remarks = list(dict.fromkeys(remarks))
    remarks += map(str, comparison.unmatched)
    blocks = [
        f"- base: {escape(comparison.base)}\n- new: {escape(comparison.new)}",
        tabulate(rows, headings, style, colalign=alignment, disable_numparse=True) if rows else "",
        "\n".join(f"- {escape(remark)}" for remark in remarks),
        f"At a threshold of {100 * comparison.threshold:g}%: {tally}.",
        *map(escape, comparison.notes),
    ]
    return "\n\n".join(filter(None, blocks)) + "\n"


def _markdown_text(text: str) -> str:
    # A zero-width space keeps a forge from mentioning people and linking issues.
    return re.sub(r"([@#])", "\\1\u200b", re.sub(r"([\\`*_\[\]<>|~&$!])", r"\\\1", printable(text)))


def _csv(comparison: Comparison) -> str:
    output = io.StringIO()
    writer = csv.DictWriter(output, [field.name for field in fields(Compared)], lineterminator="\n")
    writer.writeheader()
    unmatched = [
        {"case": each.case, "verdict": "lost" if each.lost else "unmatched", "note": each.reason}
        for each in comparison.unmatched
    ]
    for line in (*map(asdict, comparison.cases), *unmatched):
        writer.writerow({name: _inert(value) for name, value in line.items()})
    return output.getvalue()


def _inert(value: object) -> object:
    """A spreadsheet would run text that starts like a formula."""
    return re.sub(r"^(?=\s*[=+\-@])", "'", printable(value)) if isinstance(value, str) else value


FORMATS: dict[str, Callable[[Comparison], str]] = {
    "terminal": lambda comparison: _text(comparison, printable, "simple"),
    "markdown": lambda comparison: _text(comparison, _markdown_text, "pipe"),
    "csv": _csv,
    "json": lambda comparison: json.dumps(asdict(comparison), indent=2) + "\n",
}
