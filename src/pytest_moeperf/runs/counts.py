"""Comparing the counts of two builds on the emulated GPU. They are exact, so there is no interval and no threshold."""

from collections.abc import Iterable
from dataclasses import replace
from itertools import zip_longest

from ..core.counts import CallCounts, Counted, Figures
from ..core.outcome import Outcome
from .compared import Compared, ComparedT, error_grew


def compare_counts(name: str, base: Counted, new: Counted) -> list[Compared]:
    """One case for each autotune config. Their verdict is only that both builds are correct."""
    compared = []
    for number, (before, after) in enumerate(zip_longest(base.calls, new.calls), 1):
        case = Compared(
            config_name(name, number),
            Outcome.CORRECT,
            base_error=base.rel_error,
            new_error=new.rel_error,
            note="; ".join(_remarks(new, before, after)),
            base_arithmetic=base.arithmetic,
            new_arithmetic=new.arithmetic,
            less_accurate=number == 1 and base.kernel == new.kernel and error_grew(base.rel_error, new.rel_error),
            op=new.op,
            model=new.model,
            kernel=new.kernel,
            format=new.format,
            tokens=new.tokens,
            base_counts=base.figures(before) if before else None,
            new_counts=new.figures(after) if after else None,
            base_counts_by_kernel=_by_kernel(before),
            new_counts_by_kernel=_by_kernel(after),
        )
        compared.append(on_the_emulator(case, new.gpu))
    return compared


def on_the_emulator(case: ComparedT, gpu: str) -> ComparedT:
    return replace(case, device=f"{gpu} (emulated)", emulated=True)


def config_name(case: str, number: int) -> str:
    """The first config has the case's own name, so that a kernel which gains an autotuner is still compared."""
    return f"{case}, config {number}" if number > 1 else case


def _by_kernel(call: CallCounts | None) -> dict[str, Figures] | None:
    return {name: counts.figures() for name, counts in call.kernels.items()} if call else None


def _remarks(new: Counted, before: CallCounts | None, after: CallCounts | None) -> Iterable[str]:
    if new.reduction:
        yield f"the layer is reduced to {new.reduction}"
    if not (before and after):
        yield f"only the {'baseline' if before else 'candidate'} has this config"
    elif before.config != after.config:
        yield f"its config changed from {before.config or 'none'} to {after.config or 'none'}"
    if after and not after.kernels:
        yield "the candidate launched no kernel of its own, and torch's operators have no counts"
