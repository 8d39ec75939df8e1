"""How the time for a series of builds is spent. The clock and the heats are made up."""

import random
from dataclasses import dataclass
from itertools import count, pairwise
from types import SimpleNamespace

import pytest

from pytest_moeperf.history.evidence import LOOKS, MIN_PAIRS, Conclusion
from pytest_moeperf.runner import builds
from pytest_moeperf.runner.timing import Timing


@dataclass(frozen=True)
class Row:
    paired: dict


@dataclass(eq=False)
class Build:
    log_time: float
    case = job = None
    pool = SimpleNamespace(vacate=lambda: None)


@pytest.mark.parametrize("seed", range(5))
@pytest.mark.parametrize(("heat_seconds", "most_seconds"), [(1.5, 220), (5, 360)], ids=["quiet", "busy"])
def test_the_time_after_the_survey_settles_the_one_real_step(monkeypatch, seed, heat_seconds, most_seconds):
    rng, clock, ids, stretches = random.Random(seed), SimpleNamespace(now=0), count(), []

    def time_stretch(trials, question, seconds, first):
        stretches.append(trials)
        offsets, end, together = [[] for _ in trials], clock.now + seconds, str(next(ids))
        while len(offsets[0]) < MIN_PAIRS or clock.now + heat_seconds * len(trials) <= end:
            clock.now += heat_seconds * len(trials)
            for own, trial in zip(offsets, trials, strict=True):
                own.append(rng.gauss(trial.log_time, 0.01))
            if len(offsets[0]) in LOOKS and question.is_answered(offsets):
                break
        return [Timing("", Row({together: own}), [], []) for own in offsets]

    monkeypatch.setattr(builds, "time", SimpleNamespace(monotonic=lambda: clock.now))
    monkeypatch.setattr(builds, "_time_stretch", time_stretch)
    monkeypatch.setattr(builds, "fitting_together", lambda jobs, memory: len(jobs))
    series, question = [Build(0.05 * (place >= 7)) for place in range(12)], builds.Question(0.03, 360)
    outcomes = dict(zip(series, builds.paired_timing(series, question, 0), strict=True))
    found = [builds._change(step, outcomes, question).conclusion for step in pairwise(series)]
    assert [place for place, each in enumerate(found, 1) if each in (Conclusion.SLOWER, Conclusion.FASTER)] == [7]
    assert len(stretches[1]) < len(series)
    assert clock.now <= most_seconds
