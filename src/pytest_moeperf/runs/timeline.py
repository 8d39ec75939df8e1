"""Saved runs, arranged as each case's results commit by commit."""

import statistics
from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from itertools import pairwise

import numpy as np

from ..builds.git import count_between, positions
from ..core.outcome import MOVED, Outcome
from ..core.row import Row
from ..core.text import counted, grouped, printable
from .compared import Compared
from .comparison import across, compare_results, measured_together
from .saved import Failure, Run, SavedResult, repeated_names, told_apart
from .separate import Repeats


@dataclass(eq=False)
class Point:
    """The clean runs of one commit with the same libraries, or a single run of anything else."""

    label: str
    message: str
    runs: list[Run]
    index: int = 0

    def counted(self, case: str) -> bool:
        return any(counted.name == case for run in self.runs for counted in run.status.counted)


@dataclass(eq=False)
class Series:
    """One case, with one workload, on one machine."""

    title: str
    machine: str
    results: dict[Point, list[SavedResult]] = field(default_factory=dict)

    @property
    def latest(self) -> Row:
        return next(reversed(self.results.values()))[-1].row

    def was_starved(self, point: Point) -> bool:
        return all(result.row.was_starved for result in self.results[point])

    def _drawn(self, point: Point) -> list[SavedResult]:
        """As in a comparison, runs that lost their cores count only if there are no others."""
        return [result for result in self.results[point] if not result.row.was_starved] or self.results[point]

    def median(self, point: Point) -> float:
        return self._levels[point]

    @cached_property
    def _levels(self) -> dict[Point, float]:
        """Where all neighbours were interleaved, their ratios set the levels and keep drift out of the trend."""
        builds = list(self.results.values())
        drawn = map(self._drawn, self.results)
        logs = np.log([statistics.median(result.row.layer_seconds for result in results) for results in drawn])
        if len(builds) > 1 and all(measured_together(*pair) for pair in pairwise(builds)):
            chained = np.cumsum(np.log([1, *(compare_results(a, b, 0).ratio or 1 for a, b in pairwise(builds))]))
            logs = chained + np.mean(logs - chained)
        return dict(zip(self.results, np.exp(logs).tolist(), strict=True))

    def samples(self, point: Point) -> np.ndarray:
        return np.concatenate(
            [result.samples * (result.row.layer_seconds / result.row.seconds) for result in self._drawn(point)]
        )


@dataclass(frozen=True)
class Step:
    series: Series | None
    before: Point | None
    after: Point
    compared: Compared
    other_causes: Sequence[str] = ()
    """What else came between the two, and may explain the step as well as a commit does."""

    @property
    def span(self) -> str:
        return f"{self.before.label} → {self.after.label}" if self.before else self.after.label

    @property
    def suspects(self) -> str:
        """Names the commit that the step is due to, or the range if commits in between were not measured."""
        if self.before is None:
            return f"{self.after.label} or earlier"
        if self.other_causes:
            return f"{self.span}, not attributed to a commit: {', and '.join(self.other_causes)}"
        after, earlier, commit = self.after, self.before.runs[0].commit, self.after.runs[0].commit
        if commit.time and commit.id == earlier.id:
            return f"{self.span}, {'uncommitted changes' if commit.dirty or earlier.dirty else 'the same commit'}"
        between = count_between(earlier.id, commit.id) if commit.time else 1
        if between is None:
            return f"{self.span} {after.message}, or a commit in between"
        if between + commit.dirty > 1:
            return f"somewhere in {self.before.label}..{after.label}, which has {counted(between, 'commit')}"
        if earlier.dirty:
            return f"{self.span} {after.message}, or the uncommitted changes before it"
        return f"{self.span} {after.message}"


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

    points: list[Point] = []
    for group in sorted(by_commit.values(), key=place):
        parts = _by_build(group)
        for part in parts:
            label = f"{_label(part[0])}/{printable(part[0].label)}" if len(parts) > 1 else _label(part[0])
            points.append(Point(label, printable(part[0].commit.message or ""), part, len(points)))
    return points


def _by_build(runs: Sequence[Run]) -> list[list[Run]]:
    """One commit's runs, parted wherever a kernel's library or instruction set changed."""
    parts: list[list[Run]] = [[]]
    builds: dict[object, dict[str, str]] = {}
    for run in runs:
        own: dict[object, dict[str, str]] = {(saved.key, machine_of(run)): saved.row.build for saved in run.results}
        if any(builds.get(key, build) != build for key, build in own.items()):
            parts.append([])
            builds = {}
        parts[-1].append(run)
        builds |= own
    return parts


def series_of(points: Sequence[Point], keyword: str) -> list[Series]:
    by_key: dict[tuple[str, ...], Series] = {}
    for point in points:
        for run in point.runs:
            machine = machine_of(run)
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


def steps_of(points: Sequence[Point], all_series: Sequence[Series], threshold: float) -> dict[Series, list[Step]]:
    """Each case from each of its commits to the next, and from end to end if that shows more."""
    by_machine = grouped((run for point in points for run in point.runs), machine_of)
    repeats = {machine: Repeats(runs) for machine, runs in by_machine.items()}
    return {series: _steps(series, threshold, repeats[series.machine]) for series in all_series}


def changes(points: Sequence[Point], steps: Iterable[Sequence[Step]], keyword: str) -> list[Step]:
    """What went wrong or clearly changed, the latest first."""
    notable = [
        _failed(points, point, failure)
        for point in points
        for failure in dict.fromkeys(failure for run in point.runs for failure in run.status.failed)
        if keyword in failure.name
    ]
    notable += [step for own in steps for step in own if _findings(step.compared)]
    return sorted(notable, key=lambda step: (-step.after.index, -(step.compared.ratio or np.inf)))


def _failed(points: Sequence[Point], point: Point, failure: Failure) -> Step:
    compared = Compared(printable(failure.name), Outcome.WRONG, note=printable(failure.message))
    failed_run = next(run for run in point.runs if failure in run.status.failed)
    passed = [
        (earlier, run, result)
        for earlier in points[: point.index]
        for run in earlier.runs
        for result in run.results
        if result.name == failure.name
    ]
    if not passed:
        earlier_points = reversed(points[: point.index])
        return Step(
            None, next((earlier for earlier in earlier_points if earlier.counted(failure.name)), None), point, compared
        )
    before, run, result = passed[-1]
    if run.machine != failed_run.machine:
        return Step(None, before, point, compared, ["the hardware changed"])
    # A wrong case leaves no row, so the library's other cases have to tell what it ran on.
    library = result.row.kernel.partition(".")[0]
    rows = {saved.key: saved.row for saved in run.results if saved.row.kernel.partition(".")[0] == library}
    pairs = [(rows[saved.key], saved.row) for saved in failed_run.results if saved.key in rows]
    causes = [] if failed_run.status.ab_side else [cause for pair in pairs for cause in _changed_around(*pair)]
    return Step(None, before, point, compared, list(dict.fromkeys(causes)))


def _steps(series: Series, threshold: float, repeats: Repeats) -> list[Step]:
    def step(before: Point, after: Point) -> Step:
        base, new = series.results[before], series.results[after]
        compared = compare_results(base, new, threshold, repeats)
        # Interleaved builds had the same machine and libraries, so whatever differs came with the commit.
        causes = [] if compared.paired else _changed_around(base[-1].row, new[-1].row)
        slower = after if (compared.ratio or 1) > 1 else before
        if series.was_starved(slower) and not (compared.paired or compared.accuracy):
            causes.append("other programs took the cores")
        return Step(series, before, after, compared, causes)

    points = list(series.results)
    steps = [step(*pair) for pair in pairwise(points)]
    if len(points) > 2:
        # A slow drift shows only between the ends. They are left out if some step has already said the same.
        ends, singles = step(points[0], points[-1]), [single.compared for single in steps]
        compared = across(singles, ends.compared, threshold)
        if _findings(compared).difference(*map(_findings, singles)):
            causes = () if all(single.paired for single in singles) else ends.other_causes
            steps.append(replace(ends, compared=compared, other_causes=causes))
    return steps


def _changed_around(base: Row, new: Row) -> list[str]:
    """What a commit need not have touched."""
    changed = {
        "the instruction set": base.isa != new.isa,
        "the library's version": base.kernel_version != new.kernel_version,
        "torch's version": base.torch_version != new.torch_version,
        "the server environment": base.environment != new.environment,
    }
    return [f"{what} changed" for what, differs in changed.items() if differs]


def _findings(compared: Compared) -> set[str]:
    speed = compared.verdict if compared.verdict in MOVED else ""
    return {speed, compared.accuracy, "coarser" if compared.coarser else ""} - {""}


def machine_of(run: Run) -> str:
    return printable(", ".join(f"{key} {value}" for key, value in run.machine.items() if value))


def _label(run: Run) -> str:
    if not run.commit.time:
        return printable(f"run {run.label}")
    return printable(f"{run.commit.id[:7]}+{run.label}" if run.commit.dirty else run.commit.id[:7])
