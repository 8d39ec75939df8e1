"""Comparing runs that were not measured together, between which the machine itself may have changed speed."""

import math
import statistics
from collections import defaultdict
from collections.abc import Iterable, Sequence
from itertools import pairwise
from pathlib import Path

from ..core.row import Row
from ..stats.intervals import Change, change_within
from .saved import Run, SavedResult

# This gives about one false call in a hundred cases.
STANDARD_ERRORS = 2.5
# A spread is the standard deviation of a run's log time. These are assumed until repeated runs show better.
# A run with controls gets more than STEADY_SPREAD, and up to UNSTEADY_SPREAD, if they varied within the run.
STEADY_SPREAD, UNSTEADY_SPREAD, UNCONTROLLED_SPREAD = 0.035, 0.12, 0.18
# A run's median strays by about this share of the log of its controls' quartile ratio.
SPREAD_PER_UNSTEADINESS = 0.4
# Two runs of one commit that differ by more than this factor had other code, whatever the commit says.
OTHER_CODE = 2.5
# A kernel whose threads wait for each other can become this many times slower when one of them loses its core.
STALLED = 100
# A smaller drift is common between two runs, and is not worth a remark.
NOTABLE_DRIFT = 1.15


class Repeats:
    """What the repeated runs of a commit show about how far each case strays on one machine."""

    def __init__(self, runs: Iterable[Run] = ()) -> None:
        series: dict[tuple[tuple[str, str], str], list[tuple[Path, Row]]] = defaultdict(list)
        for run in sorted(runs, key=lambda run: run.saved):
            for result in run.results if not run.commit.dirty else ():
                if not result.row.was_starved:
                    series[result.key, f"{run.commit.id} {result.row.build}"].append((run.path.resolve(), result.row))
        self._pairs: dict[tuple[str, str], list[tuple[Row, Row]]] = defaultdict(list)
        for (key, _), rows in series.items():
            self._pairs[key] += pairwise(dict(rows).values())

    def spread(self, key: tuple[str, str], base: Sequence[Row], new: Sequence[Row]) -> float:
        controlled = _share_controls([*base, *new])
        unsteadiness = max(math.log(row.controls_spread or 1) for row in (*base, *new))
        at_least = min(SPREAD_PER_UNSTEADINESS * unsteadiness, UNSTEADY_SPREAD)
        assumed = max(STEADY_SPREAD, at_least) if controlled else UNCONTROLLED_SPREAD
        squares = [assumed**2]
        times = [{row.seconds for row in rows} for rows in (base, new)]
        for first, second in self._pairs.get(key, ()):
            # The difference that is being judged must not count as noise.
            straddles = all(seconds & {first.seconds, second.seconds} for seconds in times)
            if not straddles and (not controlled or _share_controls([first, second])):
                drifts = _drifts([first], [second]).values() if controlled else [0]
                difference = math.log(second.seconds / first.seconds) - statistics.fmean(drifts)
                squares += [difference**2 / 2] if abs(difference) < math.log(OTHER_CODE) else []
        # Calm runs in the past do not make up for an unsteady machine now.
        return max(math.sqrt(statistics.fmean(squares)), 0.75 * at_least, STEADY_SPREAD / 3)


def from_separate_runs(
    base: Sequence[SavedResult], new: Sequence[SavedResult], threshold: float, repeats: Repeats
) -> tuple[Change, list[str]]:
    """The change, and remarks about the machine. The interval allows for any drift that a control shows."""
    before, after = (_unstarved([result.row for result in results]) for results in (base, new))
    estimate = math.log(_median_seconds(after) / _median_seconds(before))
    margin = STANDARD_ERRORS * repeats.spread(new[-1].key, before, after) * math.sqrt(1 / len(before) + 1 / len(after))
    drifts = list(_drifts(before, after).values()) if _share_controls([*before, *after]) else []
    low = estimate - margin - max([0, *drifts]) - _lost_to_others(after)
    high = estimate + margin - min([0, *drifts]) + _lost_to_others(before)
    remarks = [
        f"other programs took cores from the {name}"
        for name, rows in (("baseline", before), ("candidate", after))
        if rows[0].was_starved
    ]
    if not drifts:
        remarks.append("the runs have no calibration workload in common, so the interval is wide")
    elif abs(drift := statistics.median(drifts)) > math.log(NOTABLE_DRIFT):
        remarks.append(f"the machine was {math.exp(abs(drift)):.1f}x {'slower' if drift > 0 else 'faster'}")
    return change_within(estimate, low, high, threshold), remarks


def _share_controls(rows: Sequence[Row]) -> bool:
    kinds = {(row.controls_version, *sorted(row.controls or ())) for row in rows}
    return len(kinds) == 1 and all(row.controls and min(row.controls.values()) > 0 for row in rows)


def _drifts(base: Sequence[Row], new: Sequence[Row]) -> dict[str, float]:
    """For each control, the log of its time beside the new runs over its time beside the base runs."""

    def typical(rows: Sequence[Row], name: str) -> float:
        return statistics.median((row.controls or {})[name] for row in rows)

    return {name: math.log(typical(new, name) / typical(base, name)) for name in base[0].controls or ()}


def _unstarved(rows: list[Row]) -> list[Row]:
    return [row for row in rows if not row.was_starved] or rows


def _lost_to_others(rows: Sequence[Row]) -> float:
    """The log of the most by which waiting for a core can have lengthened these times."""
    if not rows[0].was_starved:
        return 0
    if any((row.cores_wanted or 0) > 1.3 for row in rows):
        return math.log(STALLED)
    return -math.log(max(1 - max(row.starved or 0 for row in rows), 1 / STALLED))


def _median_seconds(rows: Sequence[Row]) -> float:
    return statistics.median(row.seconds for row in rows)
