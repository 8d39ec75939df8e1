"""The cases that only one side has. A gate that ignored the lost ones would reward refusing the hard cases."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from ..core.row import Row
from ..core.text import grouped
from .provenance import differences
from .saved import Run, Status


@dataclass(frozen=True)
class Unmatched:
    case: str
    reason: str
    lost: bool = False
    """The base has the case, and the user did not leave it out of the new side."""

    def __str__(self) -> str:
        return f"{self.case}: {'lost' if self.lost else 'not compared'}, {self.reason}"


def unmatched_cases(base: Sequence[Run], new: Sequence[Run]) -> Iterator[Unmatched]:
    """The runs' names must be told apart already. A case that failed on the new side is wrong, and not unmatched."""
    before, after = (grouped((each for run in runs for each in run.results), lambda r: r.name) for runs in (base, new))
    base_failed, new_failed = failures(base), failures(new)
    for name in {**after, **before}:
        old, now = ({each.row.workload: each.row for each in side.get(name, ())} for side in (before, after))
        if old.keys() & now.keys() or not old or name in new_failed:
            only_new = "it was wrong in the base" if name in base_failed else "only in the new side"
            yield from (Unmatched(name, only_new) for _ in now.keys() - old.keys())
            if name not in new_failed and old.keys() - now.keys():
                yield Unmatched(name, "only in the base")
            continue
        reason = _workload_difference([*old.values()][-1], [*now.values()][-1]) if now else "only in the base"
        # Another machine plans another workload for the same options.
        comparable = (run for run in base if not now or run.machine == new[-1].machine)
        had = [run.status for run in comparable if any(each.name == name for each in run.results)]
        cause = next(filter(None, (_why_lost(name, had, run.status, bool(now)) for run in reversed(new))), None)
        yield Unmatched(name, f"{reason}; {cause}" if cause else reason, lost=bool(cause))


def failures(runs: Sequence[Run]) -> dict[str, str]:
    """The cases that are wrong, with the message. The latest run that reached a case decides."""
    found: dict[str, str] = {}
    for run in sorted(runs, key=lambda run: run.saved):
        passed = {each.name for each in run.results}
        found = {name: message for name, message in found.items() if name not in passed}
        found |= {each.name: f"in run {run.label}, {each.message}" for each in run.status.failed}
    return found


def _workload_difference(base: Row, new: Row) -> str:
    return f"the workload differs: {'; '.join(differences(base.conditions(), new.conditions())) or 'its fingerprint'}"


def _why_lost(name: str, base: Sequence[Status], new: Status, has_other_workload: bool) -> str | None:
    """Returns None if the user left the case out, or the machine stopped it."""
    earlier, options = [each.selection.options for each in base], new.selection.options
    if has_other_workload:
        return "the options are the same, and yet its workload differs" if options in earlier else None
    ended = "" if new.complete else "the run ended before it"
    for test, reason in new.selection.benchmarks.items():
        if name == test or test.endswith(f"::{name}"):
            return None if test in new.stopped else reason or ended or "it was not timed"
    no_narrower = any(options.items() <= each.items() for each in earlier)
    return ended or "it is no longer among the benchmarks" if no_narrower else None
