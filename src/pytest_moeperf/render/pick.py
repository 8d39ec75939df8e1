"""What `moeperf pick` prints, and its page."""

from collections.abc import Iterator, Sequence

from ..core.report import Report
from ..core.text import WIDTH, counted, first_few, grouped, printable, text_table, wrapped
from ..core.units import GIB, show_estimate, show_figure, show_size
from ..runs.candidates import Candidate, Picked, Standing
from .report import inline_svg, render_page
from .tradeoff import TradeoffChart

HEADINGS = ("kernel", "format", "thr", "GiB", "request", "decode", "prefill", "experts only", "total error", "verdict")
TOTAL_ERROR = (
    "The total error is the relative error of a layer's output from quantization and kernel together. On "
    "granite-3.1-1b-a400m, total errors of 1%, 12%, 15% and 23% went with a KL divergence of 0.004, 0.10, 0.17 "
    "and 0.38."
)


def pick_text(report: Report[Picked]) -> str:
    picked = report.result
    paragraphs = [_paragraph([_heading(picked)])]
    lines = _table_lines(picked)
    if lines:
        paragraphs.append(text_table(lines, HEADINGS, text_columns=2))
    paragraphs += [_paragraph(_remarks(report)), _paragraph(list(_recommendation(report)))]
    for introduction, commands in _servings(picked):
        # A command that was wrapped could not be pasted.
        paragraphs.append("\n".join([_paragraph([introduction]), *(f"  {printable(line)}" for line in commands)]))
    return "\n\n".join(paragraphs)


def pick_page(report: Report[Picked]) -> str:
    picked = report.result
    measured = {_name(picked, row): row for row in picked.candidates if row.prefill_tokens_per_s}
    return render_page(
        "pick.html.j2",
        model=picked.model,
        heading=_heading(picked),
        picture=inline_svg(TradeoffChart(measured, picked.recommended)) if measured else "",
        headings=HEADINGS,
        lines=_table_lines(picked),
        remarks=[*_remarks(report), *_recommendation(report)],
        servings=_servings(picked),
    )


def _paragraph(lines: Sequence[str]) -> str:
    return "\n".join(wrapped(printable(line), WIDTH) for line in lines)


def _heading(picked: Picked) -> str:
    is_whole = any(row.whole_decode_tokens_per_s for row in picked.candidates)
    scope = "an estimate of the whole model" if is_whole else "a ceiling, since the other weights' sizes are not known"
    request = f"the time to read {counted(picked.prompt_tokens, 'token')} and generate {picked.generated_tokens}"
    return printable(
        f"{picked.model}: {request}, and tokens/s in decode and prefill. They are projected from a few experts to "
        f"{counted(picked.moe_layers, 'MoE layer')}, and are {scope}."
    )


def _table_lines(picked: Picked) -> list[list[object]]:
    listed = (row for row in picked.candidates if row.decode_tokens_per_s or row.verdict is Standing.WRONG)
    return [_table_line(picked, row) for row in listed]


def _table_line(picked: Picked, row: Candidate) -> list[object]:
    size = f"{row.model_bytes / GIB:.{2 if row.model_bytes < 10 * GIB else 0}f}"
    return [
        printable(row.kernel)[:24],
        printable(row.format)[-16:],
        row.threads,
        size if row.fits else f"{size} !",
        _request(row),
        _number(row.whole_decode_tokens_per_s or row.decode_tokens_per_s),
        _number(row.whole_prefill_tokens_per_s or row.prefill_tokens_per_s),
        f"{_number(row.decode_tokens_per_s)} / {_number(row.prefill_tokens_per_s)}",
        "-" if row.format_error is None else f"{row.error:.1%}",
        _verdict(picked, row),
    ]


def _verdict(picked: Picked, row: Candidate) -> str:
    choices = {"fast": picked.recommended, "near-lossless": picked.near_lossless, "smallest": picked.smallest}
    for role, choice in choices.items():
        if choice is row:
            return role
    if row.tied:
        return "tied"
    return "correct" if row.verdict is Standing.CORRECT else row.verdict


def _request(row: Candidate) -> str:
    if not (row.request_seconds and row.request_interval):
        return "-"
    return show_estimate(row.request_seconds, row.request_interval[1], lambda seconds: f"{_number(seconds)} s")


def _number(value: float | None) -> str:
    return show_figure(value) if value else "-"


def _remarks(report: Report[Picked]) -> list[str]:
    picked = report.result
    lines = [f"Wrong: {_name(picked, row)}: {row.reason}" for row in _rows_that_are(Standing.WRONG, picked)]
    if any(row.decode_tokens_per_s and not row.fits for row in picked.candidates):
        lines.append(f"! It does not fit in {show_size(picked.memory_bytes)}, or for a GPU kernel in GPU memory.")
    if _rows_that_are(Standing.DROPPED, picked):
        lines.append("Dropped: its decode alone takes longer than the request of one that is as small and as exact.")
    return [*lines, *_cannot_run(picked), *report.remarks(), TOTAL_ERROR]


def _cannot_run(picked: Picked) -> Iterator[str]:
    """It needs no remark that a kernel cannot run a format, if both have run with others."""
    running = {name for row in _rows_that_are(Standing.CORRECT, picked) for name in (row.kernel, row.format)}
    idle = [row for row in _rows_that_are(Standing.UNAVAILABLE, picked) if not {row.kernel, row.format} <= running]
    for rows in sorted(grouped(idle, lambda row: row.reason).values(), key=len, reverse=True):
        names = (f"{row.kernel} on {row.format}" if row.kernel in running else row.kernel for row in rows)
        yield f"Cannot run {first_few([*dict.fromkeys(names)], 2)}: {rows[0].reason}"


def _recommendation(report: Report[Picked]) -> Iterator[str]:
    picked = report.result
    choices = {"fast": picked.recommended, "near-lossless": picked.near_lossless, "smallest usable": picked.smallest}
    tied = [row for row in picked.candidates if row.tied]
    for choice, roles in grouped(choices, choices.__getitem__).items():
        if choice is None:
            continue
        yield f"{' and '.join(roles).capitalize()}: {_described(picked, choice)}"
        if choice is picked.recommended and tied:
            yield f"It is tied with {_names(picked, tied, 8)}."
    if report.interrupted:
        yield "Nothing is recommended, since the command was interrupted. The table has what was finished."
    elif not picked.recommended:
        error, memory = f"{100 * picked.max_error:g}%", show_size(picked.memory_bytes)
        yield (
            f"There is no fast choice: no kernel that was measured is correct, has a total error of at most {error}, "
            f"and fits in {memory}."
        )
    elif not picked.near_lossless:
        yield "There is no near-lossless choice: none that is so exact was measured, is correct and fits."
    missed = _rows_that_are(Standing.UNMEASURED, picked)
    if missed:
        cause = "before the interruption" if report.interrupted else "for lack of --time, and may be better"
        yield f"{len(missed)} of the candidates were not measured {cause}: {_names(picked, missed, 4)}."


def _servings(picked: Picked) -> list[tuple[str, Sequence[str]]]:
    """For each choice whose adapter knows its server, the weights to get and the commands to run."""
    choices = dict.fromkeys([picked.recommended, picked.near_lossless, picked.smallest])
    return [
        (f"To serve {_name(picked, choice)}: {choice.checkpoint}", choice.commands)
        for choice in choices
        if choice and choice.commands
    ]


def _described(picked: Picked, choice: Candidate) -> str:
    text = (
        f"{choice.format} on {choice.runtime}, {counted(choice.threads, 'thread')}. "
        f"A request takes {_request(choice)}, with {show_size(choice.model_bytes)} of experts "
        f"and a total error of {choice.error:.1%}."
    )
    return text if choice.fits else f"{text} It does not fit in {show_size(picked.memory_bytes)}."


def _rows_that_are(verdict: Standing, picked: Picked) -> list[Candidate]:
    return [row for row in picked.candidates if row.verdict is verdict]


def _name(picked: Picked, row: Candidate) -> str:
    name = f"{row.kernel} on {row.format}"
    if all(other.threads == row.threads for other in picked.candidates):
        return name
    return f"{name} with {counted(row.threads, 'thread')}"


def _names(picked: Picked, rows: Sequence[Candidate], most: int) -> str:
    return first_few([*dict.fromkeys(_name(picked, row) for row in rows)], most)
