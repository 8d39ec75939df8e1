"""`moeperf bisect`: the commit that made a case slower or wrong."""

import math
import sys
from collections.abc import Callable, Iterator
from contextlib import closing
from dataclasses import dataclass, field
from functools import partial
from itertools import pairwise

from ..errors import BadInput, KernelFailure, headline
from ..history import git
from ..history.comparison import Compared
from ..history.evidence import Conclusion, from_pairs, risk_per_look
from ..history.sides import BuildFailed, Side
from ..plugin.accuracy import accuracy_failures
from ..plugin.on_sides import Benchmark, SideOutcome, SidesRun, on_side, run_on_sides
from ..progress import ProgressLine
from ..runner.builds import HEAT_SECONDS, Offsets, Question
from ..runner.pool import WorkerPool
from ..runner.timing import Limits, Timing, check_and_time
from ..runner.trial import Trial
from ..text import counted, printable
from .timing import compare_timings, time_sides

# A commit is the culprit unless it is clear that the others add more than this share of the slowdown.
OTHERS_SHARE = 0.2
# One step of the search may take this risk at each look, since the result is measured again at the end.
STEP_RISK = 0.02
# Measuring the culprit again goes on until it is certain to make at least this share of the slowdown.
CERTAIN_SHARE = 0.6
IsBad = Callable[[Side], bool | str]
"""A text says why the commit cannot be judged."""


@dataclass
class Bisection:
    good: str
    bad: str
    verdict: Conclusion | None = None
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

    @property
    def exit_code(self) -> int:
        return 2 if self.verdict is None else int(self.verdict in (Conclusion.SLOWER, Conclusion.WRONG))


class Bisector:
    def __init__(self, good: str, bad: str, build: Callable[[str], Side], threshold: float, seconds: float) -> None:
        if good == bad or git.git("merge-base", good, bad) != good:
            raise BadInput("the good commit must be an ancestor of the bad one")
        self._build, self._threshold, self._seconds = build, threshold, seconds
        self._good, self._bad = build(good), build(bad)
        self._progress = ProgressLine(lambda line: print(line, file=sys.stderr, flush=True))
        self.found = Bisection(good, bad)

    def run(self, accuracy: bool, arguments: list[str]) -> Bisection:
        def measure(benchmark: Benchmark, pool: WorkerPool) -> list[SideOutcome]:
            def answered(offsets: Offsets) -> bool:
                change = from_pairs(offsets[0], offsets[1], self._threshold, risk_per_look(benchmark.cases))
                return change.conclusion is not Conclusion.UNCLEAR or self._worth_a_search(change.ratio, change.low)

            question = Question(self._threshold, self._seconds, benchmark.cases, answered)
            return time_sides(benchmark, pool, [self._good, self._bad], question)

        run = run_on_sides("bisect", arguments, [self._good, self._bad], [], measure)
        self.found.notes += [f"{each.case}: not compared, {each.reason}" for each in run.unmatched] + run.problems
        if run.interrupted:
            raise KeyboardInterrupt
        with closing(WorkerPool(self._progress)) as self._pool:
            if not self._find_wrong(run, accuracy):
                self._find_slower(run)
        return self.found

    def _find_wrong(self, run: SidesRun, accuracy: bool) -> bool:
        kernels = {}
        for benchmark, (good, bad) in run.results:
            if isinstance(good, KernelFailure):
                self.found.notes.append(f"The good commit is wrong already: {headline(good)}")
            elif isinstance(bad, KernelFailure):
                # A library that does not import is stepped over, unless that is the very fault of the bad commit.
                is_bad = self._is_broken if self._why_unusable(benchmark, self._bad) else self._fails_check
                return self._search_wrong(benchmark.name, headline(bad), partial(is_bad, benchmark))
            elif accuracy:
                kernels[benchmark.spec] = benchmark
        for benchmark in kernels.values():
            if failure := _sweep_failure(benchmark, self._bad):
                if not _sweep_failure(benchmark, self._good):
                    return self._search_wrong(*failure, partial(self._fails_sweep, benchmark))
                self.found.notes.append(f"{benchmark.spec.name} fails the accuracy sweep on the good commit too.")
        return False

    def _search_wrong(self, case: str, why: str, is_bad: IsBad) -> bool:
        self.found.verdict, self.found.case = Conclusion.WRONG, case
        self.found.notes.append(why)
        self._search(is_bad)
        return True

    def _find_slower(self, run: SidesRun) -> None:
        pairs = [
            (each, good, bad)
            for each, (good, bad) in run.results
            if isinstance(good, Timing) and isinstance(bad, Timing)
        ]
        changes = [(compare_timings(each.name, good, bad, self._threshold), each) for each, good, bad in pairs]
        if not changes:
            return
        total, benchmark = max(changes, key=lambda pair: pair[0].low or 0)
        self.found.case, self.found.total, self.found.verdict = benchmark.name, total, total.verdict
        if not self._worth_a_search(total.ratio or 0, total.low or 0):
            return
        self.found.verdict = Conclusion.SLOWER
        last_good = self._search(lambda side: self._past_halfway(benchmark, side))
        if self.found.culprit:
            self._confirm(benchmark, self._build(self.found.culprit), last_good)

    def _worth_a_search(self, ratio: float, low: float) -> bool:
        """A slowdown that is certain can be searched for, even if it is not certain to pass the threshold."""
        return low > 1 and ratio > 1 + self._threshold

    def _search(self, is_bad: IsBad) -> Side:
        """git chooses the commit that splits the rest best. Returns the last commit that was found good."""
        found, goods, bad = self.found, [self._good], self.found.bad
        while True:
            left = git.bisection_order(bad, [side.commit.id for side in goods])
            if not (untested := [commit for commit in left if commit != bad and commit not in found.tested]):
                found.culprit, found.suspects = (bad, []) if left == [bad] else (None, git.oldest_first(left))
                return goods[-1]
            commit = self._progress.subject = untested[0]
            print(
                f"{counted(len(left), 'commit')} left, about {math.ceil(math.log2(len(left)))} to test", file=sys.stderr
            )
            try:
                answer = is_bad(side := self._build(commit))
            except BuildFailed as failure:
                answer = str(failure)
            found.tested[commit] = f"skipped: {answer}" if isinstance(answer, str) else "bad" if answer else "good"
            print(printable(f"{commit[:8]} is {found.tested[commit]}"), file=sys.stderr, flush=True)
            if answer is True:
                bad = commit
            elif answer is False:
                goods.append(side)

    def _why_unusable(self, benchmark: Benchmark, side: Side) -> str | None:
        try:
            refusal = self._trial(benchmark, side).why_not_run(benchmark.settings.budget)
        except KernelFailure as failure:
            return headline(failure)
        return refusal.reason if refusal else None

    def _is_broken(self, benchmark: Benchmark, side: Side) -> bool:
        return bool(self._why_unusable(benchmark, side))

    def _fails_sweep(self, benchmark: Benchmark, side: Side) -> bool | str:
        return self._why_unusable(benchmark, side) or bool(_sweep_failure(benchmark, side))

    def _fails_check(self, benchmark: Benchmark, side: Side) -> bool | str:
        if reason := self._why_unusable(benchmark, side):
            return reason
        try:
            # A kernel may be wrong only while it is timed.
            (outcome,) = check_and_time([self._trial(benchmark, side)], Limits(HEAT_SECONDS, 1))
        finally:
            self._pool.vacate()
        if isinstance(outcome, KeyboardInterrupt):
            raise outcome
        return isinstance(outcome, KernelFailure)

    def _trial(self, benchmark: Benchmark, side: Side) -> Trial:
        return Trial(on_side(benchmark.spec, side), benchmark.case, self._pool)

    def _past_halfway(self, benchmark: Benchmark, side: Side) -> bool | str:
        """The commit takes turns with both ends, heat after heat, until it is clearly nearer to one of them."""

        def beyond_the_middle(offsets: Offsets) -> Conclusion:
            good, own, bad = offsets
            middle = [(first + last) / 2 for first, last in zip(good, bad, strict=True)]
            return from_pairs(middle, own, 0, STEP_RISK).conclusion

        def answered(offsets: Offsets) -> bool:
            return len(offsets) < 3 or beyond_the_middle(offsets) is not Conclusion.UNCLEAR

        timings = self._time(benchmark, [self._good, side, self._bad], answered)
        if isinstance(timings, str):
            return timings
        before, after = (compare_timings("", first, second, 0).ratio or 1 for first, second in pairwise(timings))
        return before > after

    def _confirm(self, benchmark: Benchmark, culprit: Side, last_good: Side) -> None:
        """Fresh workers show whether that one commit makes the whole difference."""
        sides = list({side.commit.id: side for side in (self._good, last_good, culprit, self._bad)}.values())
        before, after = ([side.commit.id for side in sides].index(each.commit.id) for each in (last_good, culprit))

        def others_matter(offsets: Offsets) -> Conclusion:
            allowed = [(1 - OTHERS_SHARE) * (last - first) for first, last in zip(offsets[0], offsets[-1], strict=True)]
            step = [new - old for old, new in zip(offsets[before], offsets[after], strict=True)]
            return from_pairs(step, allowed, 0, STEP_RISK).conclusion

        def answered(offsets: Offsets) -> bool:
            if len(offsets) < len(sides):
                return True
            step = from_pairs(offsets[before], offsets[after], 0, STEP_RISK)
            whole = from_pairs(offsets[0], offsets[-1], 0, STEP_RISK)
            return others_matter(offsets) is Conclusion.SLOWER or math.log(step.low) > CERTAIN_SHARE * math.log(
                whole.ratio
            )

        found = self.found
        if isinstance(timings := self._time(benchmark, sides, answered), str):
            found.notes.append(f"The step could not be measured again: {timings}")
            return
        found.step = compare_timings(benchmark.name, timings[before], timings[after], self._threshold)
        offsets = [next(iter((timing.row.paired or {}).values())) for timing in timings]
        together = len(set(map(len, offsets))) == 1
        suspects = git.oldest_first(git.bisection_order(found.bad, [found.good]))
        if together and others_matter(offsets) is Conclusion.SLOWER:
            found.spread, found.suspects = True, suspects
            found.notes.append(
                f"The change is spread over several commits. {culprit.commit.id[:8]} is halfway through it."
            )
            found.culprit = None
        elif (found.step.low or 0) <= 1 and len(suspects) > 1:
            found.notes.append(f"The search ended on {culprit.commit.id[:8]}, but its step is not clear; raise --time.")
            found.culprit, found.suspects = None, suspects

    def _time(self, benchmark: Benchmark, sides: list[Side], answered: Callable[[Offsets], bool]) -> list[Timing] | str:
        outcomes = time_sides(benchmark, self._pool, sides, Question(self._threshold, self._seconds, answered=answered))
        for outcome in outcomes:
            if not isinstance(outcome, Timing):
                return outcome if isinstance(outcome, str) else headline(outcome)
        return [outcome for outcome in outcomes if isinstance(outcome, Timing)]


def _sweep_failure(benchmark: Benchmark, side: Side) -> tuple[str, str] | None:
    return accuracy_failures([benchmark.spec], side, benchmark.settings).get(benchmark.spec.name)


def bisection_text(found: Bisection) -> Iterator[str]:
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
            else f"It makes {printable(found.case or '')} {found.verdict}."
        )
    elif found.step and found.suspects:
        yield f"`moeperf history {found.good[:8]}..{found.bad[:8]}` shows every step."
    elif found.suspects:
        yield "Some commits could not be tested, so the culprit is one of:"
        yield from (f"  {described(commit)}" for commit in found.suspects)
    else:
        yield (
            "No case is clearly slower or wrong, so there is nothing to find."
            if found.verdict
            else "Nothing was compared."
        )
