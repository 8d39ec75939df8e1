"""`moeperf bisect`: the commit that made a case wrong, lost, less accurate or slower."""

import math
from argparse import ArgumentParser, Namespace
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from functools import cache, partial

from ..builds import git
from ..builds.prepare import Build
from ..builds.search import search
from ..core.outcome import Outcome
from ..core.report import Finding, Report
from ..core.text import printable
from ..measure.across_builds import (
    BUILD_LIMITS,
    JUDGED,
    UNJUDGED,
    admitted_builds,
    checked_of,
    compare_timings,
    count_builds,
    formats_on,
    job_on,
    time_builds,
)
from ..measure.job import Job
from ..measure.measurement import admitted, measure
from ..measure.results import Result
from ..render.comparison import verdict_text
from ..render.counts import changed_counts
from ..render.sweep import tally_text
from ..runner.accuracy import Key
from ..runs.compared import Compared, error_grew
from ..runs.correctness import correctness_change
from ..runs.counts import compare_counts
from ..runs.findings import judged
from ..stats.rules import Once, Steps
from .across_builds.arguments import Workbench, add_build_arguments, workbench
from .across_builds.findings import findings_in, lost_in, notes_in, unmatched_in
from .across_builds.sweeps import KernelSweep, checked_among, run_sweeps, sweep_build, swept_change
from .across_builds.timing import BuildsRun, run_benchmarks
from .outputs import deliver

# Measuring the culprit again goes on until it clearly makes more or less than this share of the slowdown. It is well
# below the whole, so that a true culprit is soon confirmed.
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


def add_arguments(parser: ArgumentParser) -> None:
    for name in ("good", "bad"):
        parser.add_argument(name, help="a git ref")
    add_build_arguments(parser, "GOOD BAD", 60, "commit")


def run(options: Namespace) -> int:
    good, bad = git.commit_of(options.good), git.commit_of(options.bad)
    if not (good and bad):
        raise git.unknown_ref(f"{options.bad if good else options.good!r} is not a git ref of this repository")
    if good == bad or git.count_between(bad, good):
        raise git.unknown_ref("the good commit must be an ancestor of the bad one")
    with workbench(options, [good, bad]) as bench:
        prepare = cache(bench.prepare)
        ends = run_benchmarks(options, [prepare(good), prepare(bad)], [], bench)
        bisector, interrupted = _Bisector(Bisection(good, bad), ends, prepare, options, bench), ends.interrupted
        try:
            if not interrupted:
                bisector.find()
        except KeyboardInterrupt:
            interrupted = True

    bisection, unmatched = bisector.bisection, unmatched_in(ends)
    cases = [change for change, _ in bisector.changes] + bisector.untimed
    if bisection.verdict in SEARCHED:
        cases.append(Compared(bisection.case or "", bisection.verdict))
    findings = findings_in(ends, bench.collection) + bisector.findings
    notes = [*bisector.notes, *map(str, unmatched), *notes_in(ends)]
    report = Report(bisection, findings, notes, options.allowed, interrupted)
    report = judged(report, cases, unmatched, options.threshold)
    return deliver(report, "\n".join(bisection_text(report)), options)


class _Bisector:
    """It fills in the bisection as it goes, so that an interruption leaves what is known."""

    def __init__(
        self,
        bisection: Bisection,
        ends: BuildsRun,
        prepare: Callable[[str], Build],
        options: Namespace,
        bench: Workbench,
    ) -> None:
        self.bisection, self.ends, self.prepare, self.options = bisection, ends, prepare, options
        self.bench, self.settings, self.pool = bench, bench.settings, bench.pool
        self.findings: list[Finding] = []
        self.notes: list[str] = []
        self.untimed: list[Compared] = []
        """The cases that the good end gets wrong."""
        self.changes: list[tuple[Compared, Result]] = []
        """For each case that both ends timed or counted, how they compare, and the good end's result."""
        for case in ends.cases:
            name, (good, bad) = case.benchmark.name, case.results.values()
            if good.timing and bad.timing:
                change = compare_timings(name, good.timing, bad.timing, options.threshold)
                self.changes.append((change, good))
            elif good.counted and bad.counted:
                self.changes += [(case, good) for case in compare_counts(name, good.counted, bad.counted)]

    def find(self) -> None:
        """It searches for the gravest thing that the bad end has, and that the user has not allowed."""
        if self._find_wrong() or self._find_in_the_sweep():
            return
        worse = [(change.case, good) for change, good in self.changes if change.less_accurate]
        lost = lost_in(self.ends)
        if lost and Outcome.LOST not in self.options.allowed:
            name, job = next(iter(lost.items()))
            self._search_for(Outcome.LOST, name, partial(self._has_lost, job))
        elif worse and Outcome.LESS_ACCURATE not in self.options.allowed:
            name, good = worse[0]
            self._search_for(Outcome.LESS_ACCURATE, name, partial(self._errs_more, good))
        else:
            self._find_slower()

    def _find_wrong(self) -> bool:
        for case in self.ends.cases:
            good, bad = case.results.values()
            change = correctness_change(case.benchmark.name, checked_of(good), checked_of(bad))
            if change is None or (good.measured and bad.measured):
                continue
            self.notes.append(f"{change.case}: {change.note}")
            if self._fails(change):
                is_bad = partial(self._has_changed, case.benchmark.job, good, bad, change.verdict)
                self._search_for(change.verdict, change.case, is_bad)
                return True
            self.untimed.append(change)
        return False

    def _find_in_the_sweep(self) -> bool:
        sweeps, interrupted = run_sweeps(self.options, self.ends, self.bench)
        if interrupted:
            raise KeyboardInterrupt
        changes = []
        for sweep in sweeps:
            self.findings += sweep.findings()
            self.notes += [*sweep.notes(), tally_text(sweep.tally())]
            changes += [(change, sweep, key) for key in sweep.names if (change := sweep.change(key, *sweep.builds))]
        for verdict in SEARCHED:
            for change, sweep, key in changes:
                if change.verdict is verdict and self._fails(change):
                    self.notes.append(f"{change.case}: {change.note}")
                    self._search_for(verdict, change.case, partial(self._fails_in_the_sweep, sweep, key, verdict))
                    return True
        return False

    def _fails(self, change: Compared) -> bool:
        return change.verdict in SEARCHED and change.verdict not in self.options.allowed

    def _find_slower(self) -> None:
        bisection, threshold = self.bisection, self.options.threshold
        if any(changed_counts(change) for change, _ in self.changes):
            history = f"`moeperf history {bisection.good[:8]}..{bisection.bad[:8]}`"
            self.notes.append(f"Counts changed, which fails nothing; {history} shows in which commits.")
        timed = [(change, good) for change, good in self.changes if change.ratio]
        if not timed:
            return
        total, good = max(timed, key=lambda pair: pair[0].low or 0)
        bisection.case, bisection.total, bisection.verdict = total.case, total, total.verdict
        ratio, low = total.ratio or 0, total.low or 0
        # A slowdown that is certain can be searched for, even if it is not certain to pass the threshold.
        if low <= 1 or ratio <= 1 + threshold:
            return
        bisection.verdict = Outcome.SLOWER

        def past_halfway(build: Build) -> bool | str:
            step = self._step(good.job, self.prepare(bisection.good), build, math.sqrt(ratio) - 1)
            return step if isinstance(step, str) else (step.ratio or 1) > math.sqrt(ratio)

        last_good = self._search(past_halfway)
        if bisection.culprit:
            step = self._step(good.job, last_good, self.prepare(bisection.culprit), ratio**CULPRITS_SHARE - 1)
            self._confirm(step, ratio, low)

    def _search(self, is_bad: Callable[[Build], bool | str]) -> Build:
        """Returns the last commit that was found good."""
        bisection, last_good = self.bisection, self.bisection.good
        for state in search(bisection.good, bisection.bad, lambda commit: is_bad(self.prepare(commit))):
            bisection.suspects, last_good, bisection.tested = state
        if len(bisection.suspects) == 1:
            bisection.culprit = bisection.suspects.pop()
        return self.prepare(last_good)

    def _search_for(self, verdict: Outcome, case: str, is_bad: Callable[[Build], bool | str]) -> None:
        bisection = self.bisection
        bisection.verdict, bisection.case = verdict, case
        bisection.suspects = git.oldest_first(git.bisection_order(bisection.bad, [bisection.good]))
        if is_bad(self.prepare(bisection.bad)) is True:
            self._search(is_bad)
        else:
            # It may depend on chance, or on a check in the test's own body. Every commit would then look good.
            self.notes.append("The failure did not show again outside its test, so it cannot be searched for.")

    def _has_changed(self, job: Job, good: Result, bad: Result, verdict: Outcome, build: Build) -> bool | str:
        """A library that does not import is stepped over, unless that is the very fault of the bad commit."""
        result = self._timed_alone(job, build)
        if bad.does_not_load and not (result.refusal or result.outcome is Outcome.STOPPED):
            return result.outcome is Outcome.BROKEN
        if result.outcome in UNJUDGED:
            return result.reason
        change = correctness_change(job.label, checked_of(good), checked_of(result))
        return change is not None and change.verdict is verdict

    def _has_lost(self, job: Job, build: Build) -> bool | str:
        name, adapter, formats = job.case.format, job.spec.adapter, formats_on(job, build, self.pool)
        # A format that the checkout has dropped cannot be run, so the build's own list has to tell.
        if formats and not adapter.takes_format(name):
            return name not in formats
        result = self._timed_alone(job, build)
        if result.outcome is Outcome.REFUSED:
            return True
        return False if result.measured else result.reason

    def _errs_more(self, good: Result, build: Build) -> bool | str:
        result = self._timed_alone(good.job, build)
        assert good.measured is not None
        return error_grew(good.measured.rel_error, result.measured.rel_error) if result.measured else result.reason

    def _fails_in_the_sweep(self, sweep: KernelSweep, key: Key, verdict: Outcome, build: Build) -> bool | str:
        """Only that one test is run, so other faults may come and go in the range."""
        checked = checked_among(sweep_build(sweep.job, build, sweep.scope, self.bench, only=key.test), key)
        good = sweep.checked(key, sweep.builds[0])
        change = swept_change(sweep.names[key], good, checked)
        if change is not None and change.verdict is verdict:
            return True
        # A commit that refuses the case as the good end does is from before the feature came.
        return False if checked.outcome in (*JUDGED, good.outcome) else checked.reason

    def _timed_alone(self, job: Job, build: Build) -> Result:
        """A kernel may be wrong only while it is timed."""
        start = admitted([job_on(job, build)], self.settings, self.pool)
        if job.is_counted:
            return count_builds(start, [build], self.settings, self.pool)[0][0]
        return measure(start, Once(), BUILD_LIMITS, self.settings, self.pool).results[0]

    def _step(self, job: Job, before: Build, after: Build, threshold: float) -> Compared | str:
        """The two are interleaved until it is clear whether they differ by so much. A text says why they cannot."""
        start = admitted_builds(job, [before, after], self.settings, self.pool)
        baseline, candidate = time_builds(start, Steps(threshold, self.options.time), self.settings, self.pool)
        if baseline.timing and candidate.timing:
            name = self.bisection.case or ""
            return compare_timings(name, baseline.timing, candidate.timing, self.options.threshold)
        return candidate.reason or baseline.reason

    def _confirm(self, step: Compared | str, total: float, least_total: float) -> None:
        """Fresh workers show whether that one commit makes the whole difference."""
        bisection = self.bisection
        if isinstance(step, str):
            self.notes.append(f"The step could not be measured again: {step}")
            return
        bisection.step, ended = step, (bisection.culprit or "")[:8]
        if len(suspects := git.oldest_first(git.bisection_order(bisection.bad, [bisection.good]))) == 1:
            return
        bisection.spread = (step.high or 0) < max(total**CULPRITS_SHARE, least_total ** (1 - OTHERS_SHARE))
        if bisection.spread or (step.low or 0) <= 1:
            spread = f"The change is spread over several commits. {ended} is halfway through it."
            inconclusive = f"The search ended on {ended}, but its step is inconclusive; raise --time."
            self.notes.append(spread if bisection.spread else inconclusive)
            bisection.culprit, bisection.suspects = None, suspects


def bisection_text(report: Report[Bisection]) -> Iterator[str]:
    bisection = report.result

    def described(commit: str) -> str:
        return printable(f"{commit} {git.describe(commit).message}")

    def change(compared: Compared) -> str:
        return f"{compared.ratio:.3f} times as long ({compared.low:.3f} to {compared.high:.3f})"

    if bisection.total:
        case = printable(bisection.total.case)
        yield f"{case}: against the good commit, the bad one takes {change(bisection.total)}."
    yield from map(printable, report.remarks())
    if bisection.culprit:
        yield f"The culprit is {described(bisection.culprit)}"
        if bisection.step:
            yield f"With it the case takes {change(bisection.step)}."
        elif bisection.verdict:
            yield f"With it {printable(bisection.case or '')} is {verdict_text(bisection.verdict)}."
    elif bisection.step and bisection.suspects:
        yield f"`moeperf history {bisection.good[:8]}..{bisection.bad[:8]}` shows every step."
    elif bisection.suspects:
        yield "Some commits were not tested, so the culprit is one of:"
        yield from (f"  {described(commit)}" for commit in bisection.suspects)
    elif report.exit_status:
        yield "No commit was searched for."
    elif not bisection.total:
        yield "No case is newly broken, so there is nothing to find. Nothing was timed."
    else:
        yield "No case is slower or newly broken, so there is nothing to find."
