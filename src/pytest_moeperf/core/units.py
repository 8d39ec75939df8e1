"""Sizes, times and errors as people write them."""

import math
import re
from collections.abc import Callable

from .errors import BadInput

MIB = 1 << 20
GIB = 1 << 30
# Intervals are symmetric in the logarithm. Beyond this, a ± would misstate the lower end, or put it below zero.
WIDE_INTERVAL = 0.2
# Three quantities are errors, and they differ tenfold. Every table calls them by these names.
KERNEL_ERROR, QUANTIZATION_ERROR, TOTAL_ERROR = "kernel error", "quant. error", "total error"
ERROR_MEANINGS = {
    KERNEL_ERROR: "relative error against a float64 reference on the same quantized weights",
    QUANTIZATION_ERROR: "relative error of the output from quantizing the original weights alone",
    TOTAL_ERROR: "that of the kernel and quantization together",
}


def parse_size(text: str) -> int:
    match = re.fullmatch(r"(\d{1,15}(?:\.\d+)?) *([kmgt])(i?b|i)?", text.strip().lower())
    if not match or float(match[1]) == 0:
        raise BadInput(f"{text!r} is not a size; write it like 8GiB, 512MiB or 3.5GB")
    base = 1000 if match[3] == "b" else 1024
    return int(float(match[1]) * base ** ("kmgt".index(match[2]) + 1))


def parse_seconds(text: str) -> float:
    try:
        seconds = float(text.removesuffix("s"))
    except ValueError:
        seconds = math.nan
    if not 0 < seconds <= 1e6:
        raise BadInput(f"it must be a number of seconds above 0 and up to a million, not {text!r}")
    return seconds


def parse_percent(text: str) -> float:
    try:
        value = float(text.strip().removesuffix("%")) / 100 if "%" in text else math.nan
    except ValueError:
        value = math.nan
    if not 0 <= value <= 10:
        raise BadInput(f"it takes a percentage from 0% to 1000%, such as 3%, not {text!r}")
    return value


def show_size(size: float) -> str:
    return f"{size / GIB:.2f} GiB" if size >= GIB else f"{size / MIB:.{0 if size >= MIB or not size else 2}f} MiB"


def show_rate(per_second: float) -> str:
    return f"{per_second:,.{0 if per_second > 100 else 1}f}"


def show_figure(value: float) -> str:
    """Three digits at least, and no exponent for the thousands that a GPU reaches."""
    return f"{value:,.0f}" if value >= 100 else f"{value:.3g}"


def show_widths(hidden: int, intermediate: int) -> list[str]:
    """A case without weights has widths of 1, which are not shown."""
    return [f"{hidden} x {intermediate}"] if hidden * intermediate > 1 else []


def show_time(seconds: float) -> str:
    if seconds >= 0.9995:
        return f"{seconds:.2f} s"
    return f"{seconds * 1e3:.3g} ms" if seconds >= 0.9995e-3 else f"{seconds * 1e6:.3g} us"


def show_estimate(value: float, high: float, show: Callable[[float], str]) -> str:
    """A value with its interval, of which `high` is the upper end. A wide one is given as a range."""
    if (margin := high / value - 1) > WIDE_INTERVAL:
        return f"{show(value)} ({show(value / (1 + margin))} to {show(high)})"
    return f"{show(value)} ±{math.ceil(100 * margin)}%"


def error_legend(*names: str) -> list[str]:
    return [f"{name}: {ERROR_MEANINGS[name]}" for name in names]


def show_error(fraction: float) -> str:
    if not math.isfinite(fraction):
        return "inf"
    return f"{fraction:.2%}" if fraction >= 5e-4 or fraction == 0 else f"{fraction:.1e}"
