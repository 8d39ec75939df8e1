"""The chart of speed against error, for choosing a kernel."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

from matplotlib.axes import Axes
from matplotlib.ticker import FuncFormatter, NullFormatter

from ..text import printable
from .charts import COLOURS

# A logarithmic axis has no place for an error of zero.
LEAST_ERROR = 1e-4


@dataclass(frozen=True)
class Choice:
    label: str
    error: float
    rates: tuple[tuple[float, float], tuple[float, float]]
    """The intervals of decode and of prefill."""
    unbeaten: bool
    recommended: bool


@dataclass(frozen=True)
class TradeoffChart:
    choices: Sequence[Choice]
    title: str = "Speed against error"
    height: float = 5

    def draw(self, left: Axes, right: Axes) -> None:
        for place, (axes, phase) in enumerate(((left, "Decode"), (right, "Prefill"))):
            for number, choice in enumerate(self.choices, 1):
                (low, high), error = choice.rates[place], 100 * max(choice.error, LEAST_ERROR)
                rate = math.sqrt(low * high)
                colour = COLOURS[5] if choice.recommended else COLOURS[0] if choice.unbeaten else "#999999"
                label = printable(f"{number}: {choice.label}") if choice.unbeaten or choice.recommended else None
                marker = "*" if choice.recommended else "o"
                axes.errorbar(error, rate, [[rate - low], [high - rate]], marker=marker, color=colour, label=label)
                axes.annotate(str(number), (error, rate), (5, 0), textcoords="offset points", va="center", color=colour)
            axes.set(title=phase, xscale="log", xlabel="error of format and kernel", ylabel="tokens/s, experts only")
            axes.set_ylim(bottom=0)
            axes.xaxis.set(
                major_formatter=FuncFormatter(lambda value, _: f"{value:g}%"), minor_formatter=NullFormatter()
            )
        right.legend(loc="upper left", bbox_to_anchor=(1, 1), title="Unbeaten; numbers count the table's rows")
