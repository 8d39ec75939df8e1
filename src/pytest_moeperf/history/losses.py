"""The cases that a baseline has and a new run lost. A gate that ignored them would reward refusing the hard ones."""

from collections.abc import Sequence

from .runs import Result, Run, Selection


def why_lost(name: str, base: Sequence[Run], selection: Selection | None, complete: bool, other: bool) -> str | None:
    """Returns None if the user left the case out.

    `base` has the runs that timed it, and the rest describes the new run.
    With `other`, the new run timed the case with another workload.
    """
    if selection is None:
        # The first release did not save what a run was meant to time.
        return None if complete or other else "the run ended early"
    earlier = [run.status.selection.options for run in base if run.status.selection]
    if other:
        return "the options are the same, and yet its workload differs" if selection.options in earlier else None
    for test, reason in selection.benchmarks.items():
        if name == test or test.endswith(f"::{name}"):
            return reason or ("it was not timed" if complete else "the run ended before it")
    no_narrower = any(selection.options.items() <= options.items() for options in earlier)
    return "it is no longer among the benchmarks" if no_narrower else None


def runs_with(runs: Sequence[Run], results: Sequence[Result]) -> list[Run]:
    return [run for run in runs if any(each in results for each in run.results)]
