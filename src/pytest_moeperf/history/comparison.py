"""Comparing a base with a new side, case by case."""

import math
import statistics
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field, replace
from typing import TypeVar

from ..arithmetic import FLOATS, read_arithmetic
from ..errors import BadInput
from ..row import Row
from ..text import grouped
from .evidence import Conclusion, change_within, from_pairs
from .losses import runs_with, why_lost
from .provenance import Machine, differences
from .runs import Result, Run, repeated_names, told_apart
from .separate import Repeats, from_separate_runs

# Inputs are the same bytes on both sides, so errors differ only where the arithmetic does.
ACCURACY_FACTOR, ACCURACY_FLOOR = 1.1, 1e-6
WEAK_EVIDENCE = (
    "Separate runs are weak evidence, because a shared machine changes speed between them. "
    "`moeperf ab` and `moeperf history` time the builds together, and resolve a few per cent."
)


@dataclass(frozen=True)
class Compared:
    """One case. Its fields are the keys of the JSON and the columns of the CSV."""

    case: str
    verdict: Conclusion
    ratio: float | None = None
    low: float | None = None
    high: float | None = None
    base_seconds: float | None = None
    new_seconds: float | None = None
    base_error: float | None = None
    new_error: float | None = None
    base_runs: int = 0
    new_runs: int = 0
    note: str = ""
    paired: bool = False
    """The sides took turns. The counts of runs are then counts of heats."""
    base_arithmetic: str | None = None
    new_arithmetic: str | None = None
    coarser: bool = False
    """The new side declares more rounding, and so is allowed a larger error."""

    @property
    def accuracy(self) -> str:
        if self.base_error is not None and self.new_error is not None:
            if self.new_error > self.base_error * ACCURACY_FACTOR + ACCURACY_FLOOR:
                return "less accurate"
            if self.base_error > self.new_error * ACCURACY_FACTOR + ACCURACY_FLOOR:
                return "more accurate"
        return ""


ComparedT = TypeVar("ComparedT", bound=Compared)


@dataclass(frozen=True)
class Unmatched:
    case: str
    reason: str
    lost: bool = False
    """The base has the case, and the user did not leave it out of the new side."""


@dataclass
class Comparison:
    base: str
    new: str
    threshold: float
    cases: list[Compared] = field(default_factory=list)
    unmatched: list[Unmatched] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    broken: bool = False
    """A test or the saving failed for a reason other than the kernel."""
    allow_lost: bool = False

    @property
    def exit_code(self) -> int:
        if any(case.verdict in (Conclusion.SLOWER, Conclusion.WRONG) for case in self.cases):
            return 1
        if not self.allow_lost and any(each.lost for each in self.unmatched):
            return 1
        return 0 if self.cases and not self.broken else 2


def results_by_key(runs: Iterable[Run]) -> dict[tuple[str, str], list[Result]]:
    """Each case's results, from the runs that had the same build of its kernel as the latest."""
    found = grouped((each for run in sorted(runs, key=lambda run: run.saved) for each in run.results), lambda r: r.key)
    return {key: [each for each in group if each.row.build == group[-1].row.build] for key, group in found.items()}


def compare_results(
    base: Sequence[Result], new: Sequence[Result], threshold: float, repeats: Repeats | None = None
) -> Compared:
    """Results that were measured together are compared heat by heat, and the others are then left out."""
    remarks = differences(base[-1].row.build, new[-1].row.build)
    if pairs := measured_together(base, new):
        before, after = [row for _, row, _ in pairs], [row for _, _, row in pairs]
        heats = [
            [offset for (key, _, _), row in zip(pairs, side, strict=True) for offset in row.offsets(key)]
            for side in (before, after)
        ]
        change, counts = from_pairs(heats[0], heats[1], threshold, before[0].paired_risk or 0), [*map(len, heats)]
        remarks += ["other programs took cores from the kernel"] if any(row.was_starved for row in after) else []
    else:
        before, after = ([result.row for result in side] for side in (base, new))
        change, about_machine = from_separate_runs(base, new, threshold, repeats or Repeats())
        remarks, counts = remarks + about_machine, [len(base), len(new)]
    if coarser := _is_coarser(before[-1], after[-1]):
        remarks.append(f"its declared arithmetic became coarser: {before[-1].arithmetic} -> {after[-1].arithmetic}")
    if moved := [name for name in after[-1].left_out or () if name not in (before[-1].left_out or ())]:
        remarks.append(f"only the new side's time is known to leave out preparing {', '.join(moved)}")
    return Compared(
        new[-1].name,
        change.conclusion,
        change.ratio,
        change.low,
        change.high,
        base_seconds=statistics.median(row.whole_seconds for row in before),
        new_seconds=statistics.median(row.whole_seconds for row in after),
        base_error=before[-1].rel_error,
        new_error=after[-1].rel_error,
        base_runs=counts[0],
        new_runs=counts[1],
        note="; ".join([*remarks, f"times are projected, x{after[0].scale}"] if after[0].projected else remarks),
        paired=bool(pairs),
        base_arithmetic=before[-1].arithmetic,
        new_arithmetic=after[-1].arithmetic,
        coarser=coarser,
    )


def _is_coarser(base: Row, new: Row) -> bool:
    before, after = read_arithmetic(base.arithmetic), read_arithmetic(new.arithmetic)
    if before == after or not (before and after):
        return False
    # A saved run may hold a format that is not installed here, so the name has to tell.
    return after.is_coarser_than(before, next((name for name in FLOATS if new.format.endswith(name)), "bf16"))


def across(steps: Sequence[Compared], ends: ComparedT, threshold: float) -> ComparedT:
    """The first build against the last. If only neighbours took turns, their steps are multiplied."""
    if ends.paired or not all(step.paired for step in steps):
        return ends
    estimate = sum(math.log(step.ratio or 1) for step in steps)
    margin = math.hypot(*(math.log((step.high or 1) / (step.ratio or 1)) for step in steps))
    change = change_within(estimate, estimate - margin, estimate + margin, threshold)
    return replace(ends, verdict=change.conclusion, ratio=change.ratio, low=change.low, high=change.high, note="")


def measured_together(base: Sequence[Result], new: Sequence[Result]) -> list[tuple[str, Row, Row]]:
    """The rows that were measured together, each pair with the id that it shares."""
    earlier = {key: each.row for each in base for key in each.row.paired or {} if each.row.paired_risk}
    shared = ((key, earlier[key], each.row) for each in new for key in each.row.paired or {} if key in earlier)
    return [
        (key, first, second) for key, first, second in shared if len(first.offsets(key)) == len(second.offsets(key)) > 0
    ]


def check_hardware(runs: Sequence[Run], machine: Machine, override: str | None) -> list[str]:
    """The differences from `machine`. They are refused, naming the `override` option, unless that is None."""
    found = list(dict.fromkeys(line for run in runs for line in differences(run.machine, machine)))
    if found and override:
        raise BadInput(
            "\n  ".join([f"the runs are from different hardware ({override} compares them anyway):", *found])
        )
    return found


def compare_runs(
    base: Sequence[Run], new: Sequence[Run], threshold: float, override: str | None, others: Iterable[Run] = ()
) -> Comparison:
    """The `others` are further runs, from which the machine's noise is learnt."""
    result = Comparison(_side_name(base), _side_name(new), threshold)
    if shared := {run.path.resolve() for run in base} & {run.path.resolve() for run in new}:
        result.notes.append(f"{min(shared).name} is on both sides.")
    if hardware := check_hardware([*base, *new], new[-1].machine, override):
        result.notes.append(f"The hardware differs: {'; '.join(hardware)}.")
    result.notes += [f"Run {run.label} is incomplete." for run in (*base, *new) if not run.status.complete]

    repeated, others = repeated_names([*base, *new]), [run for run in others if run.machine == new[-1].machine]
    base, new, others = (told_apart(runs, repeated) for runs in (base, new, others))
    repeats = Repeats([*others, *base, *new])
    before, after = results_by_key(base), results_by_key(new)
    base_failed, new_failed = map(_failures, (base, new))
    result.cases += [Compared(name, Conclusion.WRONG, note=message) for name, message in new_failed.items()]
    only_base = {key[0]: results for key, results in before.items() if key not in after and key[0] not in new_failed}

    def missing(name: str, reason: str, other: bool) -> Unmatched:
        had = [run for run in runs_with(base, only_base.pop(name)) if not other or run.machine == new[-1].machine]
        causes = (why_lost(name, had, run.status.selection, run.status.complete, other) for run in reversed(new))
        cause = next(filter(None, causes), None)
        return Unmatched(name, f"{reason}; {cause}" if cause else reason, lost=bool(cause))

    for (name, workload), results in after.items():
        if (name, workload) in before:
            if name not in new_failed:
                result.cases.append(compare_results(before[name, workload], results, threshold, repeats))
        elif name in only_base and not any(key[0] == name and key in before for key in after):
            result.unmatched.append(missing(name, workload_difference(only_base[name][-1].row, results[-1].row), True))
        else:
            reason = "it was wrong in the base" if name in base_failed else "only in the new side"
            result.unmatched.append(Unmatched(name, reason))
    compared = {name for name, _ in after}
    result.unmatched += [
        Unmatched(name, "only in the base") if name in compared else missing(name, "only in the base", False)
        for name in list(only_base)
    ]
    result.notes += [
        f"{each.name} failed in run {run.label}, and passed in a later one."
        for run in new
        for each in run.status.failed
        if each.name not in new_failed
    ]
    if any(case.ratio and not case.paired for case in result.cases):
        result.notes.append(WEAK_EVIDENCE)
    return result


def workload_difference(base: Row, new: Row) -> str:
    return f"the workload differs: {'; '.join(differences(base.conditions(), new.conditions())) or 'its fingerprint'}"


def _failures(runs: Sequence[Run]) -> dict[str, str]:
    """The latest run that reached a case decides."""
    failures: dict[str, str] = {}
    for run in sorted(runs, key=lambda run: run.saved):
        passed = {each.name for each in run.results}
        failures = {name: message for name, message in failures.items() if name not in passed}
        failures |= {each.name: f"in run {run.label}, {each.message}" for each in run.status.failed}
    return failures


def _side_name(runs: Sequence[Run]) -> str:
    commit = runs[-1].commit
    origin = f"{commit.id[:8]}{'+' if commit.dirty else ''} " if commit.time else ""
    labels = f"{'run' if len(runs) == 1 else 'runs'} {', '.join(run.label for run in runs)}"
    return f"{labels} ({about})" if (about := f"{origin}{commit.message or ''}".strip()) else labels
