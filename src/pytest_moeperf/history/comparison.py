"""Two sides, case by case."""

import statistics
from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import asdict, dataclass, field
from typing import Any

from ..errors import BadInput
from .evidence import from_separate_runs
from .provenance import differences
from .runs import WORKLOAD_FIELDS, Row, Run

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
    verdict: str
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

    @property
    def exit_code(self) -> int:
        if any(case.verdict in ("slower", "wrong") for case in self.cases):
            return 1
        return 0 if self.cases else 2


def rows_by_key(runs: Iterable[Run]) -> dict[tuple[str, str], list[Row]]:
    """Each case's rows, from the runs that had the same build of its kernel as the latest."""
    found = defaultdict(list)
    for run in sorted(runs, key=lambda run: run.saved):
        for row in run.rows:
            found[row.key].append(row)
    return {
        key: [row for row in rows if build_of(row.facts) == build_of(rows[-1].facts)] for key, rows in found.items()
    }


def compare_rows(base: Sequence[Row], new: Sequence[Row], threshold: float) -> Compared:
    base_times, new_times = ([row.median for row in side] for side in (base, new))
    return Compared(
        case=new[-1].name,
        **asdict(from_separate_runs(base_times, new_times, threshold)),
        base_seconds=statistics.median(base_times),
        new_seconds=statistics.median(new_times),
        base_error=base[-1].facts["rel_error"],
        new_error=new[-1].facts["rel_error"],
        base_runs=len(base),
        new_runs=len(new),
        note="; ".join(differences(build_of(base[-1].facts), build_of(new[-1].facts))),
    )


def check_hardware(runs: Sequence[Run], machine: dict[str, object], override: str | None) -> list[str]:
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

    base_rows, new_rows = rows_by_key(base), rows_by_key(new)
    base_failed, new_failed = map(_failures, (base, new))
    result.cases += [Compared(name, "wrong", note=message) for name, message in new_failed.items()]
    result.cases += [
        compare_rows(base_rows[key], rows, threshold)
        for key, rows in new_rows.items()
        if key in base_rows and key[0] not in new_failed
    ]
    only_base = {key[0]: rows[-1] for key, rows in base_rows.items() if key not in new_rows}
    for key, rows in new_rows.items():
        if key not in base_rows:
            reason = "it was wrong in the base" if key[0] in base_failed else "only in the new side"
            other = only_base.pop(key[0], None)
            result.unmatched.append(Unmatched(key[0], workload_difference(other, rows[-1]) if other else reason))
    result.unmatched += [Unmatched(name, "only in the base") for name in only_base if name not in new_failed]
    return result


def workload_difference(base: Row, new: Row) -> str:
    first, second = ({name: row.facts.get(name) for name in WORKLOAD_FIELDS} for row in (base, new))
    return f"the workload differs: {'; '.join(differences(first, second)) or 'its fingerprint'}"


def build_of(facts: dict[str, Any]) -> dict[str, str]:
    return {"version": facts["kernel_version"], "isa": facts["isa"]}


def _failures(runs: Sequence[Run]) -> dict[str, str]:
    """One failure is enough, since a race does not show in every run."""
    return {each.name: f"in run {run.label}, {each.message}" for run in runs for each in run.status.failed}


def _side_name(runs: Sequence[Run]) -> str:
    commit = runs[-1].commit
    origin = f"{commit.id[:8]}{'+' * commit.dirty} " if commit.time else ""
    about = f"{origin}{commit.message or ''}".strip()
    return f"run{'s' * (len(runs) > 1)} {', '.join(run.label for run in runs)}" + f" ({about})" * bool(about)
