"""The cases that only one build has. A check that ignored the lost ones would reward refusing the hard cases."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from ..core.counts import Counted
from ..core.row import Row
from ..core.text import grouped
from .provenance import differences
from .saved import Run, Status


@dataclass(frozen=True)
class Unmatched:
    case: str
    reason: str
    lost: bool = False
    """The baseline has the case, and the user did not leave it out of the candidate."""

    def __str__(self) -> str:
        return f"{self.case}: {'lost' if self.lost else 'not compared'}, {self.reason}"


def unmatched_cases(base: Sequence[Run], new: Sequence[Run]) -> Iterator[Unmatched]:
    """The runs' names must be told apart already. A case that failed on the candidate is wrong, not unmatched."""
    before, after = (
        grouped((result for run in runs for result in run.results), lambda r: r.name) for runs in (base, new)
    )
    base_failed, new_failed = failures(base), failures(new)
    for name in {**after, **before}:
        old, now = (
            {result.row.workload: result.row for result in by_name.get(name, ())} for by_name in (before, after)
        )
        if old.keys() & now.keys() or not old or name in new_failed:
            only_new = "it was wrong in the baseline" if name in base_failed else "only in the candidate"
            yield from (Unmatched(name, only_new) for _ in now.keys() - old.keys())
            if name not in new_failed and old.keys() - now.keys():
                yield Unmatched(name, "only in the baseline")
            continue
        reason = _workload_difference([*old.values()][-1], [*now.values()][-1]) if now else "only in the baseline"
        # Another machine plans another workload for the same options.
        comparable = (run for run in base if not now or run.machine == new[-1].machine)
        had = [run.status for run in comparable if any(result.name == name for result in run.results)]
        cause = next(filter(None, (_why_lost(name, had, run.status, bool(now)) for run in reversed(new))), None)
        yield Unmatched(name, f"{reason}; {cause}" if cause else reason, lost=bool(cause))


def counted_by_key(runs: Sequence[Run]) -> dict[tuple[str, str], Counted]:
    """Counts repeat exactly, so the latest stand for all."""
    return {counted.key: counted for run in sorted(runs, key=lambda run: run.saved) for counted in run.status.counted}


def unmatched_counts(base: Sequence[Run], new: Sequence[Run]) -> Iterator[Unmatched]:
    """The same as `unmatched_cases`, for the cases on the emulated GPU."""
    before, after = counted_by_key(base), counted_by_key(new)
    only_before, only_after = (
        [key[0] for key in one if key not in other] for one, other in ((before, after), (after, before))
    )
    yield from (Unmatched(name, "only the candidate has counts") for name in only_after if name not in only_before)
    for name in only_before:
        if name in only_after:
            yield Unmatched(name, "the workload or the emulated GPU differs")
        elif name not in failures(new):
            had = [run.status for run in base if any(counted.name == name for counted in run.status.counted)]
            emulating = (run.status for run in reversed(new) if run.status.counted or not run.results)
            cause = next(filter(None, (_why_lost(name, had, status, False) for status in emulating)), None)
            yield Unmatched(name, "; ".join(filter(None, ("only the baseline has counts", cause))), lost=bool(cause))


def failures(runs: Sequence[Run]) -> dict[str, str]:
    """The cases that are wrong, with the message. The latest run that reached a case decides."""
    messages: dict[str, str] = {}
    for run in sorted(runs, key=lambda run: run.saved):
        passed = {result.name for result in run.results} | {counted.name for counted in run.status.counted}
        messages = {name: message for name, message in messages.items() if name not in passed}
        messages |= {failure.name: f"in run {run.label}, {failure.message}" for failure in run.status.failed}
    return messages


def _workload_difference(base: Row, new: Row) -> str:
    return f"the workload differs: {'; '.join(differences(base.conditions(), new.conditions())) or 'its fingerprint'}"


def _why_lost(name: str, base: Sequence[Status], new: Status, has_other_workload: bool) -> str | None:
    """Returns None if the user left the case out, or the machine stopped it."""
    earlier, options = [status.selection.options for status in base], new.selection.options
    if has_other_workload:
        return "the options are the same, and yet its workload differs" if options in earlier else None
    ended = "" if new.complete else "the run ended before it"
    for test, reason in new.selection.benchmarks.items():
        if name == test or test.endswith(f"::{name}"):
            return None if test in new.stopped else reason or ended or "it was not timed"
    no_narrower = any(options.items() <= chosen.items() for chosen in earlier)
    return ended or "it is no longer among the benchmarks" if no_narrower else None
