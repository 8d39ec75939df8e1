"""Saved runs, arranged as each emulated case's counts commit by commit."""

from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from itertools import pairwise

from ..core.counts import Counted
from ..core.text import printable
from .counts import compare_counts
from .timeline import Point, Step


@dataclass(eq=False)
class CountSeries:
    """One case with one workload. The machine that emulated it does not matter."""

    title: str
    counted: dict[Point, Counted] = field(default_factory=dict)

    @property
    def latest(self) -> Counted:
        return next(reversed(self.counted.values()))

    def steps(self) -> Iterator[Step]:
        for before, after in pairwise(self.counted):
            old, new = self.counted[before], self.counted[after]
            # Builds of one command had the same libraries, so whatever differs came with the commit.
            are_builds = all(run.status.ab_side for point in (before, after) for run in point.runs)
            has_other_library = old.kernel_version != new.kernel_version and not are_builds
            causes = ["the library's version changed"] if has_other_library else []
            yield from (Step(None, before, after, case, causes) for case in compare_counts(self.title, old, new))


def count_series_of(points: Sequence[Point], keyword: str) -> list[CountSeries]:
    by_key: dict[tuple[str, str], CountSeries] = {}
    for point in points:
        for counted in (counted for run in point.runs for counted in run.status.counted if keyword in counted.name):
            by_key.setdefault(counted.key, CountSeries(printable(counted.name))).counted[point] = counted
    workloads = Counter(series.title for series in by_key.values())
    for series in by_key.values():
        if workloads[series.title] > 1:
            series.title += printable(f", on {series.latest.gpu}, workload {series.latest.workload}")
    return sorted(by_key.values(), key=lambda series: (series.latest.table, series.title))
