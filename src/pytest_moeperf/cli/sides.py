"""Timing a project's benchmarks on several builds, for `ab`, `history` and `bisect`."""

from argparse import Namespace
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from itertools import pairwise
from pathlib import Path

from ..builds.sides import Side
from ..core.clock import running_time
from ..core.errors import FailureKind, Interrupted, KernelFailure, headline
from ..core.outcome import Ground, Outcome, never_ran
from ..measure.job import Job
from ..measure.pool import WorkerPool
from ..measure.results import Result, tried
from ..measure.same_code import code_of, is_same, origin_of, why_not_built
from ..measure.sides import NOT_RIGHT, admitted_sides, on_side, refused, time_sides
from ..plugin.finding import Benchmark, Found, find_benchmarks
from ..runs.losses import Unmatched
from ..stats.rules import Steps
from .arguments import warn
from .side_saving import SideJournal


@dataclass
class SidesRun:
    found: Found
    results: list[tuple[Benchmark, list[Result]]] = field(default_factory=list)
    """The benchmarks that two sides could run, or that one got wrong."""
    lost: dict[str, Job] = field(default_factory=dict)
    """By name, the cases that some side could run and a later one could not."""
    notes: list[str] = field(default_factory=list)
    origins: dict[Side, str] = field(default_factory=dict)
    """The commit and the code that each side turned out to run."""
    saved: list[list[Path]] = field(default_factory=list)
    """The files of each side that has a label."""
    interrupted: bool = False

    def interrupt(self) -> None:
        self.interrupted = True
        self.found.problems["The command was interrupted, so its result is not complete."] = Outcome.BROKEN


def run_benchmarks(options: Namespace, sides: Sequence[Side], labels: Sequence[str], pool: WorkerPool) -> SidesRun:
    """Each side with a label is saved as a run under that label. After Ctrl-C, what was finished is kept."""
    found = find_benchmarks(options.search, sides, pool)
    run, attempts, count = SidesRun(found), list(found.skipped), len(found.benchmarks)
    runs = [SideJournal(found, side, label, side is sides[-1]) for side, label in zip(sides, labels, strict=False)]
    pool.progress.total, end = count, running_time() + options.time * count
    try:
        for place, benchmark in enumerate(found.benchmarks):
            pool.progress.subject = benchmark.name
            rule = Steps(options.threshold, options.time, count).within(end - running_time(), count - place)
            results = _results(run, benchmark, sides, rule, options, pool)
            pool.progress.advance(1)
            _note_gaps(run, benchmark, dict(zip(sides, results, strict=True)))
            attempts += tried(results)
            for saved, result in zip(runs, results, strict=False):
                saved.add(benchmark, result)
            if run.interrupted:
                raise KeyboardInterrupt
        if not sides[0].kernel:
            _note_dropped_formats(run, sides, pool)
        # A build that is stale or does not load has been named as the cause already.
        if Outcome.UNCHECKED not in found.problems.values():
            found.problems |= never_ran(found.settings.named, attempts)
    except KeyboardInterrupt:
        run.interrupt()
    run.saved = [saved.finish(not run.interrupted) for saved in runs]
    return run


def _results(
    run: SidesRun, benchmark: Benchmark, sides: Sequence[Side], rule: Steps, options: Namespace, pool: WorkerPool
) -> list[Result]:
    job, settings = benchmark.job, run.found.settings
    if benchmark.failure and benchmark.failure[1].kind is not FailureKind.UNUSABLE:
        side, failure = benchmark.failure
        wrong, other = Result(job, Outcome.WRONG, headline(failure)), f"the test failed on {side.name}"
        return [wrong if each is side else Result(job, Outcome.UNMEASURED, other) for each in sides]
    start = admitted_sides(job, sides, settings, pool)
    ready = {sides[n]: start.results[n].job for n in start.evidence.running if not sides[n].kernel}
    if _is_one_binary(run, ready, pool) and Outcome.UNCHECKED not in options.allowed:
        start = refused(start, "the sides would run the same code", settings, pool)
    try:
        results = time_sides(start, rule, settings, pool)
    except Interrupted as interruption:
        results = interruption.finished
        run.interrupt()
    # A build that does not load is wrong only if an earlier one shows that it could have.
    for number, side in enumerate(sides):
        if results[number].outcome is not Outcome.BROKEN:
            break
        remedy = " Files that git ignores are not copied, so a compiled kernel needs a --build." * bool(side.checkout)
        run.found.problems[f"On {side.name}: {results[number].reason}{remedy}"] = Outcome.UNCHECKED
        results[number] = Result(results[number].job, Outcome.UNMEASURED)
    return results


def _is_one_binary(run: SidesRun, jobs: Mapping[Side, Job], pool: WorkerPool) -> bool:
    """Notes what the sides really load. It is true if that is always the same, although the commits differ."""
    codes = {side: code for side, job in jobs.items() if len(jobs) > 1 and (code := code_of(job, pool))}
    for side, job in jobs.items():
        run.origins.setdefault(side, origin_of(side, codes.get(side), pool.usable_library(job).commit))
    blind = []
    for base, new in pairwise(codes):
        name, same = jobs[new].spec.name, is_same(codes[base], codes[new])
        if reason := why_not_built((base, new), (codes[base], codes[new])):
            run.found.problems[f"{name}: {reason}"] = Outcome.UNCHECKED
        elif same and (note := f"{new.name} loads the same code for {name} as {base.name}.") not in run.notes:
            run.notes.append(note)
            if new.build:
                warn(f"{note} Has it been built since your last edit?")
        blind.append(bool(reason) and same)
    return bool(blind) and all(blind)


def _note_gaps(run: SidesRun, benchmark: Benchmark, results: Mapping[Side, Result]) -> None:
    """A case is lost where a side refuses what the one before it could run, unless the machine is to blame."""
    found, name, earlier = run.found, benchmark.name, len(run.found.unmatched)
    could_run = False
    for side, each in results.items():
        if each.outcome is Outcome.STOPPED:
            found.problems[f"{name} was not judged on {side.name}: {each.reason}"] = Outcome.STOPPED
        elif each.outcome is Outcome.UNCHECKED:
            found.unchecked.setdefault(name, each.reason)
            found.unmatched.append(Unmatched(name, f"on {side.name}: {each.reason}"))
        elif could_run and side.build and each.refusal and each.refusal.ground is Ground.UNAVAILABLE:
            found.problems[f"{side.name} does not seem to hold a build: {each.reason}"] = Outcome.UNCHECKED
        elif each.refusal and (could_run or len(found.unmatched) == earlier):
            found.unmatched.append(Unmatched(name, f"on {side.name}: {each.reason}", could_run))
            run.lost |= {name: benchmark.job} if could_run else {}
        could_run = each.outcome is Outcome.RIGHT or (could_run and each.outcome is not Outcome.REFUSED)
    if any(each.timing or each.outcome in NOT_RIGHT for each in results.values()):
        run.results.append((benchmark, [*results.values()]))


def _note_dropped_formats(run: SidesRun, sides: Sequence[Side], pool: WorkerPool) -> None:
    """Cases come from the checkout, so those of a format that its adapter no longer lists are never collected."""
    for spec, case in {benchmark.job.spec: benchmark.job.case for benchmark in run.found.benchmarks}.items():
        offered = [formats for side in sides if (formats := formats_on(Job(case, spec), side, pool))]
        for name in dict.fromkeys(name for formats in offered for name in formats):
            if name not in offered[-1] and name in (run.found.settings.formats or [name]):
                run.lost[label := f"{case.op}-{spec.name}-{name}"] = Job(replace(case, format=name), spec)
                run.found.unmatched.append(Unmatched(label, "the new side no longer takes the format", True))


def formats_on(job: Job, side: Side, pool: WorkerPool) -> tuple[str, ...]:
    """There are none if the side's library cannot be used."""
    with suppress(KernelFailure):
        return pool.usable_library(Job(job.case, on_side(job.spec, side))).formats
    return ()
