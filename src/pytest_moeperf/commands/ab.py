"""`moeperf ab`: every benchmark on two builds, which take turns."""

from ..errors import KernelFailure, headline
from ..history.comparison import Compared, Comparison
from ..history.evidence import Conclusion
from ..history.sides import Side
from ..plugin.accuracy import accuracy_failures
from ..plugin.on_sides import Benchmark, SideOutcome, SidesRun, run_on_sides
from ..runner.builds import Question
from ..runner.pool import WorkerPool
from ..runner.timing import Timing
from .timing import compare_timings, time_sides

ROLES = ("base", "new")
LABELS = [f"ab-{role}" for role in ROLES]


def ab(base: Side, new: Side, threshold: float, seconds: float, accuracy: bool, arguments: list[str]) -> Comparison:
    def measure(benchmark: Benchmark, pool: WorkerPool) -> list[SideOutcome]:
        return time_sides(benchmark, pool, [base, new], Question(threshold, seconds, benchmark.cases))

    # Two kernels are not two points in one kernel's history, so their runs are not saved.
    labels, arguments = ([], [f"--moe-kernel={new.kernel}", *arguments]) if new.kernel else (LABELS, arguments)
    run = run_on_sides("ab", arguments, [base, new], labels, measure)
    cases = [_compared(benchmark.name, outcomes, threshold) for benchmark, outcomes in run.results]
    if accuracy and not run.interrupted:
        try:
            cases += _wrong_elsewhere(run, new)
        except KeyboardInterrupt:
            run.problems.append("The accuracy sweep was interrupted.")
    notes = [
        f"The {role} side is saved in {path}" for role, paths in zip(ROLES, run.saved, strict=True) for path in paths
    ]
    return Comparison(base.name, new.name, threshold, cases, run.unmatched, notes + run.problems, bool(run.problems))


def _compared(name: str, outcomes: list[SideOutcome], threshold: float) -> Compared:
    base, new = outcomes
    if isinstance(base, Timing) and isinstance(new, Timing):
        return compare_timings(name, base, new, threshold)
    sides = zip(ROLES, outcomes, strict=True)
    notes = [f"the {role} side is wrong: {headline(each)}" for role, each in sides if isinstance(each, KernelFailure)]
    return Compared(name, Conclusion.WRONG, note="; ".join(notes))


def _wrong_elsewhere(run: SidesRun, new: Side) -> list[Compared]:
    """A kernel that is wrong on a timed case already needs no sweep."""
    wrong = {benchmark.spec for benchmark, outcomes in run.results if isinstance(outcomes[-1], KernelFailure)}
    if not (
        specs := list(dict.fromkeys(benchmark.spec for benchmark, _ in run.results if benchmark.spec not in wrong))
    ):
        return []
    failures = accuracy_failures(specs, new, run.results[0][0].settings).values()
    return [Compared(test, Conclusion.WRONG, note=f"the new side is wrong: {why}") for test, why in failures]
