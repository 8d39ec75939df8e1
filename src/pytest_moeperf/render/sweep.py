"""What the accuracy sweep says of two builds: the cases that are not simply correct, and a count of all."""

from collections.abc import Callable, Iterator, Sequence

from tabulate import tabulate

from ..core.outcome import Outcome
from ..core.text import counted, grouped
from ..core.units import show_error
from ..runs.compared import Compared
from ..runs.comparison import SweepTally

HEADERS = ("baseline error", "candidate error", "verdict")
WORDS = {
    Outcome.FIXED: "fixed",
    Outcome.WRONG: "newly broken",
    Outcome.LESS_ACCURATE: "less accurate",
    Outcome.LOST: "lost",
    Outcome.BROKEN_ON_BOTH: "broken on both",
    Outcome.SAME: "now tolerated",
    Outcome.REFUSED: "now refused",
    Outcome.CORRECT: "still correct",
}
ALWAYS_COUNTED = (Outcome.FIXED, Outcome.WRONG)
# One bug can break hundreds of cases. The JSON and the CSV have them all.
MOST_LISTED = 8


def _listed(cases: Sequence[Compared]) -> Iterator[tuple[Outcome, list[Compared], int]]:
    """For each verdict, the cases that get a row, and how many more there are."""
    by_verdict = grouped(cases, lambda case: case.verdict)
    for verdict in sorted(by_verdict, key=list(Outcome).index):
        yield verdict, by_verdict[verdict][:MOST_LISTED], len(by_verdict[verdict][MOST_LISTED:])


def sweep_table(
    cases: Sequence[Compared], escape: Callable[[str], str], style: str = "simple", heading: str = "accuracy test"
) -> str:
    rows = []
    for verdict, listed, more in _listed(cases):
        for case in listed:
            errors = ["-" if error is None else show_error(error) for error in (case.base_error, case.new_error)]
            rows.append([escape(case.case), *errors, WORDS[verdict]])
        if more:
            rows.append([f"and {more} more", "", "", WORDS[verdict]])
    return tabulate(
        rows, (heading, *HEADERS), style, colalign=("left", "right", "right", "left"), disable_numparse=True
    )


def sweep_remarks(cases: Sequence[Compared]) -> Iterator[str]:
    """The first case of each verdict is told in full, unless its errors say enough."""
    for verdict, (case, *_), _ in _listed(cases):
        failed_error = case.base_error if verdict is Outcome.FIXED else case.new_error
        if verdict not in (Outcome.FIXED, Outcome.BROKEN_ON_BOTH) or failed_error is None:
            yield f"{case.case}: {case.note}"


def tally_text(tally: SweepTally) -> str:
    shown = [verdict for verdict in WORDS if verdict in tally.counts or verdict in ALWAYS_COUNTED]
    counts = ", ".join(f"{tally.counts.get(verdict, 0)} {WORDS[verdict]}" for verdict in shown)
    tests = counted(sum(tally.counts.values()), f"{tally.op} test")
    return f"The {tally.sweep} accuracy sweep of {tally.kernel}, {tests}: {counts}."
