"""The accuracy sweep of each kernel on every build, for `ab`, `history` and `bisect`."""

from argparse import Namespace
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property

from ...builds.prepare import Build
from ...core.outcome import Ground, Outcome
from ...core.report import Finding, could_not_run
from ...measure.across_builds import JUDGED, as_declared_by, spec_on, with_baselines
from ...measure.job import Job
from ...measure.results import Result
from ...measure.sweeps import Scope
from ...runner.accuracy import Key, SweptTest, few_experts, sweep
from ...runs.compared import Compared
from ...runs.comparison import SweepTally
from ...runs.correctness import Checked, correctness_change
from .arguments import Workbench
from .timing import BuildsRun

NOT_RUN = Checked(Outcome.UNMEASURED)
UNDECLARED = Checked(Outcome.REFUSED, "its adapter does not declare the format or a feature of the case")


@dataclass(frozen=True)
class KernelSweep:
    """One kernel's sweep. Each build gets the tests of all that its own adapter declares."""

    job: Job
    scope: Scope
    tests: Mapping[Build, Mapping[Key, SweptTest]]
    """For each build that has the kernel, its tests by their keys."""
    builds: Sequence[Build]

    @cached_property
    def names(self) -> dict[Key, str]:
        return {key: test.name for tests in self.tests.values() for key, test in tests.items()}

    def change(self, key: Key, baseline: Build, candidate: Build) -> Compared | None:
        return swept_change(self.names[key], self.checked(key, baseline), self.checked(key, candidate))

    def checked(self, key: Key, build: Build) -> Checked:
        return checked_among(self.tests[build], key) if build in self.tests else NOT_RUN

    def steps(self) -> Iterator[tuple[Build, Build, Compared]]:
        """Each change from one build to the next."""
        for key in self.names:
            outcomes = {build: self.checked(key, build).outcome for build in self.builds}
            for baseline, candidate in with_baselines(outcomes):
                if change := self.change(key, baseline, candidate):
                    yield baseline, candidate, change

    def tally(self) -> SweepTally:
        """The last build against the first."""
        first, last = self.builds[0], self.builds[-1]
        counts: Counter[Outcome] = Counter()
        for key in self.names:
            if change := self.change(key, first, last):
                counts[change.verdict] += 1
            elif self.checked(key, last).outcome is Outcome.CORRECT:
                counts[Outcome.CORRECT] += 1
        return SweepTally(self.job.spec.title, self.job.case.op, self.scope.sweep, dict(counts))

    def findings(self) -> list[Finding]:
        """What kept it from judging."""
        name = self.job.spec.name
        checks = [(test, build) for build, tests in self.tests.items() for test in tests.values()]
        for test, build in checks:
            if test.checked.outcome in (Outcome.BROKEN, Outcome.STOPPED):
                message = f"The accuracy sweep could not check {name} on {build.name}: {test.checked.reason}"
                return [Finding(test.checked.outcome, message)]
        unchecked = {test.key: test.checked.reason for test, _ in checks if test.checked.outcome is Outcome.UNCHECKED}
        if unchecked:
            return could_not_run(list(unchecked.values()), f"of the accuracy sweep of {name}")
        latest = list(self.tests[self.builds[-1]].values())
        if _takes_none(latest):
            reason = latest[-1].checked.reason if latest else "it has no test for this kernel"
            return [Finding(Outcome.UNCHECKED, f"The accuracy sweep could not check {name}: {reason}")]
        return []

    def notes(self) -> list[str]:
        if not self.scope.models:
            return []
        name = self.job.spec.name
        return [f"The accuracy sweep checked nothing of {name} at its own shapes, so it ran at the timed widths."]


def checked_among(tests: Mapping[Key, SweptTest], key: Key) -> Checked:
    """A test that ended without a verdict has one result for all its cases."""
    if key in tests:
        return tests[key].checked
    whole = tests.get(Key(key.test))
    if whole and whole.checked.outcome is not Outcome.REFUSED:
        return NOT_RUN
    has_other_cases = not key.case and any(other.test == key.test for other in tests)
    return NOT_RUN if has_other_cases else UNDECLARED


def swept_change(name: str, baseline: Checked, candidate: Checked) -> Compared | None:
    """To refuse a case that was wrong is a fair answer to a bug. To refuse one that was correct loses it."""
    if baseline.outcome in JUDGED and candidate.outcome is Outcome.REFUSED:
        verdict = Outcome.LOST if baseline.outcome is Outcome.CORRECT else Outcome.REFUSED
        return Compared(name, verdict, note=candidate.reason, swept=True)
    change = correctness_change(name, baseline, candidate)
    return replace(change, swept=True) if change else None


def run_sweeps(options: Namespace, timed: BuildsRun, bench: Workbench) -> tuple[list[KernelSweep], bool]:
    """The sweeps that were finished, and whether the command has been interrupted."""
    sweeps: list[KernelSweep] = []
    try:
        for job, results in _kernels_that_ran(timed) if options.accuracy and not timed.interrupted else ():
            sweeps.append(_sweep_builds(job, results, bench))
    except KeyboardInterrupt:
        return sweeps, True
    return sweeps, timed.interrupted


def sweep_build(job: Job, build: Build, scope: Scope, bench: Workbench, only: str = "") -> dict[Key, SweptTest]:
    spec = as_declared_by(build, job, bench.pool)
    bench.pool.progress.subject = f"the accuracy sweep of {spec.title} on {build.name}"
    return {test.key: test for test in sweep(spec, scope, bench.settings, bench.runner, bench.pool, only=only)}


def _kernels_that_ran(timed: BuildsRun) -> list[tuple[Job, Mapping[Build, Result]]]:
    """A case of each kernel that the last build ran. One that it alone gets wrong has failed, and needs no sweep."""
    ran, failed = {}, set()
    for case in timed.cases:
        *earlier, latest = case.results.values()
        if latest.outcome is Outcome.WRONG and all(result.outcome is not Outcome.WRONG for result in earlier):
            failed.add(case.benchmark.job.spec)
        elif latest.outcome in JUDGED and _has_the_kernel(latest):
            ran[case.benchmark.job.spec] = case.benchmark.job, case.results
    return [kernel for spec, kernel in ran.items() if spec not in failed]


def _has_the_kernel(result: Result) -> bool:
    is_missing = result.refusal and result.refusal.ground is Ground.UNAVAILABLE
    return not (is_missing or result.does_not_load)


def _sweep_builds(job: Job, results: Mapping[Build, Result], bench: Workbench) -> KernelSweep:
    """A kernel that takes none of the sweep's shapes is swept at the widths of its timed case."""
    *earlier, last = results
    scope = Scope(bench.collection.sweep, bench.settings.scope.seed)
    latest = sweep_build(job, last, scope, bench)
    if _takes_none(list(latest.values())):
        scope = replace(scope, models=(few_experts(job.case.model),))
        latest = sweep_build(job, last, scope, bench)
    # A rival's bugs excuse nothing, so only builds and settings of this very kernel are its baselines.
    baselines = [
        build for build in earlier if _has_the_kernel(results[build]) and spec_on(job.spec, build).name == job.spec.name
    ]
    tests = {build: sweep_build(job, build, scope, bench) for build in baselines}
    return KernelSweep(job, scope, {**tests, last: latest}, list(results))


def _takes_none(tests: Sequence[SweptTest]) -> bool:
    return all(test.checked.outcome in (Outcome.REFUSED, Outcome.KNOWN_FAULT) for test in tests)
