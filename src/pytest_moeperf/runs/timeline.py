"""Saved runs, arranged as each case's results commit by commit."""

import statistics
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from itertools import pairwise

import numpy as np

from ..builds.git import count_between, positions
from ..core.outcome import MOVED, Outcome
from ..core.row import Row
from ..core.text import counted, grouped, printable
from .comparison import Compared, across, compare_results, measured_together
from .saved import Run, SavedResult, repeated_names, told_apart
from .separate import Repeats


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
    results: dict[Point, list[SavedResult]] = field(default_factory=dict)

    @property
    def latest(self) -> Row:
        return next(reversed(self.results.values()))[-1].row

    def median(self, point: Point) -> float:
        return self._levels[point]

    @cached_property
    def _levels(self) -> dict[Point, float]:
        """Where all neighbours were interleaved, their ratios set the levels and keep drift out of the trend."""
        builds = list(self.results.values())
        logs = np.log([statistics.median(result.row.layer_seconds for result in build) for build in builds])
        if len(builds) > 1 and all(measured_together(*pair) for pair in pairwise(builds)):
            chained = np.cumsum(np.log([1, *(compare_results(a, b, 0).ratio or 1 for a, b in pairwise(builds))]))
            logs = chained + np.mean(logs - chained)
        return dict(zip(self.results, np.exp(logs).tolist(), strict=True))

    def samples(self, point: Point) -> np.ndarray:
        return np.concatenate(
            [result.samples * (result.row.layer_seconds / result.row.seconds) for result in self.results[point]]
        )


@dataclass(frozen=True)
class Step:
    series: Series | None
    before: Point | None
    after: Point
    compared: Compared

    @property
    def suspects(self) -> str:
        """Names the commit that the step is due to, or the range if commits in between were not measured."""
        after, commit = self.after, self.after.runs[0].commit
        if self.before is None:
            return f"{after.label} {after.message}"
        between = count_between(self.before.runs[0].commit.id, commit.id) if commit.time else 1
        if between is None:
            return f"{self.before.label} → {after.label} {after.message}, or a commit in between"
        if between + commit.dirty > 1:
            return f"somewhere in {self.before.label}..{after.label}, which has {counted(between, 'commit')}"
        return f"{self.before.label} → {after.label} {after.message}"


def points_of(runs: Sequence[Run]) -> list[Point]:
    """In the order of git's history if it has every commit, or else of their dates."""
    by_commit = defaultdict(list)
    for run in sorted(told_apart(runs, repeated_names(runs)), key=lambda run: run.saved):
        by_commit[run.commit.id if run.commit.time and not run.commit.dirty else run.path].append(run)
    commits = {run.commit.id for run in runs if run.commit.time}
    order = positions(commits)
    known = commits <= order.keys() and all(run.commit.time for run in runs)

    def place(group: list[Run]) -> tuple[object, ...]:
        commit, saved = group[0].commit, group[0].saved
        return 0 if known else commit.time or saved, order.get(commit.id, 0), commit.dirty, saved

    return [
        Point(_label(group[0]), printable(group[0].commit.message or ""), group, index)
        for index, group in enumerate(sorted(by_commit.values(), key=place))
    ]


def series_of(points: Sequence[Point], keyword: str) -> list[Series]:
    by_key: dict[tuple[str, ...], Series] = {}
    for point in points:
        for run in point.runs:
            machine = _machine_of(run)
            for result in (saved for saved in run.results if keyword in saved.name):
                series = by_key.setdefault((*result.key, machine), Series(printable(result.name), machine))
                series.results.setdefault(point, []).append(result)
    machines = list(dict.fromkeys(series.machine for series in by_key.values()))
    workloads = Counter((series.title, series.machine) for series in by_key.values())
    for series in by_key.values():
        if workloads[series.title, series.machine] > 1:
            series.title += f", workload {series.latest.workload}"
        if len(machines) > 1:
            series.title += f", machine {machines.index(series.machine) + 1}"
    return sorted(by_key.values(), key=lambda s: (s.latest.op, s.latest.kernel, s.latest.size, s.title))


def changes(points: Sequence[Point], all_series: Sequence[Series], keyword: str, threshold: float) -> list[Step]:
    """What went wrong or changed from each commit to the next, the latest first."""
    steps = [
        Step(
            None,
            _last_correct(points, point, failure.name),
            point,
            Compared(printable(failure.name), Outcome.WRONG, note=printable(failure.message)),
        )
        for point in points
        for failure in dict.fromkeys(failure for run in point.runs for failure in run.status.failed)
        if keyword in failure.name
    ]
    by_machine = grouped((run for point in points for run in point.runs), _machine_of)
    repeats = {machine: Repeats(runs) for machine, runs in by_machine.items()}
    steps += [step for series in all_series for step in _steps(series, threshold, repeats[series.machine])]
    return sorted(steps, key=lambda step: (-step.after.index, -(step.compared.ratio or np.inf)))


def _last_correct(points: Sequence[Point], point: Point, name: str) -> Point | None:
    earlier = reversed(points[: point.index])
    return next((p for p in earlier if any(result.name == name for run in p.runs for result in run.results)), None)


def _steps(series: Series, threshold: float, repeats: Repeats) -> Iterator[Step]:
    points, results = list(series.results), series.results
    steps = [
        Step(series, a, b, compare_results(results[a], results[b], threshold, repeats)) for a, b in pairwise(points)
    ]
    yield from (step for step in steps if _findings(step.compared))
    if len(points) > 2:
        # A slow drift shows only between the ends. They are left out if some step has already said the same.
        neighbours = [step.compared for step in steps]
        ends = across(
            neighbours, compare_results(results[points[0]], results[points[-1]], threshold, repeats), threshold
        )
        if _findings(ends).difference(*map(_findings, neighbours)):
            yield Step(series, points[0], points[-1], ends)


def _findings(compared: Compared) -> set[str]:
    speed = compared.verdict if compared.verdict in MOVED else ""
    return {speed, compared.accuracy, "coarser" if compared.coarser else ""} - {""}


def _machine_of(run: Run) -> str:
    return printable(", ".join(f"{key} {value}" for key, value in run.machine.items() if value))


def _label(run: Run) -> str:
    if not run.commit.time:
        return printable(f"run {run.label}")
    return printable(f"{run.commit.id[:7]}+{run.label}" if run.commit.dirty else run.commit.id[:7])
