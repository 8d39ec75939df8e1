"""The chart of speed against error, for choosing a kernel."""

import math
from collections.abc import Mapping
from dataclasses import dataclass

from matplotlib.axes import Axes
from matplotlib.ticker import FuncFormatter, LogLocator, NullFormatter

from ..core.text import printable
from ..runs.candidates import Candidate
from .charts import COLOURS

# A logarithmic axis has no place for an error of zero.
LEAST_ERROR = 1e-4


@dataclass(frozen=True)
class TradeoffChart:
    candidates: Mapping[str, Candidate]
    recommended: Candidate | None
    title: str = "Speed against error"
    height: float = 5

    def draw(self, left: Axes, right: Axes) -> None:
        for axes, phase in ((left, "Decode"), (right, "Prefill")):
            for number, (name, row) in enumerate(self.candidates.items(), 1):
                low, high = (row.decode_interval if axes is left else row.prefill_interval) or (0, 0)
                rate, error, best = math.sqrt(low * high), 100 * max(row.error, LEAST_ERROR), row is self.recommended
                colour = COLOURS[5] if best else COLOURS[0] if row.unbeaten else "#999999"
                label, marker = printable(f"{number}: {name}") if row.unbeaten or best else None, "*" if best else "o"
                interval, layer = [[rate - low], [high - rate]], 3 if best else 2
                axes.errorbar(error, rate, interval, marker=marker, color=colour, label=label, zorder=layer)
                axes.annotate(str(number), (error, rate), (5, 0), textcoords="offset points", va="center", color=colour)
            axes.set(title=phase, xscale="log", xlabel="total error", ylabel="tokens/s, experts only")
            axes.set_ylim(bottom=0)
            axes.xaxis.set(
                major_locator=LogLocator(subs=(1, 2, 5)),
                major_formatter=FuncFormatter(lambda value, _: f"{value:g}%"),
                minor_formatter=NullFormatter(),
            )
        right.legend(loc="upper left", bbox_to_anchor=(1, 1), title="Unbeaten; numbers count the table's rows")
