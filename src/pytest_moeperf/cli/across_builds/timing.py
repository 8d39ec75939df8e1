"""Timing a project's benchmarks on several builds, for `ab`, `history` and `bisect`."""

from argparse import Namespace
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path

from ...builds.prepare import Build
from ...core.clock import running_time
from ...core.errors import Interrupted
from ...core.outcome import Outcome
from ...measure.across_builds import (
    admitted_builds,
    count_builds,
    formats_on,
    refused,
    time_builds,
    with_blame_for_loading,
)
from ...measure.job import Job
from ...measure.results import Result
from ...measure.same_code import LoadedBuilds, loaded_builds
from ...runner.benchmarks import Benchmark, Untimed, run_test_bodies
from ...stats.rules import Steps
from ..arguments import warn
from .arguments import Workbench
from .saving import BuildJournal

SAME_CODE = "both builds would run the same code"


@dataclass(frozen=True)
class CaseRun:
    """One benchmark on all the builds."""

    benchmark: Benchmark
    results: Mapping[Build, Result]
    loaded: LoadedBuilds = field(default_factory=LoadedBuilds)
    interrupted: bool = False


@dataclass(frozen=True)
class BuildsRun:
    cases: Sequence[CaseRun]
    untimed: Sequence[Untimed]
    dropped_formats: Mapping[str, Job]
    """By label, a job in each format that an earlier build takes and the last does not."""
    saved: Sequence[Sequence[Path]]
    """The files of each build that has a label."""
    unsaved: Sequence[str]
    """Why a file could not be written."""
    interrupted: bool


def run_benchmarks(options: Namespace, builds: Sequence[Build], labels: Sequence[str], bench: Workbench) -> BuildsRun:
    """Each build with a label is saved as a run under that label. After Ctrl-C, what was finished is kept."""
    tests = run_test_bodies(bench.collection, builds, bench.runner, bench.pool)
    benchmarks = [test for test in tests if isinstance(test, Benchmark)]
    journals = {
        build: BuildJournal(bench.collection, build, label, is_last=build is builds[-1])
        for build, label in zip(builds, labels, strict=False)
    }
    cases: list[CaseRun] = []
    dropped_formats: dict[str, Job] = {}
    try:
        for case in _timed_in_order(benchmarks, builds, options, bench):
            cases.append(case)
            for build, journal in journals.items():
                journal.add(case.benchmark, case.results[build])
            if case.interrupted:
                raise KeyboardInterrupt
        dropped_formats = _dropped_formats(benchmarks, builds, bench)
        interrupted = False
    except KeyboardInterrupt:
        interrupted = True
    return BuildsRun(
        cases=cases,
        untimed=[test for test in tests if isinstance(test, Untimed)],
        dropped_formats=dropped_formats,
        saved=[journal.finish(complete=not interrupted) for journal in journals.values()],
        unsaved=[problem for journal in journals.values() for problem in journal.problems()],
        interrupted=interrupted,
    )


def _timed_in_order(
    benchmarks: Sequence[Benchmark], builds: Sequence[Build], options: Namespace, bench: Workbench
) -> Iterator[CaseRun]:
    """A case may use the time that earlier ones left."""
    count, progress, warned = len(benchmarks), bench.pool.progress, set[str]()
    progress.total, end = count, running_time() + options.time * count
    for place, benchmark in enumerate(benchmarks):
        progress.subject = benchmark.name
        if benchmark.body.outcome is Outcome.WRONG:
            yield _failed_in_its_body(benchmark, builds)
        elif benchmark.job.is_counted:
            yield _counted(benchmark, builds, Outcome.UNCHECKED in options.allowed, bench)
        else:
            rule = Steps(options.threshold, options.time, count).within(end - running_time(), count - place)
            yield _timed(benchmark, builds, rule, Outcome.UNCHECKED in options.allowed, warned, bench)
        progress.advance(1)


def _failed_in_its_body(benchmark: Benchmark, builds: Sequence[Build]) -> CaseRun:
    not_run = Result(benchmark.job, Outcome.UNMEASURED, "the test failed on another build")
    return CaseRun(benchmark, {build: benchmark.bodies.get(build, not_run) for build in builds})


def _counted(benchmark: Benchmark, builds: Sequence[Build], even_one_binary: bool, bench: Workbench) -> CaseRun:
    settings, pool = bench.settings, bench.pool
    start = admitted_builds(benchmark.job, builds, settings, pool)
    results, loaded = count_builds(start, builds, settings, pool)
    if loaded.are_one_binary and not even_one_binary:
        results = list(refused(start, SAME_CODE, settings, pool).results)
    return CaseRun(benchmark, dict(zip(builds, with_blame_for_loading(results), strict=True)), loaded)


def _timed(
    benchmark: Benchmark,
    builds: Sequence[Build],
    rule: Steps,
    even_one_binary: bool,
    warned: set[str],
    bench: Workbench,
) -> CaseRun:
    settings, pool = bench.settings, bench.pool
    start = admitted_builds(benchmark.job, builds, settings, pool)
    ready = {builds[number]: start.results[number].job for number in start.evidence.running}
    loaded = loaded_builds(ready, pool)
    # The user may want to stop here and build, rather than wait for the timing.
    for warning in sorted(set(loaded.warnings) - warned):
        warn(warning)
        warned.add(warning)
    if loaded.are_one_binary and not even_one_binary:
        start = refused(start, SAME_CODE, settings, pool)
    try:
        results, interrupted = time_builds(start, rule, settings, pool), False
    except Interrupted as interruption:
        results, interrupted = interruption.finished, True
    return CaseRun(benchmark, dict(zip(builds, with_blame_for_loading(results), strict=True)), loaded, interrupted)


def _dropped_formats(benchmarks: Sequence[Benchmark], builds: Sequence[Build], bench: Workbench) -> dict[str, Job]:
    """Cases come from the checkout, so those of a format that its adapter no longer lists are never collected."""
    if builds[0].kernel:
        return {}
    dropped, chosen = {}, bench.settings.formats
    for job in {benchmark.job.spec: benchmark.job for benchmark in benchmarks}.values():
        offered = list(filter(None, (formats_on(job, build, bench.pool) for build in builds)))
        for name in dict.fromkeys(name for formats in offered for name in formats):
            if name not in offered[-1] and (name in chosen or not chosen):
                dropped[f"{job.case.op}-{job.spec.name}-{name}"] = Job(replace(job.case, format=name), job.spec)
    return dropped
