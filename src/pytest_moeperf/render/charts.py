"""The report's charts. Each is a pair of panels, described by plain values so that other processes can draw it."""

import io
import warnings
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import cycle, pairwise
from textwrap import shorten
from typing import Any, Protocol

import matplotlib
import numpy as np
from matplotlib.axes import Axes
from matplotlib.axis import Axis
from matplotlib.figure import Figure
from matplotlib.ticker import FuncFormatter, LogLocator, MaxNLocator, NullLocator

from ..core.outcome import MOVED
from ..core.output_kinds import PICTURE_MARK
from ..core.row import Row
from ..core.text import counted, printable
from ..core.units import show_time
from ..runs.timeline import Point, Series, Step

# Okabe and Ito's palette, which people with the common kinds of colour blindness can tell apart.
COLOURS = ("#0072B2", "#E69F00", "#009E73", "#CC79A7", "#56B4E9", "#D55E00", "#000000")
MARKERS = "osD^vP"
# Each histogram has a row and a colour of its own, and the tallest bin fills this share of a row.
HISTOGRAMS, ROW_FILL = 6, 0.9
# A bin is then a few pixels wide, and a brief run still fills most of them.
BINS = 48
# These inches fit two panels and a legend across a laptop's screen.
WIDTH, HEIGHT = 11, 3.2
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
    """For each clear change between neighbours: the place of the later commit, and the ratio."""
    height: float = HEIGHT

    @classmethod
    def of(cls, series: Series, steps: Sequence[Step]) -> "CaseChart":
        points, plotted = list(series.results), _with_histograms(series)
        # A few very slow calls would squeeze all the rest into one bin. They are counted in the last.
        ends = np.array([np.percentile(series.samples(point), [0, 99]) for point in plotted])
        edges = np.geomspace(ends.min() / 1.02, ends.max() * 1.02, BINS + 1)
        shares = []
        for point in plotted:
            counts, _ = np.histogram(series.samples(point).clip(max=edges[-1]), edges)
            message = f"{point.message[:24]}…" if len(point.message) > 24 else point.message
            label = f"{point.label} {message} ({show_time(series.median(point))})"
            shares.append((points.index(point), label, 100 * counts / counts.sum()))
        ordered = (np.sort(series.samples(point)) for point in points)
        quartiles = [
            (s[len(s) // 4], series.median(p), s[3 * len(s) // 4]) for p, s in zip(points, ordered, strict=True)
        ]
        marks = [
            (points.index(step.after), step.compared.ratio or 1)
            for step in steps
            if step.compared.verdict in MOVED and step.before is points[points.index(step.after) - 1]
        ]
        title = f"{series.title} (projected)" if series.latest.projected else series.title
        return cls(title, edges, shares, [point.label for point in points], np.array(quartiles).T, marks)

    def draw(self, left: Axes, right: Axes) -> None:
        first, median, third = self.quartiles
        right.fill_between(range(len(median)), first, third, color="#ddd", linewidth=0)
        right.plot(median, color="#555", linewidth=1)
        for place, ratio in self.steps:
            colour = "#D55E00" if ratio > 1 else "#0072B2"
            right.axvline(place - 0.5, color=colour, linestyle=":", linewidth=1.2)
            right.annotate(f" {ratio - 1:+.1%}", (place - 0.5, 0.04), xycoords=("data", "axes fraction"), color=colour)
        handles, tallest = [], max(share.max() for *_, share in self.shares) / ROW_FILL
        for row, ((place, _, share), colour, marker) in enumerate(zip(self.shares, COLOURS, MARKERS, strict=False)):
            left.stairs(share / tallest - row, self.edges, baseline=-row, fill=True, color=colour, linewidth=0)
            left.axhline(-row, color="#bbb", linewidth=0.6)
            left.vlines(median[place], -row, ROW_FILL - row, color="#000", linewidth=1.2)
            handles += right.plot(place, median[place], marker, color=colour)
        rows = [shorten(self.labels[place], 10, placeholder="…") for place, *_ in self.shares]
        left.set_yticks(ROW_FILL / 2 - np.arange(len(rows)), rows)
        left.tick_params("y", length=0)
        left.set(xscale="log", xlabel="latency", title="Latency histograms, with each median marked")
        left.xaxis.set_minor_locator(NullLocator())
        left.set_xticks(ticks := np.geomspace(self.edges[0], self.edges[-1], 5), [*map(show_time, ticks)])
        places = np.unique(np.linspace(0, len(median) - 1, 4).round().astype(int))
        right.set_xticks(places, [shorten(self.labels[place], 14, placeholder="…") for place in places])
        right.set(
            xlabel="commit",
            ylabel="latency",
            title="Median and quartiles",
            ylim=(0.85 * first.min(), 1.05 * third.max()),
        )
        right.yaxis.set(major_locator=MaxNLocator(4), major_formatter=FuncFormatter(_time))
        _legend(right, handles, [label for _, label, _ in self.shares])


@dataclass(frozen=True)
class WorkloadChart:
    title: str
    kernels: dict[str, list[Row]]
    """Each kernel's latest rows by token count."""

    @property
    def height(self) -> float:
        return max(HEIGHT, 0.19 * len(self.kernels) + 0.8)

    def draw(self, left: Axes, right: Axes) -> None:
        rows = [row for rows in self.kernels.values() for row in rows]
        size, handles = printable(rows[0].size[0]), []
        for own, colour, marker in zip(self.kernels.values(), cycle(COLOURS), cycle(MARKERS), strict=False):
            counts, medians = [row.size[1] for row in own], [row.layer_seconds for row in own]
            handles += left.plot(counts, medians, marker=marker, color=colour, markersize=5, linewidth=1)
            right.plot(*zip(*map(_on_roofline, own), strict=True), marker, color=colour, markersize=5)
        left.set(xscale="log", yscale="log", xlabel=size, ylabel="latency", title=f"Latency against {size}")
        counts = sorted({row.size[1] for row in rows})
        left.set_xticks(counts := counts[:: -(-len(counts) // 8)], [*map(str, counts)])
        left.xaxis.set_minor_locator(NullLocator())
        _log_ticks(left.yaxis, _time)
        (_roofline if rows[0].computes else _copy_line)(right, rows)
        _legend(right, handles, list(self.kernels))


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


def render(charts: Sequence[Chart], kind: str, titles: bool = False) -> bytes:
    """One picture, with the charts from top to bottom."""
    headroom = 0.7 if titles else 0.35
    top = total = sum(chart.height + headroom for chart in charts)
    with matplotlib.rc_context(STYLE), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph .* missing|Data has no positive")
        figure = Figure((WIDTH, total))
        # Fixed margins: a layout engine would take longer than the drawing.
        for chart in charts:
            if titles:
                figure.text(0.01, (top - 0.3) / total, chart.title, weight="bold", size=11)
            top -= chart.height + headroom
            panels = ((0.075, 0.32), (0.485, 0.24))
            chart.draw(
                *(
                    figure.add_axes((x, (top + 0.55) / total, width, (chart.height - 0.55) / total))
                    for x, width in panels
                )
            )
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
    axes.set(xscale="log", yscale="log", xlabel="FLOP per byte", ylabel="GFLOP/s")
    axes.set_title(f"Roofline: {bandwidth:.3g} GB/s, {peak / 1e3:.3g} TFLOP/s")
    for axis in (axes.xaxis, axes.yaxis):
        _log_ticks(axis, lambda value, _: f"{value:,g}")


def _copy_line(axes: Axes, rows: list[Row]) -> None:
    axes.axhline(peak := max(row.peak_gb_per_s for row in rows), linestyle="--", color="#555", linewidth=1)
    axes.set(
        xlabel=printable(rows[0].size[0]),
        ylabel="GB/s",
        title=f"Roofline: a plain copy, {peak:.3g} GB/s",
        ylim=(0, None),
    )
    axes.set_xticks(sorted({row.size[1] for row in rows}))


def _log_ticks(axis: Axis, show: Any) -> None:
    low, high = axis.get_view_interval()
    wide = LogLocator(subs=(1,) if high > 300 * low else (1, 2, 5) if high < 30 * low else (1, 3))
    locator = wide if high > 5 * low else MaxNLocator(4)
    axis.set(major_locator=locator, major_formatter=FuncFormatter(show), minor_locator=NullLocator())


def _time(seconds: float, _: object) -> str:
    return show_time(seconds) if seconds else "0"


def _legend(axes: Axes, handles: list[Any], labels: list[str]) -> None:
    axes.legend(handles, labels, loc="upper left", bbox_to_anchor=(1.01, 1), fontsize=8, handlelength=1)
