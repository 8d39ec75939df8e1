"""One job on several builds, which are interleaved."""

import math
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

import numpy as np

from ..builds.prepare import Build
from ..core.errors import FailureKind, Interrupted, KernelFailure, NotEmulated
from ..core.memory import PROCESSES, SERVER
from ..core.outcome import Ground, Outcome
from ..kernels.declared import declarations_of
from ..kernels.registry import select
from ..kernels.spec import KernelSpec
from ..runs.compared import Compared
from ..runs.comparison import compare_results
from ..runs.correctness import Checked
from ..runs.saved import SavedResult
from ..stats.evidence import Evidence
from ..stats.rules import Steps, steps_of
from ..worker.host import Host
from ..worker.loaded_code import LoadedCode
from .admission import Refusal
from .checks import Check, check
from .counting import count
from .job import NO_KERNEL, Job, memory_together
from .measurement import Measurement, admitted, measure
from .pool import WorkerPool
from .results import Result, Timing, classify
from .same_code import LoadedBuilds, compare_code
from .settings import Settings
from .timing import BRIEF

# Waiting for free cores in one repetition may take this share of the time. Timing needs the rest.
WAITING_SHARE = 0.05
# A build that has become far slower would take many minutes over a rotation that was planned for a fast kernel. Five
# seconds is far longer than a repetition times it for.
BUILD_LIMITS = replace(BRIEF, checking=5)
NOT_CORRECT = (Outcome.WRONG, Outcome.KNOWN_FAULT)
"""A kernel with one of these is wrong, since a known fault is no excuse beside a rival."""
JUDGED = (Outcome.CORRECT, Outcome.WRONG)
FATAL = (FailureKind.CRASH, FailureKind.HANG)
UNJUDGED = (Outcome.REFUSED, Outcome.UNCHECKED, Outcome.BROKEN, Outcome.STOPPED)
"""The kernel's result was never seen."""


def spec_on(spec: KernelSpec, build: Build) -> KernelSpec:
    if build.kernel:
        # A kernel without this operation is refused later, with the reason.
        rivals = select([build.kernel])
        rival = next((rival for rival in rivals if rival.adapter.operation == spec.adapter.operation), rivals[0])
        spec = replace(rival, process=spec.process)
    if build.checkout is None:
        return spec.with_process(python=build.python, folder=None, build=build.folder, environment=())
    here = build.checkout.counterpart(Path.cwd())
    folder = here if here.is_dir() else build.checkout.worktree
    return spec.with_process(python=build.python, folder=folder, build=None, environment=(("PYTHONPATH", ""),))


def job_on(job: Job, build: Build) -> Job:
    return Job(job.case, spec_on(job.spec, build))


def formats_on(job: Job, build: Build, pool: WorkerPool) -> tuple[str, ...]:
    """There are none if the build's library cannot be used."""
    with suppress(KernelFailure, NotEmulated):
        return pool.usable_library(job_on(job, build)).formats
    return ()


def as_declared_by(build: Build, job: Job, pool: WorkerPool) -> KernelSpec:
    """The kernel with the formats and features of that build's own adapter, so that it gets that build's tests."""
    on_build = job_on(job, build)
    with suppress(KernelFailure, NotEmulated):
        declarations = pool.usable_library(on_build).declarations
        if declarations != declarations_of(on_build.spec.adapter):
            return on_build.spec.with_parameters(**dict(declarations))
    return on_build.spec


def start_workers(job: Job, builds: Sequence[Build], settings: Settings, pool: WorkerPool) -> None:
    """The interpreters of all builds stay if they leave half of the memory for the kernels. Starting takes seconds."""
    pool.most_servers = len(builds) if PROCESSES + SERVER * len(builds) <= settings.budget / 2 else 2
    for build in builds[-int(pool.most_servers) :] if job.spec is not NO_KERNEL else ():
        pool.worker(job_on(job, build)).warm_up()


def admitted_builds(job: Job, builds: Sequence[Build], settings: Settings, pool: WorkerPool) -> Measurement:
    start = admitted([job_on(job, build) for build in builds], settings, pool)
    if len(start.evidence.running) > 1 and job.takes_the_gpu:
        reason = "builds cannot be interleaved on a GPU in exclusive-process mode; `nvidia-smi -c DEFAULT` changes that"
        return refused(start, reason, settings, pool, Ground.BLOCKED)
    return start


def refused(
    start: Measurement, reason: str, settings: Settings, pool: WorkerPool, ground: Ground = Ground.UNSUPPORTED
) -> Measurement:
    """No build is to run. Those that cannot anyway keep their own reasons."""
    refusal = Refusal(ground, reason)
    results = [
        result if result.outcome in UNJUDGED else classify(result.job, refusal, settings, pool)
        for result in start.results
    ]
    return Measurement(results, Evidence(()))


def time_builds(start: Measurement, rule: Steps, settings: Settings, pool: WorkerPool) -> list[Result]:
    """A result for each build. One that had no other to be interleaved with is only checked, and has no time."""
    jobs = [start.results[number].job for number in start.evidence.running]
    limits = replace(BUILD_LIMITS, patience=WAITING_SHARE * rule.seconds)
    # The two builds of a step must be interleaved, even where two do not fit.
    room = max([settings.budget - SERVER * int(pool.most_servers - 2), *map(memory_together, steps_of(jobs))])
    try:
        results = measure(start, rule, limits, replace(settings, budget=room), pool).paired(rule.risk)
    except Interrupted as interruption:
        finished = interruption.finished.paired(rule.risk)
        raise Interrupted(
            [done if done.timing and done.timing.row.paired else replace(done, timing=None) for done in finished]
        ) from None
    if sum(bool(result.timing) for result in results) > 1:
        return results
    return [_only_checked(result, settings, pool) for result in results]


def count_builds(
    start: Measurement, builds: Sequence[Build], settings: Settings, pool: WorkerPool
) -> tuple[list[Result], LoadedBuilds]:
    """A result for each build, and what they loaded. An emulated call is slow, so the counted one shows that too."""
    results, jobs, codes = list(start.results), dict[Build, Job](), dict[Build, LoadedCode]()
    for number in start.evidence.running:
        build, job = builds[number], results[number].job
        # An earlier kernel in this worker would have left its own imports.
        pool.restart(job)
        results[number] = count(job, settings, pool)
        # Two kernels or settings come from one build.
        if not build.kernel:
            jobs[build] = job
        if results[number].counted and not build.kernel:
            codes[build] = pool.worker(job).call(Host.code)
    return results, compare_code(jobs, codes, pool)


def with_blame_for_loading(results: Sequence[Result]) -> list[Result]:
    """A build whose library does not load is wrong if an earlier one shows that it could have."""
    blamed, one_loaded = [], False
    for result in results:
        is_broken = result.outcome is Outcome.BROKEN
        blamed.append(replace(result, outcome=Outcome.WRONG) if is_broken and one_loaded else result)
        one_loaded = one_loaded or not is_broken
    return blamed


def _only_checked(result: Result, settings: Settings, pool: WorkerPool) -> Result:
    if result.outcome is Outcome.UNMEASURED:
        return classify(result.job, check(result.job, pool, seconds=BUILD_LIMITS.checking), settings, pool)
    return replace(result, timing=None)


def with_baselines(outcomes: Mapping[Build, Outcome]) -> Iterator[tuple[Build, Build]]:
    """Each build after the first, behind the one that it answers to: the latest that ran the case or refused it."""
    baseline, *others = outcomes
    for build in others:
        yield baseline, build
        if outcomes[build] in (*JUDGED, Outcome.REFUSED):
            baseline = build


def checked_in(outcome: Outcome, reason: str, checks: Sequence[Check]) -> Checked:
    """Its error comes from the verdicts against the reference that explain the outcome."""
    against_reference = [made for made in checks if made.token_counts and made.arithmetic]
    verdicts = [verdict for made in against_reference for verdict in made.verdicts]
    errors = [verdict.rel_error for verdict in verdicts if outcome is Outcome.CORRECT or verdict.problems]
    # A crash leaves no more of an output than a NaN does.
    errors += [math.inf for made in checks if made.failure and made.failure.kind in FATAL]
    arithmetic = str(against_reference[0].arithmetic) if against_reference else None
    return Checked(outcome, reason, max(errors, default=None), arithmetic)


def checked_of(result: Result) -> Checked:
    outcome = Outcome.WRONG if result.outcome in NOT_CORRECT else result.outcome
    checked = checked_in(outcome, result.reason, [result.check] if result.check else [])
    return replace(checked, loads=not result.does_not_load)


def compare_timings(name: str, baseline: Timing, candidate: Timing, threshold: float) -> Compared:
    """This is the comparison that `moeperf compare` makes of the saved runs, so the two always agree."""
    before, after = ([SavedResult(name, timing.row, np.empty(0))] for timing in (baseline, candidate))
    return compare_results(before, after, threshold)
