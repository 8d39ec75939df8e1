"""What a run on several builds shows besides its times: the cases that were lost, and all that could not be judged."""

from collections.abc import Iterator

from ...builds.prepare import Build
from ...core.outcome import Ground, Outcome
from ...core.report import Finding, could_not_run, never_ran
from ...measure.job import Job
from ...measure.results import Result, tried
from ...plugin.record import tried_by
from ...plugin.requirements import why_left_out
from ...runner.collection import Collection
from ...runs.losses import Unmatched
from .timing import BuildsRun, CaseRun

NEEDS_A_BUILD = "Files that git ignores are not copied, so a compiled kernel needs a --build."


def unmatched_in(run: BuildsRun) -> list[Unmatched]:
    """The benchmarks that some build has no time for, although it is not wrong."""
    unmatched = [
        Unmatched(test.name, "the test itself failed" if test.outcome is Outcome.BROKEN else test.reason)
        for test in run.untimed
        if test.outcome is not Outcome.STOPPED
    ]
    for case in run.cases:
        unmatched += _gaps(case)
    for label in run.dropped_formats:
        unmatched.append(Unmatched(label, "the candidate no longer takes the format", lost=True))
    return unmatched


def lost_in(run: BuildsRun) -> dict[str, Job]:
    """By name, the cases that some build could run and a later one could not."""
    lost = {case.benchmark.name: case.benchmark.job for case in run.cases if any(gap.lost for gap in _gaps(case))}
    return {**lost, **run.dropped_formats}


def origin_in(run: BuildsRun, build: Build) -> str:
    """The commit and the code that a build turned out to run."""
    return next((case.loaded.origins[build] for case in run.cases if build in case.loaded.origins), "")


def notes_in(run: BuildsRun) -> list[str]:
    return [note for case in run.cases for note in case.loaded.notes]


def findings_in(run: BuildsRun, collection: Collection) -> list[Finding]:
    of_builds = [finding for case in run.cases for finding in _findings_of_builds(case)]
    findings = [*could_not_run(_reasons_unchecked(run)), *collection.findings, *of_builds]
    for test in run.untimed:
        if test.outcome is Outcome.STOPPED:
            findings.append(Finding(Outcome.STOPPED, f"The machine stopped {test.name}: {test.reason}"))
        elif test.outcome is Outcome.BROKEN:
            findings.append(Finding(Outcome.BROKEN, f"{test.name} is a broken test: {test.reason}"))
    # A build that is stale or does not load has been named as the cause already.
    if not run.interrupted and not any(finding.outcome is Outcome.UNCHECKED for finding in of_builds):
        attempts = list(tried_by(test.record for test in run.untimed if test.record.skip))
        attempts += tried(result for case in run.cases for result in case.results.values())
        findings += never_ran(collection.settings.named, attempts)
    records = [*(case.benchmark.record for case in run.cases), *(test.record for test in run.untimed)]
    for wanted in () if run.interrupted else collection.required:
        if reason := why_left_out(wanted, records):
            findings.append(Finding(Outcome.UNMET, f"{wanted} is required, but {reason}"))
    return findings + [Finding(Outcome.BROKEN, problem) for problem in run.unsaved]


def _reasons_unchecked(run: BuildsRun) -> list[str]:
    """One for each case that applies and could not run."""
    reasons = [test.reason for test in run.untimed if test.outcome is Outcome.UNCHECKED]
    for case in run.cases:
        reasons += [result.reason for result in case.results.values() if result.outcome is Outcome.UNCHECKED][:1]
    return reasons


def _findings_of_builds(case: CaseRun) -> Iterator[Finding]:
    for reason in case.loaded.stale:
        yield Finding(Outcome.UNCHECKED, reason)
    for build, result, ran_before in _in_order(case):
        if result.outcome is Outcome.STOPPED:
            yield Finding(Outcome.STOPPED, f"{case.benchmark.name} was not judged on {build.name}: {result.reason}")
        elif result.outcome is Outcome.BROKEN:
            problem = f"On {build.name}: {result.reason}"
            yield Finding(Outcome.UNCHECKED, f"{problem} {NEEDS_A_BUILD}" if build.checkout else problem)
        elif ran_before and _is_empty_folder(build, result):
            yield Finding(Outcome.UNCHECKED, f"{build.name} does not seem to hold a build: {result.reason}")


def _gaps(case: CaseRun) -> list[Unmatched]:
    """A case is lost where a build refuses what the one before it could run, unless the machine is to blame."""
    gaps: list[Unmatched] = []
    for build, result, ran_before in _in_order(case):
        if result.refusal is None or (ran_before and _is_empty_folder(build, result)):
            continue
        is_lost = ran_before and result.outcome is Outcome.REFUSED
        # Builds that all refuse a case need only one line.
        if is_lost or result.outcome is Outcome.UNCHECKED or not gaps:
            gaps.append(Unmatched(case.benchmark.name, f"on {build.name}: {result.reason}", is_lost))
    return gaps


def _in_order(case: CaseRun) -> Iterator[tuple[Build, Result, bool]]:
    """Each build and its result, and whether an earlier build ran the case and none has refused it since."""
    ran_before = False
    for build, result in case.results.items():
        yield build, result, ran_before
        if result.outcome in (Outcome.CORRECT, Outcome.REFUSED):
            ran_before = result.outcome is Outcome.CORRECT


def _is_empty_folder(build: Build, result: Result) -> bool:
    return bool(build.folder and result.refusal and result.refusal.ground is Ground.UNAVAILABLE)
