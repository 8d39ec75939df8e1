"""`moeperf ab`: every benchmark on two builds, interleaved."""

import re
import shutil
import sys
from argparse import ArgumentParser, Namespace
from pathlib import Path

from ..builds.git import commit_of
from ..builds.sides import Side, kernel_side
from ..core.outcome import Outcome
from ..core.report import Report
from ..measure.job import Job
from ..measure.sides import NOT_RIGHT, compare_timings
from ..ops import operation_of
from ..runner.benchmarks import Benchmark
from ..runs.comparison import Compared, Comparison
from .arguments import add_storage
from .compare import add_output_format, deliver_comparison
from .kernels import one_kernel
from .side_arguments import SIDE, add_accuracy, add_side_arguments, workbench
from .side_findings import findings_in, notes_in, origin_in, unmatched_in
from .side_sweeps import Accuracy, accuracy_of
from .sides import CaseRun, SidesRun, run_benchmarks

ROLES = ("baseline", "candidate")
LABELS = ("ab-base", "ab-new")
KERNEL = re.compile(r"([a-z_]\w*(\.[A-Za-z_]\w*)+|[\w.]+:\w+)(@.+)?")


def add_arguments(parser: ArgumentParser) -> None:
    for name in ("base", "new"):
        parser.add_argument(name, help=f"{SIDE}; or a kernel, such as kt.llamafile@m_block=16")
    add_side_arguments(parser, "BASE NEW", 90)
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
        base, new = map(kernel_side if are_kernels else bench.build, texts)
        # Two kernels are not two points in one kernel's history, so their runs are not saved.
        timed = run_benchmarks(options, [base, new], () if are_kernels else LABELS, bench)
        sweeps: list[Accuracy] = []
        interrupted = timed.interrupted
        try:
            for job in _to_sweep(timed, new) if options.accuracy and not interrupted else ():
                sweeps.append(accuracy_of(job, base, new, bench))
        except KeyboardInterrupt:
            interrupted = True

    compared = [_compared(case, options.threshold, are_kernels) for case in timed.cases]
    comparison = Comparison(
        base.name,
        new.name,
        options.threshold,
        cases=list(filter(None, [*compared, *(sweep.objection for sweep in sweeps)])),
        unmatched=unmatched_in(timed),
        cpu=bench.collection.cpu,
        base_origin=origin_in(timed, base),
        new_origin=origin_in(timed, new),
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
    base, new = case.results.values()
    faults = {
        role: f"the {role} is wrong: {result.reason or result.possible_fault}"
        for role, result in zip(ROLES, (base, new), strict=True)
        if result.outcome in NOT_RIGHT or (are_kernels and result.possible_fault)
    }
    if "candidate" in faults or (faults and are_kernels):
        return _untimed(case.benchmark, Outcome.WRONG, "; ".join(faults.values()))
    if base.timing and new.timing:
        return compare_timings(case.benchmark.name, base.timing, new.timing, threshold)
    if faults and new.outcome is Outcome.RIGHT:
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


def _to_sweep(timed: SidesRun, new: Side) -> list[Job]:
    """A job of each kernel that passed a timed case. One that is wrong on another needs no sweep."""
    wrong = {case.benchmark.job.spec for case in timed.cases if case.results[new].outcome in NOT_RIGHT}
    passed = [case.benchmark.job for case in timed.cases if case.results[new].outcome is Outcome.RIGHT]
    return list({job.spec: job for job in passed if job.spec not in wrong}.values())
