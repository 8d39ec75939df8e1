"""`moeperf bisect`: the commit that made a case wrong, lost, less accurate or slower."""

import math
from argparse import ArgumentParser, Namespace
from collections.abc import Callable, Iterator
from dataclasses import asdict, dataclass, field
from functools import cache, cached_property, partial

from ..builds import git
from ..builds.search import search
from ..builds.sides import Side, cached
from ..core.outcome import Outcome
from ..core.text import printable
from ..measure.job import Job
from ..measure.measurement import admitted, measure
from ..measure.pool import WorkerPool
from ..measure.results import Result
from ..measure.sides import NOT_RIGHT, SIDE_LIMITS, UNJUDGED, admitted_sides, compare_timings, on_side, time_sides
from ..runs.comparison import Compared, error_grew
from ..runs.gate import decide
from ..stats.rules import Once, Steps
from .arguments import INTERRUPTED, print_result
from .side_arguments import add_accuracy, add_side_arguments, building
from .side_sweeps import less_accurate, objection, swept
from .sides import SidesRun, formats_on, run_benchmarks

# Measuring the culprit again goes on until it clearly makes more or less than this share of the slowdown. It is well
# below the whole, so that a true culprit is soon shown.
CULPRITS_SHARE = 0.6
# The change is also spread if the other commits clearly add this share, which is more than noise makes.
OTHERS_SHARE = 0.2
SEARCHED = (Outcome.WRONG, Outcome.LOST, Outcome.LESS_ACCURATE, Outcome.SLOWER)


@dataclass
class Bisection:
    good: str
    bad: str
    verdict: Outcome | None = None
    """What the bad commit is against the good one. It is None if nothing was measured."""
    case: str | None = None
    culprit: str | None = None
    suspects: list[str] = field(default_factory=list)
    """The commits that the cause is among, if there is no one culprit."""
    spread: bool = False
    total: Compared | None = None
    step: Compared | None = None
    """The commit that the search ended on, against the last good one."""
    tested: dict[str, str] = field(default_factory=dict)
    notes: list[str] = field(default_factory=list)
    broken: bool = False


def add_arguments(parser: ArgumentParser) -> None:
    for name in ("good", "bad"):
        parser.add_argument(name, help="a git ref")
    add_side_arguments(parser, "GOOD BAD", 60, "commit")
    add_accuracy(parser)


def run(options: Namespace) -> int:
    good, bad = git.commit_of(options.good), git.commit_of(options.bad)
    if not (good and bad):
        raise git.unknown_ref(f"{options.bad if good else options.good!r} is not a git ref of this repository")
    if good == bad or git.count_between(bad, good):
        raise git.unknown_ref("the good commit must be an ancestor of the bad one")
    with building(options, [good, bad]) as (_, pool):
        build = cache(partial(cached, command=options.build, cache=options.cache))
        ends = run_benchmarks(options, [build(good), build(bad)], [], pool)
        bisector = _Bisector(found := Bisection(good, bad), ends, build, options, pool)
        try:
            if not ends.interrupted:
                bisector.find()
        except KeyboardInterrupt:
            ends.interrupt()
    cases = [each for each, _ in bisector.changes]
    if found.verdict in SEARCHED:
        cases.append(Compared(found.case or "", found.verdict))
    decision = decide(cases, ends.found.unmatched, ends.found.all_problems(), options.threshold, options.allowed)
    found.notes += [*map(str, ends.found.unmatched), *ends.notes, *decision.notes]
    found.broken = decision.broken
    print_result(bisection_text(found, decision.status), "\n", asdict(found), options)
    return INTERRUPTED if ends.interrupted else decision.status


@dataclass(frozen=True)
class _Bisector:
    found: Bisection
    ends: SidesRun
    build: Callable[[str], Side]
    options: Namespace
    pool: WorkerPool

    @cached_property
    def changes(self) -> list[tuple[Compared, Result]]:
        """For each case that both ends ran, how they compare, and the good end's result."""
        return [
            (compare_timings(benchmark.name, good.timing, bad.timing, self.options.threshold), good)
            for benchmark, (good, bad) in self.ends.results
            if good.timing and bad.timing
        ]

    def find(self) -> None:
        """It searches for the gravest thing that the bad end has, and that the user has not allowed."""
        if self._find_wrong():
            return
        worse = [(change.case, good) for change, good in self.changes if change.less_accurate]
        if self.ends.lost and Outcome.LOST not in self.options.allowed:
            name, job = next(iter(self.ends.lost.items()))
            self._search_for(Outcome.LOST, name, partial(self._has_lost, job))
        elif worse and Outcome.LESS_ACCURATE not in self.options.allowed:
            name, good = worse[0]
            self._search_for(Outcome.LESS_ACCURATE, name, partial(self._errs_more, good))
        else:
            self._find_slower()

    def _find_wrong(self) -> bool:
        found, jobs, good_side = self.found, {}, self.build(self.found.good)
        for benchmark, (good, bad) in self.ends.results:
            if good.outcome in NOT_RIGHT:
                outcome = Outcome.WRONG if bad.outcome in NOT_RIGHT else Outcome.FIXED
                self.ends.found.problems[f"The good commit is wrong already: {good.reason}"] = outcome
            elif bad.outcome in NOT_RIGHT:
                found.notes.append(bad.reason)
                self._search_for(Outcome.WRONG, benchmark.name, partial(self._is_wrong, benchmark.job, bad))
                return True
            if self.options.accuracy and bad.outcome is Outcome.RIGHT:
                jobs[benchmark.job.spec] = benchmark.job
        for job in jobs.values():
            seen = objection(job, good_side, self.build(found.bad), self.ends, self.pool)
            if not seen or seen.verdict in self.options.allowed:
                continue
            if swept(job, good_side, self.ends, self.pool).outcome is not Outcome.WRONG:
                found.notes += filter(None, [seen.note])
                self._search_for(seen.verdict, seen.case, partial(self._fails_the_sweep, job, seen.verdict))
                return True
            self.ends.found.problems[f"{job.spec.name} fails the accuracy sweep on the good commit too."] = seen.verdict
        return False

    def _find_slower(self) -> None:
        found, threshold = self.found, self.options.threshold
        if not self.changes:
            return
        total, good = max(self.changes, key=lambda pair: pair[0].low or 0)
        found.case, found.total, found.verdict = total.case, total, total.verdict
        ratio, low = total.ratio or 0, total.low or 0
        # A slowdown that is certain can be searched for, even if it is not certain to pass the threshold.
        if low <= 1 or ratio <= 1 + threshold:
            return
        found.verdict = Outcome.SLOWER

        def past_halfway(side: Side) -> bool | str:
            step = self._step(good.job, self.build(found.good), side, math.sqrt(ratio) - 1)
            return step if isinstance(step, str) else (step.ratio or 1) > math.sqrt(ratio)

        last_good = self._search(past_halfway)
        if found.culprit:
            step = self._step(good.job, last_good, self.build(found.culprit), ratio**CULPRITS_SHARE - 1)
            self._confirm(step, ratio, low)

    def _search(self, is_bad: Callable[[Side], bool | str]) -> Side:
        """Returns the last commit that was found good."""
        found, last_good = self.found, self.found.good
        for state in search(found.good, found.bad, lambda commit: is_bad(self.build(commit))):
            found.suspects, last_good, found.tested = state
        if len(found.suspects) == 1:
            found.culprit = found.suspects.pop()
        return self.build(last_good)

    def _search_for(self, verdict: Outcome, case: str, is_bad: Callable[[Side], bool | str]) -> None:
        found = self.found
        found.verdict, found.case = verdict, case
        found.suspects = git.oldest_first(git.bisection_order(found.bad, [found.good]))
        if is_bad(self.build(found.bad)) is True:
            self._search(is_bad)
        else:
            # It may depend on chance, or on a check in the test's own body. Every commit would then look good.
            found.notes.append("The failure did not show again outside its test, so it cannot be searched for.")

    def _is_wrong(self, job: Job, bad: Result, side: Side) -> bool | str:
        """A library that does not import is stepped over, unless that is the very fault of the bad commit."""
        result = self._timed_alone(job, side)
        if bad.outcome is Outcome.BROKEN and not (result.refusal or result.outcome is Outcome.STOPPED):
            return result.outcome is Outcome.BROKEN
        return result.reason if result.outcome in UNJUDGED else result.outcome in NOT_RIGHT

    def _has_lost(self, job: Job, side: Side) -> bool | str:
        name, adapter, formats = job.case.format, job.spec.adapter, formats_on(job, side, self.pool)
        # A format that the checkout has dropped cannot be run, so the side's own list has to tell.
        if formats and not adapter.takes_format(name):
            return name not in formats
        if formats and name in set(adapter.formats) - set(formats):
            return True
        result = self._timed_alone(job, side)
        if result.outcome is Outcome.REFUSED:
            return True
        return False if result.timing else result.reason

    def _errs_more(self, good: Result, side: Side) -> bool | str:
        result = self._timed_alone(good.job, side)
        assert good.timing is not None
        return error_grew(good.timing.row.rel_error, result.timing.row.rel_error) if result.timing else result.reason

    def _fails_the_sweep(self, job: Job, verdict: Outcome, side: Side) -> bool | str:
        found = swept(job, side, self.ends, self.pool)
        if found.outcome is Outcome.RIGHT:
            worse = (less_accurate(each, self.build(self.found.good), side, self.pool) for each in found.passed)
            return verdict is Outcome.LESS_ACCURATE and any(worse)
        return True if found.outcome is verdict else found.reason

    def _timed_alone(self, job: Job, side: Side) -> Result:
        """A kernel may be wrong only while it is timed."""
        settings = self.ends.found.settings
        start = admitted([Job(job.case, on_side(job.spec, side))], settings, self.pool)
        return measure(start, Once(), SIDE_LIMITS, settings, self.pool).results[0]

    def _step(self, job: Job, before: Side, after: Side, threshold: float) -> Compared | str:
        """The two take turns until it is clear whether they differ by so much. A text says why they cannot."""
        settings = self.ends.found.settings
        start = admitted_sides(job, [before, after], settings, self.pool)
        base, new = time_sides(start, Steps(threshold, self.options.time), settings, self.pool)
        if base.timing and new.timing:
            return compare_timings(self.found.case or "", base.timing, new.timing, self.options.threshold)
        return new.reason or base.reason

    def _confirm(self, step: Compared | str, total: float, least_total: float) -> None:
        """Fresh workers show whether that one commit makes the whole difference."""
        found = self.found
        if isinstance(step, str):
            found.notes.append(f"The step could not be measured again: {step}")
            return
        found.step, ended = step, (found.culprit or "")[:8]
        if len(suspects := git.oldest_first(git.bisection_order(found.bad, [found.good]))) == 1:
            return
        found.spread = (step.high or 0) < max(total**CULPRITS_SHARE, least_total ** (1 - OTHERS_SHARE))
        if found.spread or (step.low or 0) <= 1:
            spread = f"The change is spread over several commits. {ended} is halfway through it."
            unclear = f"The search ended on {ended}, but its step is not clear; raise --time."
            found.notes.append(spread if found.spread else unclear)
            found.culprit, found.suspects = None, suspects


def bisection_text(found: Bisection, status: int) -> Iterator[str]:
    def described(commit: str) -> str:
        return printable(f"{commit} {git.describe(commit).message}")

    def change(compared: Compared) -> str:
        return f"{compared.ratio:.3f} times as long ({compared.low:.3f} to {compared.high:.3f})"

    if found.total:
        yield f"{printable(found.total.case)}: against the good commit, the bad one takes {change(found.total)}."
    yield from map(printable, found.notes)
    if found.culprit:
        yield f"The culprit is {described(found.culprit)}"
        yield (
            f"With it the case takes {change(found.step)}."
            if found.step
            else f"With it {printable(found.case or '')} is {str(found.verdict).replace('_', ' ')}."
        )
    elif found.step and found.suspects:
        yield f"`moeperf history {found.good[:8]}..{found.bad[:8]}` shows every step."
    elif found.suspects:
        yield "Some commits were not tested, so the culprit is one of:"
        yield from (f"  {described(commit)}" for commit in found.suspects)
    else:
        yield "No commit was searched for." if status else "No case is slower or wrong, so there is nothing to find."
