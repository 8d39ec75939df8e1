"""What `moeperf pick` prints, and its page."""

import math
from collections.abc import Iterator, Sequence

from ..core.text import WIDTH, counted, first_few, grouped, printable, text_table, wrapped
from ..core.units import GIB, show_error, show_size
from ..runs.candidates import Candidate, Picked, Standing
from .report import inline_svg, render_page
from .tradeoff import TradeoffChart

HEADINGS = ("kernel", "format", "threads", "GiB", "fits", "decode", "prefill", "format err", "kernel err", "verdict")


def pick_text(found: Picked) -> Iterator[str]:
    yield wrapped(_heading(found), WIDTH)
    if lines := _lines(found):
        yield text_table(lines, HEADINGS, text_columns=2)
    for paragraph in _remarks(found):
        yield "\n".join(wrapped(printable(line), WIDTH) for line in paragraph.splitlines())


def pick_page(found: Picked) -> str:
    measured = {_name(found, each): each for each in found.candidates if each.prefill_tokens_per_s}
    return render_page(
        "pick.html.j2",
        model=found.model,
        heading=_heading(found),
        picture=inline_svg(TradeoffChart(measured, found.recommended)) if measured else "",
        headings=HEADINGS,
        lines=_lines(found),
        remarks=[line for paragraph in _remarks(found) for line in paragraph.splitlines()],
    )


def _heading(found: Picked) -> str:
    return printable(
        f"{found.model}: tokens/s over {counted(found.moe_layers, 'MoE layer')}, for one token and for a prompt of "
        f"{found.prompt_tokens}. These are projected from a few experts, and are a ceiling: they count the routed "
        "experts alone, without attention or shared experts."
    )


def _lines(found: Picked) -> list[list[object]]:
    def line(each: Candidate) -> list[object]:
        rates = (
            _rate(each.decode_tokens_per_s, each.decode_interval),
            _rate(each.prefill_tokens_per_s, each.prefill_interval),
        )
        errors = ("-" if error is None else show_error(error) for error in (each.format_error, each.kernel_error))
        size = (f"{each.model_bytes / GIB:.{2 if each.model_bytes < 10 * GIB else 0}f}", "yes" if each.fits else "no")
        verdict = "best" if each is found.recommended else "tied" if each.tied else each.verdict
        return [printable(each.kernel)[:28], each.format, each.threads, *size, *rates, *errors, verdict]

    return [line(each) for each in found.candidates if each.verdict in (Standing.RIGHT, Standing.WRONG)]


def _rate(rate: float | None, interval: tuple[float, float] | None) -> str:
    if not (rate and interval):
        return "-"
    return f"{_number(rate)} ±{math.ceil(100 * (interval[1] / rate - 1))}%"


def _number(rate: float) -> str:
    return f"{rate:,.0f}" if rate >= 100 else f"{rate:.3g}"


def _remarks(found: Picked) -> Iterator[str]:
    by_verdict = grouped(found.candidates, lambda each: each.verdict)
    lines = [f"Wrong: {_name(found, each)}: {each.reason}" for each in by_verdict.get(Standing.WRONG, ())]
    if dropped := by_verdict.get(Standing.DROPPED):
        lines.append(
            f"Dropped early, being far slower than one that is as small and exact: {_names(found, dropped, 4)}."
        )
    unreached = "before the interruption" if found.interrupted else "for lack of --time"
    for reason, group in grouped(by_verdict.get(Standing.UNMEASURED, ()), lambda each: each.reason).items():
        lines.append(f"Not measured, {f'as {reason}' if reason else unreached}: {_names(found, group, 4)}.")
    unavailable = grouped(by_verdict.get(Standing.UNAVAILABLE, ()), lambda each: each.reason)
    for reason, group in sorted(unavailable.items(), key=lambda each: -len(each[1])):
        lines.append(f"Cannot run {first_few([*dict.fromkeys(each.kernel for each in group)], 2)}: {reason}")
    if lines or found.notes:
        yield "\n".join([*lines, *found.notes])
    yield _recommendation(found)
    if unbeaten := [each for each in found.candidates if each.unbeaten]:
        yield f"Not beaten on speed, size and error together: {_names(found, unbeaten, len(unbeaten))}."


def _recommendation(found: Picked) -> str:
    error, memory = f"an error of at most {100 * found.max_error:g}%", show_size(found.memory_bytes)
    if not found.recommended and found.interrupted:
        return "Nothing is recommended, since the command was interrupted. The table has what was finished."
    if not (best := found.recommended):
        return f"Nothing is recommended: no kernel that was measured is right, has {error}, and fits in {memory}."
    sentence = (
        f"Use {best.kernel} on {best.format} with {counted(best.threads, 'thread')}: of those with {error}"
        f"{f' that fit in {memory}' if best.fits else ''} it decodes fastest, at up to "
        f"{_number(best.decode_tokens_per_s or 0)} tokens/s, with {show_size(best.model_bytes)}"
        f" of experts and an error of {show_error(best.error)}."
    )
    tied = [each for each in found.candidates if each.tied]
    return (
        sentence
        + f" It is tied with {_names(found, tied, 8)}." * bool(tied)
        + f" No choice fits in {memory}." * (not best.fits)
    )


def _name(found: Picked, each: Candidate) -> str:
    several = any(other.threads != each.threads for other in found.candidates)
    return f"{each.kernel} on {each.format}" + f" with {counted(each.threads, 'thread')}" * several


def _names(found: Picked, candidates: Sequence[Candidate], most: int) -> str:
    return first_few([*dict.fromkeys(_name(found, each) for each in candidates)], most)
