"""From compared cases to an exit status. `ab`, `history`, `bisect`, `compare` and pytest's gates all come here."""

from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass

from ..core.outcome import Outcome, exit_status, explained
from ..core.text import counted
from ..core.units import show_error
from ..stats.intervals import is_open
from .comparison import Compared
from .losses import Unmatched
from .saved import Status


@dataclass(frozen=True)
class Decision:
    status: int
    notes: list[str]
    """Why it is not green, beyond the cases that are slower or wrong."""
    broken: bool


def objections(cases: Iterable[Compared], threshold: float) -> dict[str, Outcome]:
    """What stands against these cases besides their verdicts."""
    found = {}
    for each in cases:
        if is_open(each.verdict, each.high, threshold):
            remedy = (
                "a longer --time or a quieter machine" if each.paired else "more runs of each side, or `moeperf ab`,"
            )
            found[f"{each.case} may take up to {each.high:.2f} times as long; {remedy} would settle it."] = each.verdict
        if each.less_accurate:
            before, after = (show_error(error or 0) for error in (each.base_error, each.new_error))
            found[f"The error of {each.case} grew from {before} to {after}."] = Outcome.LESS_ACCURATE
    return found


def stopped_in(status: Status) -> dict[str, Outcome]:
    return {
        f"{name} was not judged: {status.selection.benchmarks.get(name)}": Outcome.STOPPED for name in status.stopped
    }


def decide(
    cases: Sequence[Compared],
    unmatched: Iterable[Unmatched],
    problems: Mapping[str, Outcome],
    threshold: float,
    allowed: Collection[Outcome],
) -> Decision:
    found = {**objections(cases, threshold), **problems}
    if lost := sum(each.lost for each in unmatched):
        found[f"The new side lost {counted(lost, 'case')}."] = Outcome.LOST
    # An unclear case is among the objections unless its interval is narrow enough to pass.
    verdicts = (Outcome.RIGHT if each.verdict is Outcome.UNCLEAR else each.verdict for each in cases)
    broken = bool({Outcome.BROKEN, Outcome.STOPPED} & {*problems.values()})
    status, notes = exit_status([*verdicts, *found.values()], allowed), explained(found, allowed)
    if not (status or notes) and (unclear := [each.high or 0 for each in cases if each.verdict is Outcome.UNCLEAR]):
        notes.append(f"That passes: no unclear case takes over {max(unclear):.2f} times as long.")
    return Decision(status, notes, broken)
