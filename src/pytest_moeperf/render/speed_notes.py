"""What is said below the speed tables. Each thing is said once, however many tables it concerns."""

from collections.abc import Iterator, Sequence
from itertools import pairwise

from ..core.row import Row
from ..core.text import counted, first_few, grouped
from ..core.units import KERNEL_ERROR, QUANTIZATION_ERROR, TOTAL_ERROR, error_legend, show_figure, show_rate, show_time

STARVED = "!"
# A quiet machine stays below both: the cores that others use, and the quartile ratio of a calibration workload.
BUSY_CORES, UNSTEADY = 0.3, 1.25
# Two tables are timed apart, and so differ by about this much even where the controls show no drift.
CLIFF = 1.15


def notes(rows: Sequence[Row], verbose: bool) -> Iterator[str]:
    yield from _cliffs(rows)
    warned = grouped(((warning, row.kernel) for row in rows for warning in _warnings(row, rows)), lambda pair: pair[0])
    for warning, pairs in warned.items():
        yield f"{first_few([*dict.fromkeys(kernel for _, kernel in pairs)])}: {warning}"
    if busy := " ".join(_busy(rows)):
        yield busy
    yield from _legend(rows, verbose)


def _cliffs(rows: Sequence[Row]) -> Iterator[str]:
    """More tokens share the same weights, so they should never go slower."""
    with_tokens = (row for row in rows if row.number("tokens") and row.computes and not row.was_starved)
    for sweep in grouped(with_tokens, _all_but_tokens).values():
        for fewer, more in pairwise(sorted(sweep, key=lambda row: row.size)):
            before, after = (row.number("tokens") / row.layer_seconds for row in (fewer, more))
            if fewer.size < more.size and before > after * CLIFF * _slowing(fewer, more):
                yield (
                    f"{more.kernel} on {more.format}, {more.op} {more.model_name}: tokens/s fall from "
                    f"{show_rate(before)} at {counted(int(fewer.size[1]), 'token')} "
                    f"to {show_rate(after)} at {more.size[1]:.0f}."
                )


def _all_but_tokens(row: Row) -> object:
    return row.op, row.model, row.kernel, row.format, row.group, row.threads, row.device, *row.variations


def _slowing(first: Row, second: Row) -> float:
    """How much slower the machine was for the second row, by the control that slowed most."""
    before, after = first.controls or {}, second.controls or {}
    return max([1, *(after[name] / before[name] for name in before if name in after and before[name])])


def _warnings(row: Row, rows: Sequence[Row]) -> Iterator[str]:
    if row.left_out:
        seconds = max(other.bind_seconds or 0 for other in rows if other.left_out == row.left_out)
        cost = f", which takes up to {show_time(seconds)} in bind()" if seconds else ""
        yield f"its time leaves out preparing {', '.join(row.left_out)}{cost}"
    if row.launcher:
        yield f"it ran under {row.launcher}"
    if row.throttled:
        yield f"the GPU was throttled ({', '.join(row.throttled)})"
    yield from row.caveats or ()
    if row.is_near_the_timers_floor:
        floor = max(other.timer_floor_seconds or 0 for other in rows)
        shortest = min(other.seconds for other in rows if other.kernel == row.kernel and other.timer_floor_seconds)
        yield f"the timer gives {show_time(floor)} for an empty call, or up to {floor / shortest:.0%} of its times"
    if row.launches_hidden is False:
        yield "the call waits for the GPU, so its time includes launch gaps"


def _busy(rows: Sequence[Row]) -> Iterator[str]:
    if (load := max(row.other_load or 0 for row in rows)) > BUSY_CORES:
        yield f"The machine was busy: other programs used up to {load:.1f} of its cores."
    elif (spread := max(row.controls_spread or 1 for row in rows)) > UNSTEADY:
        yield f"The machine was busy or unsteady: the time of a calibration workload varied by {spread:.1f}x."
    if any(row.was_starved for row in rows):
        yield f"A time marked {STARVED} is too long, since other programs took that kernel's cores."


def _legend(rows: Sequence[Row], verbose: bool) -> Iterator[str]:
    yield "Times are medians, and like tokens/s are those of one layer."
    if any(row.speedup for row in rows):
        yield "speed-up: over the kernel marked *, with its 99% confidence interval; kernels that share a rank are tied"
    if any(row.projected for row in rows):
        yield "projected: the time of a reduced layer with the model's own load on each expert, scaled up"
    yield from error_legend(KERNEL_ERROR)
    if any(row.total_error is not None for row in rows):
        yield from error_legend(QUANTIZATION_ERROR, TOTAL_ERROR)
    yield "roofline: the share of this machine's peak bandwidth or FLOP/s, as plain torch reaches them"
    if not verbose:
        yield "-v shows more."
        return
    moving = grouped(rows, lambda row: row.device or ("reading" if row.computes else "copying"))
    peaks = [
        f"{show_figure(max(row.peak_gb_per_s for row in group))} GB/s for {what}" for what, group in moving.items()
    ]
    if computing := sorted({row.peak_tflops for row in rows if row.computes}):
        peaks.append(f"{' or '.join(dict.fromkeys(map(show_figure, computing)))} TFLOP/s by the kernel's number type")
    yield f"The roofline's peaks: {', '.join(peaks)}."
