"""Saved runs, arranged as each case's results commit by commit."""

import statistics
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from itertools import pairwise

import numpy as np

from .comparison import Compared, compare_rows
from .evidence import THRESHOLD
from .git import positions
from .runs import Row, Run
from .tables import printable


@dataclass(eq=False)
class Point:
    """The clean runs of one commit, or a single run of anything else."""

    label: str
    message: str
    runs: list[Run]
    index: int = 0


@dataclass(eq=False)
class Series:
    """One case, with one workload, on one machine."""

    title: str
    machine: str
    rows: dict[Point, list[Row]] = field(default_factory=dict)

    @property
    def latest(self) -> Row:
        return next(reversed(self.rows.values()))[-1]

    def median(self, point: Point) -> float:
        return statistics.median(row.median for row in self.rows[point])

    def samples(self, point: Point) -> np.ndarray:
        return np.concatenate([row.samples for row in self.rows[point]])


@dataclass(frozen=True)
class Step:
    series: Series | None
    before: Point | None
    after: Point
    compared: Compared


def points_of(runs: Sequence[Run]) -> list[Point]:
    """In the order of git's history if it has every commit, or else of their dates."""
    grouped = defaultdict(list)
    for run in sorted(runs, key=lambda run: run.saved):
        grouped[run.commit.id if run.commit.time and not run.commit.dirty else run.path].append(run)
    commits = {run.commit.id for run in runs if run.commit.time}
    order = positions(commits)
    known = commits <= order.keys() and all(run.commit.time for run in runs)

    def place(group: list[Run]) -> tuple[object, ...]:
        commit, saved = group[0].commit, group[0].saved
        return 0 if known else commit.time or saved, order.get(commit.id, 0), commit.dirty, saved

    return [
        Point(_label(group[0]), printable(group[0].commit.message or ""), group, index)
        for index, group in enumerate(sorted(grouped.values(), key=place))
    ]


def series_of(points: Sequence[Point], keyword: str) -> list[Series]:
    found: dict[tuple[str, ...], Series] = {}
    for point in points:
        for run in point.runs:
            machine = printable(", ".join(f"{key} {value}" for key, value in run.machine.items() if value))
            for row in (row for row in run.rows if keyword in row.name):
                if (*row.key, machine) not in found:
                    found[*row.key, machine] = Series(printable(row.name), machine)
                found[*row.key, machine].rows.setdefault(point, []).append(row)
    machines = list(dict.fromkeys(series.machine for series in found.values()))
    workloads = Counter((series.title, series.machine) for series in found.values())
    for series in found.values():
        series.title += f", workload {series.latest.key[1]}" * (workloads[series.title, series.machine] > 1)
        series.title += f", machine {machines.index(series.machine) + 1}" * (len(machines) > 1)
    return sorted(
        found.values(),
        key=lambda s: (s.latest.facts["op"], s.latest.facts["kernel"], s.latest.facts.get("tokens", 0), s.title),
    )


def changes(points: Sequence[Point], all_series: Sequence[Series], keyword: str) -> list[Step]:
    """What went wrong or changed from each commit to the next, the latest first."""
    steps = [
        Step(None, None, point, Compared(printable(failure.name), "wrong", note=printable(failure.message)))
        for point in points
        for failure in dict.fromkeys(failure for run in point.runs for failure in run.status.failed)
        if keyword in failure.name
    ]
    steps += [step for series in all_series for step in _steps(series)]
    return sorted(steps, key=lambda step: (-step.after.index, -(step.compared.ratio or np.inf)))


def _steps(series: Series) -> Iterator[Step]:
    points = list(series.rows)
    # A slow drift shows only between the ends.
    for pairs in (list(pairwise(points)), [(points[0], points[-1])]):
        steps = [Step(series, a, b, compare_rows(series.rows[a], series.rows[b], THRESHOLD)) for a, b in pairs]
        if notable := [s for s in steps if s.compared.verdict in ("slower", "faster") or s.compared.accuracy]:
            yield from notable
            return


def _label(run: Run) -> str:
    if not run.commit.time:
        return printable(f"run {run.label}")
    return printable(f"{run.commit.id[:7]}+{run.label}" if run.commit.dirty else run.commit.id[:7])
