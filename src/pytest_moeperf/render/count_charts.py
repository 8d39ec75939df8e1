"""The report's charts of counts across commits."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import cycle

import numpy as np
from matplotlib.axes import Axes
from matplotlib.lines import Line2D
from matplotlib.ticker import FuncFormatter

from ..core.counts import Figures
from ..runs.count_timeline import CountSeries
from ..runs.counts import config_name
from .charts import COLOURS, HEIGHT, MARKERS, commit_axis, legend
from .counts import LABELS

WORK = ("launches", "tensor_flops", "bytes_read", "bytes_written", "sectors_read", "global_loads", "warp_instructions")
RELATIVE = (*WORK, "block_threads", "shared_bytes")
# Spills mostly start at 0, so they have no ratio.
OF_A_THREAD = ("registers", "spill_bytes")


@dataclass(frozen=True)
class CountChart:
    title: str
    labels: list[str]
    figures: list[Figures]
    height: float = HEIGHT

    def draw(self, left: Axes, right: Axes) -> None:
        styles, handles = zip(cycle(COLOURS), cycle(MARKERS), strict=False), []
        for name in (*RELATIVE, *OF_A_THREAD):
            values = np.array([figures[name] for figures in self.figures], float)
            if name in RELATIVE and not values.any():
                continue
            axes, shown = (left, values / values[values > 0][0]) if name in RELATIVE else (right, values)
            colour, marker = next(styles)
            # The counts that never change lie on one line, and must not hide the others.
            emphasis = 1 if len(set(values)) > 1 else 0.3
            handles += axes.plot(shown, marker=marker, color=colour, alpha=emphasis, linewidth=1, label=LABELS[name])
        left.set(title="Counts of one call, over their first value", ylim=(0, 1.1 * left.get_ylim()[1]))
        left.yaxis.set_major_formatter(FuncFormatter(lambda value, _: f"{value:g}x"))
        right.set(title="Registers and spill bytes of a thread", ylim=(0, 1.1 * max(right.get_ylim()[1], 10)))
        right.yaxis.set_major_formatter(FuncFormatter(lambda value, _: f"{value:,.0f}"))
        for axes in (left, right):
            commit_axis(axes, self.labels)
        legend(right, handles, _labels(handles), any_starved=False)


def _labels(lines: Sequence[Line2D]) -> list[str]:
    return [str(line.get_label()) for line in lines]


def count_charts(series: CountSeries) -> Iterator[CountChart]:
    """One for each autotune config."""
    for number in range(max(len(counted.calls) for counted in series.counted.values())):
        own = {point: counted for point, counted in series.counted.items() if number < len(counted.calls)}
        figures = [counted.figures(counted.calls[number]) for counted in own.values()]
        reduction = f", reduced to {series.latest.reduction}" if series.latest.reduction else ""
        title = f"{config_name(series.title, number + 1)} (emulated{reduction})"
        yield CountChart(title, [point.label for point in own], figures)
