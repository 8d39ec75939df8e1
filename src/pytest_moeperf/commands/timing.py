"""What `ab`, `history` and `bisect` share: timing one benchmark on several sides, and comparing two of them."""

from collections.abc import Sequence

import numpy as np

from ..errors import KernelFailure
from ..history.comparison import Compared, compare_results
from ..history.runs import Result
from ..history.sides import Side
from ..plugin.on_sides import ALONE, Benchmark, SideOutcome, on_side
from ..runner.admission import why_not_projected
from ..runner.builds import Question, paired_timing
from ..runner.pool import WorkerPool
from ..runner.timing import Timing
from ..runner.trial import Trial


def time_sides(benchmark: Benchmark, pool: WorkerPool, sides: Sequence[Side], question: Question) -> list[SideOutcome]:
    """The sides together may take twice the memory budget."""
    settings = benchmark.settings
    trials = [Trial(on_side(benchmark.spec, side), benchmark.case, pool, seat) for seat, side in enumerate(sides)]
    outcomes: dict[Trial, SideOutcome] = {}
    for trial in trials:
        trial.worker.warm_up()
    for trial, side in zip(trials, sides, strict=True):
        try:
            if refusal := trial.why_not_run(settings.budget):
                outcomes[trial] = f"on {side.name}: {refusal.reason}"
        except KernelFailure as failure:
            outcomes[trial] = failure
    ready = [trial for trial in trials if trial not in outcomes]
    from_git = any(side.checkout for side in sides)
    if len(ready) > 1 and (reason := _why_pointless(benchmark, ready, from_git)):
        outcomes |= dict.fromkeys(ready, reason)
    elif len(ready) > 1:
        for trial, outcome in zip(ready, paired_timing(ready, question, 2 * settings.budget), strict=True):
            refusal = why_not_projected(outcome.row) if isinstance(outcome, Timing) else None
            outcomes[trial] = refusal.reason if refusal else outcome
    return [outcomes.get(trial, ALONE) for trial in trials]


def _why_pointless(benchmark: Benchmark, trials: Sequence[Trial], from_git: bool) -> str | None:
    if from_git and len({trial.library.files for trial in trials}) == 1:
        return (
            f"the sides all import {trials[0].library.files[-1]}, so they would run the same code; commit the kernel, "
            "install it with --build, or name its module in the adapter's `requires`"
        )
    faults = [trial.known_faults(benchmark.settings.faults) for trial in trials]
    return f"a known fault of every side: {faults[-1][0].description}" if all(faults) else None


def compare_timings(name: str, base: Timing, new: Timing, threshold: float) -> Compared:
    """This is the comparison that `moeperf compare` makes of the saved runs, so the two always agree."""
    before, after = ([Result(name, timing.row, np.empty(0))] for timing in (base, new))
    return compare_results(before, after, threshold)
