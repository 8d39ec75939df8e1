"""The report's charts. Each is a pair of panels, described by plain values so that other processes can draw it."""

import io
import math
import warnings
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import cycle, pairwise
from textwrap import wrap
from typing import Any, Protocol

import matplotlib
import numpy as np
from matplotlib.axes import Axes
from matplotlib.axis import Axis
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.ticker import FuncFormatter, LogLocator, MaxNLocator, NullLocator

from ..core.outcome import MOVED
from ..core.output_kinds import PICTURE_MARK
from ..core.row import Row
from ..core.text import counted, printable
from ..core.units import show_figure, show_time
from ..runs.timeline import Point, Series, Step
from .speed_notes import STARVED

# Okabe and Ito's palette, which people with the common kinds of colour blindness can tell apart.
COLOURS = ("#0072B2", "#E69F00", "#009E73", "#CC79A7", "#56B4E9", "#D55E00", "#000000")
MARKERS = "osD^vP"
# Each histogram has a row and a colour of its own, and the tallest bin fills this share of a row.
HISTOGRAMS, ROW_FILL = 6, 0.9
# A bin is then a few pixels wide, and a brief run still fills most of them.
BINS = 48
# These inches fit two panels and a legend across a laptop's screen.
WIDTH, HEIGHT = 11, 3.2
# A line of notes takes these inches, and has room for these characters.
LINE, LINE_LENGTH = 0.17, 160
# A commit with a run's number fits, as in 28f1402+0012.
LABEL_LENGTH = 12
BREAK: Any = {"color": "#888", "linestyle": "--", "linewidth": 0.8}
STYLE: Any = {
    "svg.fonttype": "none",
    "text.parse_math": False,
    "font.size": 9,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.titlelocation": "left",
    # A fixed place spares measuring everything below the title.
    "axes.titley": 1.02,
    "legend.frameon": False,
}


@dataclass(frozen=True)
class CaseChart:
    title: str
    edges: np.ndarray
    shares: list[tuple[int, str, np.ndarray]]
    """For each commit with a histogram: its place in the trend, its label, and the per cent of calls in each bin."""
    labels: list[str]
    quartiles: np.ndarray
    steps: list[tuple[int, float]]
    """For each clear change that is due to the commits: the place of the later of the neighbours, and the ratio."""
    breaks: list[int]
    """The places of the commits that differ from the one before in more than their code."""
    starved: list[int]
    height: float = HEIGHT

    @classmethod
    def of(cls, series: Series, steps: Sequence[Step]) -> "CaseChart":
        points, plotted = list(series.results), _with_histograms(series)
        # A few very slow calls would squeeze all the rest into one bin, so they are left out.
        ends = np.array([np.percentile(series.samples(point), [0, 95]) for point in plotted])
        edges = np.geomspace(ends.min() / 1.02, ends.max() * 1.02, BINS + 1)
        shares = []
        for point in plotted:
            counts, _ = np.histogram(series.samples(point), edges)
            mark = f" {STARVED}" if series.was_starved(point) else ""
            label = f"{point.label} {_cut(point.message, 22)} ({show_time(series.median(point))}{mark})"
            shares.append((points.index(point), label, 100 * counts / counts.sum()))
        ordered = (np.sort(series.samples(point)) for point in points)
        quartiles = [
            (s[len(s) // 4], series.median(p), s[3 * len(s) // 4]) for p, s in zip(points, ordered, strict=True)
        ]
        places = {point: place for place, point in enumerate(points)}
        by_place = {places[step.after]: step for step in steps if step.before is points[places[step.after] - 1]}
        breaks = [place for place, step in by_place.items() if step.other_causes]
        moved = {place: step.compared.ratio or 1 for place, step in by_place.items() if step.compared.verdict in MOVED}
        marks = [(place, ratio) for place, ratio in moved.items() if place not in breaks]
        starved = [place for place, point in enumerate(points) if series.was_starved(point)]
        title = f"{series.title} (projected)" if series.latest.projected else series.title
        labels = [_cut(point.label, LABEL_LENGTH) for point in points]
        return cls(title, edges, shares, labels, np.array(quartiles).T, marks, breaks, starved)

    def draw(self, left: Axes, right: Axes) -> None:
        self._draw_trend(right)
        median = self.quartiles[1]
        handles, tallest = [], max(share.max() for *_, share in self.shares) / ROW_FILL
        for row, ((place, _, share), colour, marker) in enumerate(zip(self.shares, COLOURS, MARKERS, strict=False)):
            left.stairs(share / tallest - row, self.edges, baseline=-row, fill=True, color=colour, linewidth=0)
            left.axhline(-row, color="#bbb", linewidth=0.6)
            left.vlines(median[place], -row, ROW_FILL - row, color="#000", linewidth=1.2)
            handles += right.plot(place, median[place], marker, color=colour)
        rows = [self.labels[place] for place, *_ in self.shares]
        left.set_yticks(ROW_FILL / 2 - np.arange(len(rows)), rows)
        left.tick_params("y", length=0)
        left.set(xscale="log", title="Latency histograms, with each median marked")
        _log_axis(left.xaxis, "latency", _time)
        labels = [label for _, label, _ in self.shares]
        if self.breaks:
            handles.append(Line2D([], [], **BREAK))
            labels.append("more changed than the commit")
        legend(right, handles, labels, bool(self.starved))

    def _draw_trend(self, axes: Axes) -> None:
        first, median, third = self.quartiles
        for part in np.split(np.arange(len(median)), sorted(self.breaks)):
            axes.fill_between(part, first[part], third[part], color="#ddd", linewidth=0 if len(part) > 1 else 3)
            axes.plot(part, median[part], "-" if len(part) > 1 else ".", color="#555", linewidth=1)
        for place in self.breaks:
            axes.axvline(place - 0.5, **BREAK)
        for place in self.starved:
            _mark_starved(axes, place, median[place])
        for place, ratio in self.steps:
            colour = "#D55E00" if ratio > 1 else "#0072B2"
            axes.axvline(place - 0.5, color=colour, linestyle=":", linewidth=1.2)
            axes.annotate(f" {ratio - 1:+.1%}", (place - 0.5, 0.04), xycoords=("data", "axes fraction"), color=colour)
        commit_axis(axes, self.labels)
        axes.set(
            ylabel="latency",
            title="Median and quartiles",
            ylim=(0.85 * first.min(), 1.05 * third.max()),
        )
        axes.yaxis.set(major_locator=_round_ticks(), major_formatter=FuncFormatter(_time))


@dataclass(frozen=True)
class WorkloadChart:
    title: str
    kernels: dict[str, list[Row]]
    """Each kernel's latest rows by token count."""

    @property
    def height(self) -> float:
        return max(HEIGHT, 0.19 * len(self.kernels) + 1)

    def draw(self, left: Axes, right: Axes) -> None:
        rows = [row for rows in self.kernels.values() for row in rows]
        size, handles = printable(rows[0].size[0]), []
        for own, colour, marker in zip(self.kernels.values(), cycle(COLOURS), cycle(MARKERS), strict=False):
            counts, medians = [row.size[1] for row in own], [row.layer_seconds for row in own]
            handles += left.plot(counts, medians, marker=marker, color=colour, markersize=5, linewidth=1)
            right.plot(*zip(*map(_on_roofline, own), strict=True), marker, color=colour, markersize=5)
        left.set(xscale="log", yscale="log", xlabel=f"{size} (log scale)", title=f"Latency against {size}")
        counts = sorted({row.size[1] for row in rows})
        left.set_xticks(counts := counts[:: -(-len(counts) // 8)], [*map(str, counts)])
        left.xaxis.set_minor_locator(NullLocator())
        _log_axis(left.yaxis, "latency", _time)
        (_roofline if rows[0].computes else _copy_line)(right, rows)
        starved = [row for row in rows if row.was_starved]
        for row in starved:
            _mark_starved(left, row.size[1], row.layer_seconds)
            _mark_starved(right, *_on_roofline(row))
        legend(right, handles, list(self.kernels), bool(starved))


class Chart(Protocol):
    @property
    def title(self) -> str: ...

    @property
    def height(self) -> float: ...

    def draw(self, left: Axes, right: Axes) -> None: ...


def workload_charts(all_series: Sequence[Series]) -> Iterator[WorkloadChart]:
    """Only rows that did the same work, but for the token count, share a chart."""
    machines = list(dict.fromkeys(series.machine for series in all_series))
    workloads: dict[str, dict[str, dict[float, Row]]] = defaultdict(lambda: defaultdict(dict))
    for series in sorted(all_series, key=lambda series: max(point.index for point in series.results)):
        whole = series.median(next(reversed(series.results)))
        row = replace(
            series.latest, seconds=whole * series.latest.seconds / series.latest.layer_seconds, layer_seconds=whole
        )
        details = [
            f"{row.model_experts if row.stands_for else row.experts} experts",
            row.device or counted(row.threads, "thread"),
            *row.variations,
        ]
        if not row.computes:
            details.append(row.format)
        if len(machines) > 1:
            details.append(f"machine {machines.index(series.machine) + 1}")
        title = printable(f"{row.op} {row.model}: {', '.join(details)}")
        workloads[title][printable(f"{row.kernel} {row.format}")][row.size[1]] = row
    for title, kernels in sorted(workloads.items()):
        yield WorkloadChart(
            title, {name: [*map(rows.__getitem__, sorted(rows))] for name, rows in sorted(kernels.items())}
        )


def render(charts: Sequence[Chart], kind: str, notes: Sequence[Sequence[str]] | None = None) -> bytes:
    """One picture, with the charts from top to bottom. Given `notes`, each has its title above and its own below."""
    headroom = 0.35 if notes is None else 0.7
    captions = [
        [line for note in own for line in wrap(note, LINE_LENGTH, subsequent_indent="    ")]
        for own in notes or [[]] * len(charts)
    ]
    top = total = sum(chart.height + headroom for chart in charts) + LINE * sum(map(len, captions))
    with matplotlib.rc_context(STYLE), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph .* missing|Data has no positive")
        figure = Figure((WIDTH, total))
        # Fixed margins: a layout engine would take longer than the drawing.
        for chart, caption in zip(charts, captions, strict=True):
            if notes is not None:
                figure.text(0.01, (top - 0.3) / total, chart.title, weight="bold", size=11)
            top -= chart.height + headroom
            bottom, height = (top + 0.55) / total, (chart.height - 0.55) / total
            chart.draw(figure.add_axes((0.09, bottom, 0.305, height)), figure.add_axes((0.485, bottom, 0.24, height)))
            for line in caption:
                top -= LINE
                figure.text(0.01, (top + 0.06) / total, line, size=8, color="#444")
        picture = io.BytesIO()
        figure.savefig(picture, format=kind, dpi=120, metadata={"Description": PICTURE_MARK})
    return picture.getvalue()


def _with_histograms(series: Series) -> list[Point]:
    """The commits before and after the largest step, and the latest commits."""
    points = list(series.results)
    step = max(
        pairwise(points), key=lambda pair: abs(np.log(series.median(pair[1]) / series.median(pair[0]))), default=()
    )
    return sorted(list(dict.fromkeys([*step, *reversed(points)]))[:HISTOGRAMS], key=lambda point: point.index)


def _on_roofline(row: Row) -> tuple[float, float]:
    if not row.computes:
        return row.size[1], row.bytes / row.seconds / 1e9
    return row.flops / max(row.bytes, 1), row.flops / row.seconds / 1e9


def _roofline(axes: Axes, rows: list[Row]) -> None:
    bandwidth, peak = max(row.peak_gb_per_s for row in rows), 1e3 * max(row.peak_tflops for row in rows)
    reach = [max(_on_roofline(row)[0], 1e-3) for row in rows] + [max(peak / max(bandwidth, 1e-9), 1e-3)]
    intensities = np.array([min(reach) / 2, reach[-1], max(reach) * 2])
    axes.plot(intensities, np.minimum(intensities * bandwidth, peak), "--", color="#555", linewidth=1)
    axes.set(xscale="log", yscale="log")
    axes.set_title(f"Roofline: {show_figure(bandwidth)} GB/s, {show_figure(peak / 1e3)} TFLOP/s")
    for axis, quantity in ((axes.xaxis, "FLOP per byte"), (axes.yaxis, "GFLOP/s")):
        _log_axis(axis, quantity, lambda value, _: f"{value:,g}")


def _copy_line(axes: Axes, rows: list[Row]) -> None:
    axes.axhline(peak := max(row.peak_gb_per_s for row in rows), linestyle="--", color="#555", linewidth=1)
    axes.set(
        xlabel=printable(rows[0].size[0]),
        ylabel="GB/s",
        title=f"Roofline: a plain copy, {show_figure(peak)} GB/s",
        ylim=(0, None),
    )
    axes.set_xticks(sorted({row.size[1] for row in rows}))


def commit_axis(axes: Axes, labels: Sequence[str]) -> None:
    """Evenly spaced labels, no more than fit side by side."""
    most = 4 if max(map(len, labels)) < 9 else 3
    places = range(0, len(labels), math.ceil(len(labels) / most))
    axes.set_xticks(places, [_cut(labels[place], LABEL_LENGTH) for place in places])
    axes.set_xlabel("commit")


def _log_axis(axis: Axis, quantity: str, show: Any) -> None:
    axis.set_label_text(f"{quantity} (log scale)")
    low, high = axis.get_view_interval()
    wide = LogLocator(subs=(1,) if high > 300 * low else (1, 2, 5) if high < 30 * low else (1, 3))
    locator = wide if high > 5 * low else _round_ticks()
    axis.set(major_locator=locator, major_formatter=FuncFormatter(show), minor_locator=NullLocator())


def _round_ticks() -> MaxNLocator:
    return MaxNLocator(5, steps=[1, 2, 5, 10])


def _cut(text: str, length: int) -> str:
    return text if len(text) <= length else f"{text[: length - 1]}…"


def _time(seconds: float, _: object) -> str:
    return show_time(seconds) if seconds else "0"


def _mark_starved(axes: Axes, x: float, y: float) -> None:
    axes.annotate(STARVED, (x, y), (0, 5), textcoords="offset points", ha="center", weight="bold")


def legend(axes: Axes, handles: list[Any], labels: list[str], any_starved: bool) -> None:
    if any_starved:
        handles = [*handles, Line2D([], [], linestyle="")]
        labels = [*labels, f"{STARVED} other programs took the cores"]
    axes.legend(handles, labels, loc="upper left", bbox_to_anchor=(1.01, 1), fontsize=8, handlelength=1)
