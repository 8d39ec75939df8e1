"""`moeperf ab`: every benchmark on two builds, which take turns."""

import sys
from contextlib import closing
from dataclasses import replace

from ..errors import KernelFailure, headline
from ..history.comparison import Compared, Comparison, Unmatched, compared
from ..history.evidence import Change, Conclusion
from ..history.journal import Journal
from ..history.runs import Failure, case_name
from ..history.sides import Side
from ..plugin.bridge import OfflineRun
from ..plugin.listing import Benchmark, Listing, list_benchmarks, on_side
from ..runner.paired import paired_timing
from ..runner.pool import WorkerPool
from ..runner.timing import Timing
from ..runner.trial import Trial

Results = dict[str, Timing | KernelFailure]


def ab(base: Side, new: Side, threshold: float, seconds: float, pytest_arguments: list[str]) -> Comparison:
    listing, sides = list_benchmarks(pytest_arguments, new, "ab"), {"base": base, "new": new}
    comparison = Comparison(base.name, new.name, threshold, broken=listing.broken)
    runs = {name: _SavedSide(listing, name, side) for name, side in sides.items()}
    if base.checkout:
        base.checkout.link_paths()
    cases = sum(isinstance(benchmark, Benchmark) for benchmark in listing.benchmarks)
    with closing(WorkerPool()) as pool:
        for number, benchmark in enumerate(listing.benchmarks, 1):
            if isinstance(benchmark, Unmatched):
                comparison.unmatched.append(benchmark)
                continue
            print(f"{number} of {len(listing.benchmarks)}: {benchmark.name}", file=sys.stderr, flush=True)
            spec = replace(benchmark.spec, process=listing.settings.process)
            trials = [
                Trial(on_side(spec, side), benchmark.case, pool, seat) for seat, side in enumerate(sides.values())
            ]
            results: Results = {"new": benchmark.failure} if benchmark.failure else {}
            change = None
            try:
                reason = None if results else _why_not_compared(listing, bool(base.checkout or new.checkout), *trials)
            except KernelFailure as failure:
                results, reason = {"base": failure}, None
            if reason:
                comparison.unmatched.append(Unmatched(benchmark.name, reason))
                continue
            if not results:
                pair = paired_timing(trials[0], trials[1], threshold, cases, seconds)
                results, change = {"base": pair.base, "new": pair.new}, pair.change
            comparison.cases.append(_compared(benchmark.name, results, change, pool.take_output()))
            for name, result in results.items():
                if change or isinstance(result, KernelFailure):
                    runs[name].add(benchmark, result)
    for name, run in runs.items():
        run.finish()
        comparison.notes += [
            f"The {name} side is saved in {path}" for path in run.journal.saved()
        ] + run.journal.problems()
        comparison.broken |= bool(run.journal.problems())
    return comparison


def _why_not_compared(listing: Listing, from_git: bool, base: Trial, new: Trial) -> str | None:
    for trial in (base, new):
        trial.worker.warm_up()
    if refusal := base.why_not_run(listing.settings.budget):
        return f"on the base side: {refusal.reason}"
    if from_git and base.library.files == new.library.files:
        return (
            f"both sides import {new.library.files[-1]}, so they would run the same code; commit the kernel, "
            "install it with --build, or name its module in the adapter's `requires`"
        )
    base_faults, new_faults = (trial.known_faults(listing.settings.faults) for trial in (base, new))
    return f"a known fault of both sides: {new_faults[0].description}" if base_faults and new_faults else None


def _compared(name: str, results: Results, change: Change | None, worker_output: str) -> Compared:
    base, new = results.get("base"), results.get("new")
    if change and isinstance(base, Timing) and isinstance(new, Timing):
        return replace(
            compared(name, change, [base.row], [new.row]), base_runs=len(base.heats), new_runs=len(new.heats)
        )
    failures = {side: result for side, result in results.items() if isinstance(result, KernelFailure)}
    print(
        *(f"the {side} side is wrong: {why}" for side, why in failures.items()),
        worker_output,
        sep="\n",
        file=sys.stderr,
    )
    note = "; ".join(f"the {side} side is wrong: {headline(why)}" for side, why in failures.items())
    return Compared(name, Conclusion.WRONG, note=note)


class _SavedSide:
    def __init__(self, listing: Listing, name: str, side: Side) -> None:
        self._run = OfflineRun(listing.stock, side.commit)
        self.journal = Journal(listing.stock.numbered(f"ab-{name}") + (listing.destinations if name == "new" else []))
        self.journal.status.ab_side = True

    def add(self, benchmark: Benchmark, result: Timing | KernelFailure) -> None:
        if isinstance(result, Timing):
            row = replace(result.row, test_file=benchmark.test_file)
            self._run.add(benchmark.test_name, benchmark.group or result.group, row, result.samples)
        else:
            self.journal.status.failed.append(
                Failure(case_name(benchmark.test_name), headline(result), benchmark.test_file)
            )
        self.journal.write(self._run.document)

    def finish(self) -> None:
        self.journal.status.complete = True
        self.journal.write(self._run.document, last=True)
