"""Comparing a base with a new side, case by case."""

import statistics
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field

from ..errors import BadInput
from ..row import Row
from ..text import grouped
from .evidence import Change, Conclusion, from_separate_runs
from .provenance import Machine, differences
from .runs import Result, Run, repeated_names, told_apart

# Inputs are the same bytes on both sides, so errors differ only where the arithmetic does.
ACCURACY_FACTOR, ACCURACY_FLOOR = 1.1, 1e-6
WEAK_EVIDENCE = (
    "Separate runs are weak evidence: on a shared machine, identical code often differs by 10% or more. "
    "Repeated runs of each commit narrow the interval; `moeperf ab` gives a verdict to trust."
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

    @property
    def accuracy(self) -> str:
        if self.base_error is not None and self.new_error is not None:
            if self.new_error > self.base_error * ACCURACY_FACTOR + ACCURACY_FLOOR:
                return "less accurate"
            if self.base_error > self.new_error * ACCURACY_FACTOR + ACCURACY_FLOOR:
                return "more accurate"
        return ""


@dataclass(frozen=True)
class Unmatched:
    case: str
    reason: str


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

    @property
    def exit_code(self) -> int:
        if any(case.verdict in (Conclusion.SLOWER, Conclusion.WRONG) for case in self.cases):
            return 1
        return 0 if self.cases and not self.broken else 2


def results_by_key(runs: Iterable[Run]) -> dict[tuple[str, str], list[Result]]:
    """Each case's results, from the runs that had the same build of its kernel as the latest."""
    found = grouped((each for run in sorted(runs, key=lambda run: run.saved) for each in run.results), lambda r: r.key)
    return {key: [each for each in group if each.row.build == group[-1].row.build] for key, group in found.items()}


def compare_results(base: Sequence[Result], new: Sequence[Result], threshold: float) -> Compared:
    base_rows, new_rows = ([result.row for result in side] for side in (base, new))
    change = from_separate_runs([row.seconds for row in base_rows], [row.seconds for row in new_rows], threshold)
    return compared(new[-1].name, change, base_rows, new_rows)


def compared(name: str, change: Change, base: Sequence[Row], new: Sequence[Row]) -> Compared:
    return Compared(
        name,
        change.conclusion,
        change.ratio,
        change.low,
        change.high,
        base_seconds=statistics.median(row.seconds for row in base),
        new_seconds=statistics.median(row.seconds for row in new),
        base_error=base[-1].rel_error,
        new_error=new[-1].rel_error,
        base_runs=len(base),
        new_runs=len(new),
        note="; ".join(differences(base[-1].build, new[-1].build)),
    )


def check_hardware(runs: Sequence[Run], machine: Machine, override: str | None) -> list[str]:
    """The differences from `machine`. They are refused, naming the `override` option, unless that is None."""
    found = list(dict.fromkeys(line for run in runs for line in differences(run.machine, machine)))
    if found and override:
        raise BadInput(
            "\n  ".join([f"the runs are from different hardware ({override} compares them anyway):", *found])
        )
    return found


def compare_runs(base: Sequence[Run], new: Sequence[Run], threshold: float, override: str | None) -> Comparison:
    result = Comparison(_side_name(base), _side_name(new), threshold)
    if shared := {run.path.resolve() for run in base} & {run.path.resolve() for run in new}:
        result.notes.append(f"{min(shared).name} is on both sides.")
    if hardware := check_hardware([*base, *new], new[-1].machine, override):
        result.notes.append(f"The hardware differs: {'; '.join(hardware)}.")
    result.notes += [f"Run {run.label} is incomplete." for run in (*base, *new) if not run.status.complete]
    result.notes.append(WEAK_EVIDENCE)

    base, new = (told_apart(side, repeated_names([*base, *new])) for side in (base, new))
    before, after = results_by_key(base), results_by_key(new)
    base_failed, new_failed = map(_failures, (base, new))
    result.cases += [Compared(name, Conclusion.WRONG, note=message) for name, message in new_failed.items()]
    only_base = {key[0]: results[-1].row for key, results in before.items() if key not in after}
    for (name, workload), results in after.items():
        if (name, workload) not in before:
            reason = "it was wrong in the base" if name in base_failed else "only in the new side"
            other = only_base.pop(name, None)
            result.unmatched.append(Unmatched(name, workload_difference(other, results[-1].row) if other else reason))
        elif name not in new_failed:
            result.cases.append(compare_results(before[name, workload], results, threshold))
    result.unmatched += [Unmatched(name, "only in the base") for name in only_base if name not in new_failed]
    return result


def workload_difference(base: Row, new: Row) -> str:
    return f"the workload differs: {'; '.join(differences(base.conditions(), new.conditions())) or 'its fingerprint'}"


def _failures(runs: Sequence[Run]) -> dict[str, str]:
    """One failure is enough, since a race does not show in every run."""
    return {each.name: f"in run {run.label}, {each.message}" for run in runs for each in run.status.failed}


def _side_name(runs: Sequence[Run]) -> str:
    commit = runs[-1].commit
    origin = f"{commit.id[:8]}{'+' if commit.dirty else ''} " if commit.time else ""
    labels = f"{'run' if len(runs) == 1 else 'runs'} {', '.join(run.label for run in runs)}"
    return f"{labels} ({about})" if (about := f"{origin}{commit.message or ''}".strip()) else labels
