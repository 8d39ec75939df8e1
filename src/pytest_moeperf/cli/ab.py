"""`moeperf ab`: every benchmark on two builds, which take turns."""

import re
import shutil
import sys
from argparse import ArgumentParser, Namespace
from collections.abc import Sequence
from pathlib import Path

from ..builds.git import commit_of
from ..builds.sides import kernel_side, prepared
from ..core.hardware import cpu_name
from ..core.outcome import Outcome
from ..measure.job import Job
from ..measure.results import Result
from ..measure.sides import NOT_RIGHT, compare_timings
from ..ops import operation_of
from ..plugin.finding import Benchmark
from ..runs.comparison import Compared, Comparison
from .arguments import INTERRUPTED, add_storage
from .compare import add_output_format, print_comparison
from .kernels import one_kernel
from .side_arguments import SIDE, add_accuracy, add_side_arguments, building
from .side_sweeps import objection
from .sides import SidesRun, run_benchmarks

ROLES = ("base", "new")
KERNEL = re.compile(r"([a-z_]\w*(\.[A-Za-z_]\w*)+|[\w.]+:\w+)(@.+)?")


def add_arguments(parser: ArgumentParser) -> None:
    for name in ROLES:
        parser.add_argument(name, help=f"{SIDE}; or a kernel, such as kt.llamafile@m_block=16")
    add_side_arguments(parser, "BASE NEW", 90)
    add_output_format(parser)
    add_storage(parser)
    add_accuracy(parser)


def run(options: Namespace) -> int:
    texts = [options.base, options.new]
    if are_kernels := all(map(_is_kernel, texts)):
        options.pytest_arguments.insert(0, f"--moe-kernel={options.new}")
        for text in texts:
            one_kernel(text)
    with building(options, [sys.executable] if are_kernels else texts) as (stack, pool):
        if are_kernels:
            # Two kernels are not two points in one kernel's history, so their runs are not saved.
            (base, new), labels = map(kernel_side, texts), []
        else:
            base, new = (stack.enter_context(prepared(text, options.build, options.cache)) for text in texts)
            labels = [f"ab-{role}" for role in ROLES]
        timed = run_benchmarks(options, [base, new], labels, pool)
        cases = [each for pair in timed.results if (each := _compared(*pair, options.threshold, are_kernels))]
        try:
            for job in _to_sweep(timed) if options.accuracy and not timed.interrupted else ():
                cases += filter(None, [objection(job, base, new, timed, pool)])
        except KeyboardInterrupt:
            timed.interrupt()
    saved = zip(ROLES, timed.saved, strict=False)
    notes = [f"The {role} side is saved in {path}" for role, paths in saved for path in paths]
    # A path on this machine means nothing in a pull request.
    notes = timed.notes if options.format == "markdown" else notes + timed.notes
    found = Comparison(base.name, new.name, options.threshold, cases, timed.found.unmatched, notes, cpu=cpu_name())
    found.base_origin, found.new_origin = (timed.origins.get(side, "") for side in (base, new))
    status = print_comparison(found, timed.found.all_problems(), options)
    return INTERRUPTED if timed.interrupted else status


def _is_kernel(text: str) -> bool:
    return bool(KERNEL.fullmatch(text)) and not (commit_of(text) or shutil.which(text) or Path(text).is_dir())


def _compared(benchmark: Benchmark, results: Sequence[Result], threshold: float, are_kernels: bool) -> Compared | None:
    """A build is not blamed for its predecessor. Of two kernels, neither may be wrong or have a possible fault."""
    base, new = results
    faults = {
        role: f"the {role} side is wrong: {each.reason or each.possible_fault}"
        for role, each in zip(ROLES, results, strict=True)
        if each.outcome in NOT_RIGHT or (are_kernels and each.possible_fault)
    }
    if "new" in faults or (faults and are_kernels):
        return _untimed(benchmark, Outcome.WRONG, "; ".join(faults.values()))
    if base.timing and new.timing:
        return compare_timings(benchmark.name, base.timing, new.timing, threshold)
    return _untimed(benchmark, Outcome.FIXED, faults["base"]) if faults and new.outcome is Outcome.RIGHT else None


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


def _to_sweep(timed: SidesRun) -> list[Job]:
    """A job of each kernel. One that is wrong on a timed case already needs no sweep."""
    wrong = {benchmark.job.spec for benchmark, results in timed.results if results[-1].outcome in NOT_RIGHT}
    return [*{each.job.spec: each.job for each, _ in timed.results if each.job.spec not in wrong}.values()]
