"""What `moeperf compare` would say of each two neighbours in a report. The words all come from its own code."""

from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from itertools import pairwise

from ..core.outcome import Outcome
from ..core.text import counted, grouped, printable
from ..runs.comparison import WEAK_EVIDENCE, check_hardware, compare_runs
from ..runs.findings import objections, stopped_in
from ..runs.saved import Run
from ..runs.timeline import Point, Step, machine_of
from ..stats.intervals import is_inconclusive
from .advice import without_advice
from .comparison import cells, remark, verdict_text

INCONCLUSIVE = "inconclusive, and a large slowdown is not ruled out"
# Without calibration every step is inconclusive, and a line for each would bury the other notes.
MOST_UNDECIDED = 3


def summary(step: Step) -> str:
    """A line of the table of changes, for a picture."""
    change = step.compared
    if change.ratio is None:
        return f"{change.case} is {verdict_text(change.verdict)} ({step.suspects}): {change.note}"
    _, _, _, ratio, interval, *_, verdicts = cells(change)
    return f"{step.suspects}: {verdicts}, {ratio} times as long ({interval})"


def notes_on_case(steps: Sequence[Step], threshold: float) -> list[str]:
    """The remarks, and then the steps that come nearest to a large slowdown without a verdict."""
    with_remark = grouped((step for step in reversed(steps) if remark(step.compared)), lambda s: remark(s.compared))
    notes = [f"{_spans([step.span for step in same], len(steps))}: {note}" for note, same in with_remark.items()]
    undecided = [step for step in steps if _is_undecided(step, threshold)]
    undecided.sort(key=lambda step: -(step.compared.ratio or 1))
    for step in undecided[:MOST_UNDECIDED]:
        doubts = objections([replace(step.compared, case="it")], threshold)
        notes += [f"{step.span}: {without_advice(doubt.message)}" for doubt in doubts]
    if len(undecided) > MOST_UNDECIDED:
        notes.append(f"{counted(len(undecided) - MOST_UNDECIDED, 'more step')}: {INCONCLUSIVE}")
    return [*map(printable, notes)]


def notes_on_steps(steps_by_case: Iterable[Sequence[Step]], threshold: float) -> list[str]:
    """The same for the top of the page, with the cases counted."""
    steps = sorted((step for own in steps_by_case for step in own), key=lambda step: -step.after.index)
    by_span = grouped(steps, lambda step: step.span)
    said = []
    for span, cases in by_span.items():
        counts = Counter(note for step in cases for note in remark(step.compared).split("; ") if note)
        counts[INCONCLUSIVE] = sum(_is_undecided(step, threshold) for step in cases)
        said += [(f"{note} ({counted(count, 'case')})", span) for note, count in counts.items() if count]
    by_note = grouped(said, lambda pair: pair[0])
    return [printable(f"{_spans([span for _, span in same], len(by_span))}: {note}") for note, same in by_note.items()]


def notes_on_runs(points: Sequence[Point], keyword: str, threshold: float) -> list[str]:
    """Lost, fixed and unmatched cases, incomplete runs, other hardware, and how good the evidence is."""
    runs = [run for point in points for run in point.runs]
    notes = []
    if hardware := check_hardware(runs, runs[-1].machine, None):
        notes.append(f"The hardware differs, so each machine has its own charts: {'; '.join(hardware)}.")
    for machine in dict.fromkeys(map(machine_of, runs)):
        own = {point: [run for run in point.runs if machine_of(run) == machine] for point in points}
        for before, after in reversed([*pairwise(point for point in points if own[point])]):
            notes += _compared(own[before], own[after], f"{before.label} → {after.label}", keyword, threshold)
    notes += [f"In run {run.label}, {stop.message}" for run in runs for stop in stopped_in(run.status)]
    # This holds for all the steps, and so comes last.
    notes.sort(key=lambda note: note is WEAK_EVIDENCE)
    return [printable(note).replace("`", "") for note in dict.fromkeys(notes)]


def _compared(base: Sequence[Run], new: Sequence[Run], span: str, keyword: str, threshold: float) -> Iterator[str]:
    comparison = compare_runs(base, new, threshold, None)
    untimed = [(gap.case, str(gap).removeprefix(f"{gap.case}: ")) for gap in comparison.unmatched]
    untimed += [(case.case, f"fixed, {case.note}") for case in comparison.cases if case.verdict is Outcome.FIXED]
    chosen = ((case, reason) for case, reason in untimed if keyword in case)
    for reason, same in grouped(chosen, lambda pair: pair[1]).items():
        yield f"{span}: {reason}: {', '.join(case for case, _ in same)}"
    yield from comparison.notes


def _is_undecided(step: Step, threshold: float) -> bool:
    return is_inconclusive(step.compared.verdict, step.compared.high, threshold)


def _spans(spans: Sequence[str], of: int) -> str:
    return "every step" if len(spans) == of > 1 else ", ".join(spans)
