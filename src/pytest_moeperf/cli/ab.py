"""`moeperf ab`: every benchmark on two builds, interleaved."""

import re
import shutil
import sys
from argparse import ArgumentParser, Namespace
from pathlib import Path

from ..builds.git import commit_of
from ..builds.prepare import Build, kernel_as_build
from ..core.outcome import Outcome
from ..core.report import Report
from ..measure.across_builds import NOT_CORRECT, compare_timings
from ..measure.job import Job
from ..ops import operation_of
from ..runner.benchmarks import Benchmark
from ..runs.comparison import Compared, Comparison
from .across_builds.arguments import BUILD_HELP, add_accuracy, add_build_arguments, workbench
from .across_builds.findings import findings_in, notes_in, origin_in, unmatched_in
from .across_builds.sweeps import Accuracy, accuracy_of
from .across_builds.timing import BuildsRun, CaseRun, run_benchmarks
from .arguments import add_storage
from .compare import add_output_format, deliver_comparison
from .kernels import one_kernel

ROLES = ("baseline", "candidate")
LABELS = ("ab-base", "ab-new")
KERNEL = re.compile(r"([a-z_]\w*(\.[A-Za-z_]\w*)+|[\w.]+:\w+)(@.+)?")


def add_arguments(parser: ArgumentParser) -> None:
    for name in ("base", "new"):
        parser.add_argument(name, help=f"{BUILD_HELP}; or a kernel, such as kt.llamafile@m_block=16")
    add_build_arguments(parser, "BASE NEW", 90)
    add_output_format(parser)
    add_storage(parser)
    add_accuracy(parser)


def run(options: Namespace) -> int:
    texts = [options.base, options.new]
    are_kernels = all(map(_is_kernel, texts))
    if are_kernels:
        options.pytest_arguments.insert(0, f"--moe-kernel={options.new}")
        for text in texts:
            one_kernel(text)
    with workbench(options, [sys.executable] if are_kernels else texts) as bench:
        baseline, candidate = map(kernel_as_build if are_kernels else bench.prepare, texts)
        # Two kernels are not two points in one kernel's history, so their runs are not saved.
        timed = run_benchmarks(options, [baseline, candidate], () if are_kernels else LABELS, bench)
        sweeps: list[Accuracy] = []
        interrupted = timed.interrupted
        try:
            for job in _to_sweep(timed, candidate) if options.accuracy and not interrupted else ():
                sweeps.append(accuracy_of(job, baseline, candidate, bench))
        except KeyboardInterrupt:
            interrupted = True

    compared = [_compared(case, options.threshold, are_kernels) for case in timed.cases]
    comparison = Comparison(
        baseline.name,
        candidate.name,
        options.threshold,
        cases=list(filter(None, [*compared, *(sweep.objection for sweep in sweeps)])),
        unmatched=unmatched_in(timed),
        cpu=bench.collection.cpu,
        base_origin=origin_in(timed, baseline),
        new_origin=origin_in(timed, candidate),
    )
    findings, notes = findings_in(timed, bench.collection), notes_in(timed)
    for sweep in sweeps:
        findings += sweep.findings
        notes += sweep.notes
    # A path on this machine means nothing in a pull request.
    if options.format != "markdown":
        saved = zip(ROLES, timed.saved, strict=False)
        notes = [f"The {role} is saved in {path}" for role, paths in saved for path in paths] + notes
    return deliver_comparison(Report(comparison, findings, notes, options.allowed, interrupted), options)


def _is_kernel(text: str) -> bool:
    return bool(KERNEL.fullmatch(text)) and not (commit_of(text) or shutil.which(text) or Path(text).is_dir())


def _compared(case: CaseRun, threshold: float, are_kernels: bool) -> Compared | None:
    """A build is not blamed for its predecessor. Of two kernels, neither may be wrong or have a possible fault."""
    baseline, candidate = case.results.values()
    faults = {
        role: f"the {role} is wrong: {result.reason or result.possible_fault}"
        for role, result in zip(ROLES, (baseline, candidate), strict=True)
        if result.outcome in NOT_CORRECT or (are_kernels and result.possible_fault)
    }
    if "candidate" in faults or (faults and are_kernels):
        return _untimed(case.benchmark, Outcome.WRONG, "; ".join(faults.values()))
    if baseline.timing and candidate.timing:
        return compare_timings(case.benchmark.name, baseline.timing, candidate.timing, threshold)
    if faults and candidate.outcome is Outcome.CORRECT:
        return _untimed(case.benchmark, Outcome.FIXED, faults["baseline"])
    return None


def _untimed(benchmark: Benchmark, verdict: Outcome, note: str) -> Compared:
    case = benchmark.job.case
    return Compared(
        benchmark.name,
        verdict,
        note=note,
        op=case.op,
        model=case.model.title or str(case.model),
        kernel=benchmark.job.spec.title,
        format=case.format,
        tokens=case.tokens if operation_of(case).takes_ids else None,
    )


def _to_sweep(timed: BuildsRun, candidate: Build) -> list[Job]:
    """A job of each kernel that passed a timed case. One that is wrong on another needs no sweep."""
    wrong = {case.benchmark.job.spec for case in timed.cases if case.results[candidate].outcome in NOT_CORRECT}
    passed = [case.benchmark.job for case in timed.cases if case.results[candidate].outcome is Outcome.CORRECT]
    return list({job.spec: job for job in passed if job.spec not in wrong}.values())
