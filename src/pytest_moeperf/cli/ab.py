"""`moeperf ab`: every benchmark on two builds, interleaved."""

import re
import shutil
import sys
from argparse import ArgumentParser, Namespace
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from ..builds.git import commit_of
from ..builds.prepare import kernel_as_build
from ..core.errors import BadInput
from ..core.outcome import Outcome
from ..core.report import Report
from ..measure.across_builds import NOT_CORRECT, checked_of, compare_timings
from ..ops import operation_of
from ..runner.benchmarks import Benchmark
from ..runs.compared import Compared
from ..runs.comparison import Comparison
from ..runs.correctness import correctness_change
from ..runs.counts import compare_counts, on_the_emulator
from .across_builds.arguments import BUILD_HELP, add_build_arguments, workbench
from .across_builds.findings import findings_in, notes_in, origin_in, unmatched_in
from .across_builds.sweeps import run_sweeps
from .across_builds.timing import CaseRun, run_benchmarks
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


def run(options: Namespace) -> int:
    texts = [options.base, options.new]
    are_kernels = all(map(_is_kernel, texts))
    if are_kernels:
        options.pytest_arguments.insert(0, f"--moe-kernel={options.new}")
    with workbench(options, [sys.executable] if are_kernels else texts, known_faults=are_kernels) as bench:
        if are_kernels:
            _check_kernels(texts, bench.settings.emulate)
        baseline, candidate = map(kernel_as_build if are_kernels else bench.prepare, texts)
        # Two kernels are not two points in one kernel's history, so their runs are not saved.
        timed = run_benchmarks(options, [baseline, candidate], () if are_kernels else LABELS, bench)
        sweeps, interrupted = run_sweeps(options, timed, bench)

    comparison = Comparison(
        baseline.name,
        candidate.name,
        options.threshold,
        cases=[change for case in timed.cases for change in _compared(case, options.threshold, are_kernels)],
        unmatched=unmatched_in(timed),
        cpu=bench.collection.cpu,
        base_origin=origin_in(timed, baseline),
        new_origin=origin_in(timed, candidate),
    )
    findings, notes = findings_in(timed, bench.collection), notes_in(timed)
    for sweep in sweeps:
        comparison.cases += [change for *_, change in sweep.steps()]
        comparison.sweeps.append(sweep.tally())
        findings += sweep.findings()
        notes += sweep.notes()
    # A path on this machine means nothing in a pull request.
    if options.format != "markdown":
        saved = zip(ROLES, timed.saved, strict=False)
        notes = [f"The {role} is saved in {path}" for role, paths in saved for path in paths] + notes
    return deliver_comparison(Report(comparison, findings, notes, options.allowed, interrupted), options)


def _is_kernel(text: str) -> bool:
    return bool(KERNEL.fullmatch(text)) and not (commit_of(text) or shutil.which(text) or Path(text).is_dir())


def _check_kernels(texts: Sequence[str], emulate: Sequence[str]) -> None:
    """This waits for the emulated GPU, about which a kernel's module may ask as it is imported."""
    if len({one_kernel(text).emulating(emulate).process.is_counted for text in texts}) > 1:
        raise BadInput("only one of the two kernels runs on the emulated GPU, and counts cannot be set against a time")


def _compared(case: CaseRun, threshold: float, are_kernels: bool) -> list[Compared]:
    name, (baseline, candidate) = case.benchmark.name, case.results.values()
    change = _wrong_kernels(case) if are_kernels else None
    if not change and baseline.timing and candidate.timing:
        return [compare_timings(name, baseline.timing, candidate.timing, threshold)]
    if not change and baseline.counted and candidate.counted:
        return compare_counts(name, baseline.counted, candidate.counted)
    change = change or correctness_change(name, checked_of(baseline), checked_of(candidate))
    return [_with_workload(change, case.benchmark)] if change else []


def _wrong_kernels(case: CaseRun) -> Compared | None:
    """A build is not blamed for its predecessor. Of two kernels, neither may be wrong or have a possible fault."""
    results = list(case.results.values())
    faults = [
        f"the {role} is wrong: {result.reason or result.possible_fault}"
        for role, result in zip(ROLES, results, strict=True)
        if result.outcome in NOT_CORRECT or result.possible_fault
    ]
    are_known = all(result.outcome is Outcome.KNOWN_FAULT for result in results)
    verdict = Outcome.BROKEN_ON_BOTH if are_known else Outcome.WRONG
    return Compared(case.benchmark.name, verdict, note="; ".join(faults)) if faults else None


def _with_workload(change: Compared, benchmark: Benchmark) -> Compared:
    case, card = benchmark.job.case, benchmark.job.spec.emulated_card
    return replace(
        on_the_emulator(change, card.name) if card else change,
        op=case.op,
        model=case.model.title or str(case.model),
        kernel=benchmark.job.spec.title,
        format=case.format,
        tokens=case.tokens if operation_of(case).takes_ids else None,
    )
