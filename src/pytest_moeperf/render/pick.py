"""What `moeperf pick` prints, and its page."""

import math
from collections.abc import Iterator, Sequence

from ..core.text import WIDTH, counted, first_few, grouped, printable, text_table, wrapped
from ..core.units import GIB, show_size
from ..runs.candidates import Candidate, Picked, Standing
from .report import inline_svg, render_page
from .tradeoff import TradeoffChart

HEADINGS = ("kernel", "format", "thr", "GiB", "request", "decode", "prefill", "experts only", "error", "verdict")
ANCHORS = (
    "The error is that of a layer's output. On granite-3.1-1b-a400m, errors of 1%, 12%, 15% and 23% went with a KL "
    "divergence of 0.004, 0.10, 0.17 and 0.38."
)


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
    is_whole = any(each.whole_decode_tokens_per_s for each in found.candidates)
    scope = "an estimate of the whole model" if is_whole else "a ceiling, since the other weights' sizes are not known"
    request = f"the time to read {counted(found.prompt_tokens, 'token')} and generate {found.generated_tokens}"
    return printable(
        f"{found.model}: {request}, and tokens/s in decode and prefill. They are projected from a few experts to "
        f"{counted(found.moe_layers, 'MoE layer')}, and are {scope}."
    )


def _lines(found: Picked) -> list[list[object]]:
    def line(each: Candidate) -> list[object]:
        alone = (each.decode_tokens_per_s, each.prefill_tokens_per_s)
        whole = (each.whole_decode_tokens_per_s, each.whole_prefill_tokens_per_s)
        rates = [_number(rate) if rate else "-" for rate in (*(whole if any(whole) else alone), *alone)]
        size = f"{each.model_bytes / GIB:.{2 if each.model_bytes < 10 * GIB else 0}f}{' !' * (not each.fits)}"
        roles = [role.split()[0].lower() for role, choice in _choices(found).items() if choice is each]
        verdict = roles[0] if roles else "tied" if each.tied else each.verdict
        error = "-" if each.format_error is None else f"{each.error:.1%}"
        names = (printable(each.kernel)[:24], printable(each.format)[-16:], each.threads, size)
        return [*names, _request(each), *rates[:2], " / ".join(rates[2:]), error, verdict]

    return [line(each) for each in found.candidates if each.decode_tokens_per_s or each.verdict is Standing.WRONG]


def _choices(found: Picked) -> dict[str, Candidate | None]:
    return {"Fast": found.recommended, "Near-lossless": found.near_lossless, "Smallest usable": found.smallest}


def _request(each: Candidate) -> str:
    return f"{_number(each.request_seconds)} s ±{math.ceil(100 * each.margin)}%" if each.request_seconds else "-"


def _number(rate: float) -> str:
    return f"{rate:,.0f}" if rate >= 100 else f"{rate:.3g}"


def _remarks(found: Picked) -> Iterator[str]:
    by_verdict = grouped(found.candidates, lambda each: each.verdict)
    lines = [f"Wrong: {_name(found, each)}: {each.reason}" for each in by_verdict.get(Standing.WRONG, ())]
    if any(each.decode_tokens_per_s and not each.fits for each in found.candidates):
        lines.append(f"! It does not fit in {show_size(found.memory_bytes)}, or for a GPU's kernel on its card.")
    if by_verdict.get(Standing.DROPPED):
        lines.append("Dropped: its decode alone takes longer than the request of one that is as small and as exact.")
    # It needs no remark that a kernel cannot run a format, if both have run with others.
    running = {name for each in by_verdict.get(Standing.RIGHT, ()) for name in (each.kernel, each.format)}
    idle = (each for each in by_verdict.get(Standing.UNAVAILABLE, ()) if not {each.kernel, each.format} <= running)
    for reason, group in sorted(grouped(idle, lambda each: each.reason).items(), key=lambda each: -len(each[1])):
        names = (f"{each.kernel} on {each.format}" if each.kernel in running else each.kernel for each in group)
        lines.append(f"Cannot run {first_few([*dict.fromkeys(names)], 2)}: {reason}")
    yield "\n".join([*lines, *found.notes, ANCHORS])
    yield "\n".join(_recommendation(found))


def _recommendation(found: Picked) -> Iterator[str]:
    for best, roles in grouped(_choices(found), _choices(found).__getitem__).items():
        if best:
            title = " and ".join(roles).capitalize()
            yield (
                f"{title}: {best.format} on {best.runtime}, {counted(best.threads, 'thread')}. "
                f"A request takes {_request(best)}, with {show_size(best.model_bytes)} of experts "
                f"and an error of {best.error:.1%}."
                + f" It does not fit in {show_size(found.memory_bytes)}."
                * (not best.fits)
            )
        if best and "Fast" in roles and (tied := [each for each in found.candidates if each.tied]):
            yield f"It is tied with {_names(found, tied, 8)}."
    if found.interrupted:
        yield "Nothing is recommended, since the command was interrupted. The table has what was finished."
    elif not found.recommended:
        limits = f"has an error of at most {100 * found.max_error:g}%, and fits in {show_size(found.memory_bytes)}"
        yield f"There is no fast choice: no kernel that was measured is right, {limits}."
    elif not found.near_lossless:
        yield "There is no near-lossless choice: none that is so exact was measured, is right and fits."
    if missed := [each for each in found.candidates if each.verdict is Standing.UNMEASURED]:
        cause = "before the interruption" if found.interrupted else "for lack of --time, and may be better"
        yield f"{len(missed)} of the candidates were not measured {cause}: {_names(found, missed, 4)}."


def _name(found: Picked, each: Candidate) -> str:
    several = any(other.threads != each.threads for other in found.candidates)
    return f"{each.kernel} on {each.format}" + f" with {counted(each.threads, 'thread')}" * several


def _names(found: Picked, candidates: Sequence[Candidate], most: int) -> str:
    return first_few([*dict.fromkeys(_name(found, each) for each in candidates)], most)
