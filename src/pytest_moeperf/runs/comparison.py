"""Comparing a baseline with a candidate, case by case."""

import statistics
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field, replace

from ..core.arithmetic import FLOATS
from ..core.errors import BadInput
from ..core.outcome import Outcome
from ..core.row import Row
from ..core.text import grouped
from ..stats.intervals import chained, from_repetitions
from .compared import Compared, ComparedT, error_grew
from .counts import compare_counts, on_the_emulator
from .losses import Unmatched, counted_by_key, failures, unmatched_cases, unmatched_counts
from .provenance import Machine, differences
from .saved import Run, SavedResult, repeated_names, told_apart
from .separate import Repeats, from_separate_runs

WEAK_EVIDENCE = (
    "Separate runs are weak evidence, because a shared machine changes speed between them. "
    "`moeperf ab` and `moeperf history` interleave the builds, and resolve a few per cent."
)


@dataclass(frozen=True)
class SweepTally:
    """How many tests of one kernel's accuracy sweep got each verdict."""

    kernel: str
    op: str
    sweep: str
    counts: dict[Outcome, int]


@dataclass
class Comparison:
    base: str
    new: str
    threshold: float
    cases: list[Compared] = field(default_factory=list)
    unmatched: list[Unmatched] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    cpu: str = ""
    base_origin: str = ""
    new_origin: str = ""
    """The commit and the code of each build, where its name does not give them."""
    sweeps: list[SweepTally] = field(default_factory=list)


def results_by_key(runs: Iterable[Run]) -> dict[tuple[str, str], list[SavedResult]]:
    """Each case's results, from the runs that had the same build of its kernel as the latest."""
    results = (result for run in sorted(runs, key=lambda run: run.saved) for result in run.results)
    return {
        key: [result for result in group if result.row.build == group[-1].row.build]
        for key, group in grouped(results, lambda result: result.key).items()
    }


def compare_results(
    base: Sequence[SavedResult], new: Sequence[SavedResult], threshold: float, repeats: Repeats | None = None
) -> Compared:
    """Results that were measured together are compared repetition by repetition, and the others are then left out."""
    remarks = differences(base[-1].row.build, new[-1].row.build)
    if pairs := measured_together(base, new):
        before, after = [row for _, row, _ in pairs], [row for _, _, row in pairs]
        logs = [
            [offset for (key, _, _), row in zip(pairs, rows, strict=True) for offset in row.offsets(key)]
            for rows in (before, after)
        ]
        change, counts = from_repetitions(logs[0], logs[1], threshold, before[0].paired_risk or 0), [*map(len, logs)]
        remarks += ["other programs took cores from the kernel"] if any(row.was_starved for row in after) else []
    else:
        before, after = ([result.row for result in results] for results in (base, new))
        change, about_machine = from_separate_runs(base, new, threshold, repeats or Repeats())
        remarks, counts = remarks + about_machine, [len(base), len(new)]
    if coarser := _is_coarser(before[-1], after[-1]):
        remarks.append(f"its declared arithmetic became coarser: {before[-1].arithmetic} -> {after[-1].arithmetic}")
    if variables := (before[-1].environment or {}).items() ^ (after[-1].environment or {}).items():
        remarks.append(f"the libraries' server environments differ in {', '.join(sorted(dict(variables)))}")
    if moved := [name for name in after[-1].left_out or () if name not in (before[-1].left_out or ())]:
        remarks.append(f"only the candidate's time is known to leave out preparing {', '.join(moved)}")
    if before[-1].is_near_the_timers_floor or after[-1].is_near_the_timers_floor:
        remarks.append("the timer's floor is over a twentieth of a time, which brings the ratio nearer to 1")
    if after[0].cache == "warm":
        remarks.append("the weights stayed in the cache")
    if after[0].projected:
        remarks.append(f"times are projected, x{after[0].scale}")
    return Compared(
        new[-1].name,
        change.outcome,
        change.ratio,
        change.low,
        change.high,
        base_seconds=statistics.median(row.layer_seconds for row in before),
        new_seconds=statistics.median(row.layer_seconds for row in after),
        base_error=before[-1].rel_error,
        new_error=after[-1].rel_error,
        base_runs=counts[0],
        new_runs=counts[1],
        note="; ".join(remarks),
        paired=bool(pairs),
        base_arithmetic=before[-1].arithmetic,
        new_arithmetic=after[-1].arithmetic,
        coarser=coarser,
        base_declared=before[-1].declared.brief if before[-1].declared else None,
        new_declared=after[-1].declared.brief if after[-1].declared else None,
        less_accurate=before[-1].kernel == after[-1].kernel and error_grew(before[-1].rel_error, after[-1].rel_error),
        op=after[-1].op,
        model=after[-1].model_name,
        kernel=after[-1].kernel,
        format=after[-1].format,
        tokens=int(after[-1].number("tokens")) or None,
        threads=after[-1].threads,
        device=after[-1].device,
    )


def _is_coarser(base: Row, new: Row) -> bool:
    before, after = base.declared, new.declared
    if before == after or not (before and after):
        return False
    # A saved run may hold a format that is not installed here, so the name has to tell.
    return after.is_coarser_than(before, next((name for name in FLOATS if new.format.endswith(name)), "bf16"))


def across(steps: Sequence[Compared], ends: ComparedT, threshold: float) -> ComparedT:
    """The first build against the last. If only neighbours were interleaved, their steps are multiplied."""
    if ends.paired or not all(step.paired for step in steps):
        return ends
    change = chained(((step.ratio or 1, step.high or 1) for step in steps), threshold)
    return replace(ends, verdict=change.outcome, ratio=change.ratio, low=change.low, high=change.high, note="")


def measured_together(base: Sequence[SavedResult], new: Sequence[SavedResult]) -> list[tuple[str, Row, Row]]:
    """The rows that were measured together, each pair with the id that it shares."""
    earlier = {key: old.row for old in base for key in old.row.paired or {} if old.row.paired_risk}
    shared = ((key, earlier[key], now.row) for now in new for key in now.row.paired or {} if key in earlier)
    return [
        (key, first, second) for key, first, second in shared if len(first.offsets(key)) == len(second.offsets(key)) > 0
    ]


def check_hardware(runs: Sequence[Run], machine: Machine, override: str | None) -> list[str]:
    """The differences from `machine`. They are refused, naming the `override` option, unless that is None."""
    lines = list(dict.fromkeys(line for run in runs for line in differences(run.machine, machine)))
    if lines and override:
        raise BadInput(
            "\n  ".join([f"the runs are from different hardware ({override} compares them anyway):", *lines])
        )
    return lines


def compare_runs(
    base: Sequence[Run], new: Sequence[Run], threshold: float, override: str | None, others: Iterable[Run] = ()
) -> Comparison:
    """The `others` are further runs, from which the machine's noise is learnt."""
    result = Comparison(_name_of_runs(base), _name_of_runs(new), threshold, cpu=str(new[-1].machine.get("cpu", "")))
    if shared := {run.path.resolve() for run in base} & {run.path.resolve() for run in new}:
        result.notes.append(f"{min(shared).name} is both a baseline and a candidate.")
    # Counts are the same on every machine.
    timed = [run for run in (*base, *new) if run.results or not run.status.counted]
    if hardware := check_hardware(timed, new[-1].machine, override):
        result.notes.append(f"The hardware differs: {'; '.join(hardware)}.")
    result.notes += [f"Run {run.label} is incomplete." for run in (*base, *new) if not run.status.complete]

    repeated, others = repeated_names([*base, *new]), [run for run in others if run.machine == new[-1].machine]
    base, new, others = (told_apart(runs, repeated) for runs in (base, new, others))
    repeats = Repeats([*others, *base, *new])
    before, after = results_by_key(base), results_by_key(new)
    base_failed, new_failed = failures(base), failures(new)
    result.cases += [Compared(name, Outcome.WRONG, note=message) for name, message in new_failed.items()]
    matched = [key for key in after if key in before and key[0] not in new_failed]
    result.cases += [compare_results(before[key], after[key], threshold, repeats) for key in matched]
    counted_before, counted_after = counted_by_key(base), counted_by_key(new)
    for key, counted in counted_after.items():
        if key in counted_before and counted.name not in new_failed:
            result.cases += compare_counts(counted.name, counted_before[key], counted)
    only_new = {*after, *counted_after} - {*before, *counted_before}
    fixed = [name for name, _ in only_new if name in base_failed and name not in new_failed]
    result.cases += [Compared(name, Outcome.FIXED, note="it was wrong in the baseline") for name in sorted(fixed)]
    gpus = {counted.name: counted.gpu for counted in (*counted_before.values(), *counted_after.values())}
    result.cases = [
        case if case.ratio or case.case not in gpus else on_the_emulator(case, gpus[case.case]) for case in result.cases
    ]
    unmatched = (*unmatched_cases(base, new), *unmatched_counts(base, new))
    result.unmatched += (missing for missing in unmatched if missing.case not in fixed)
    result.notes += [
        f"{failure.name} failed in run {run.label}, and passed in a later one."
        for run in new
        for failure in run.status.failed
        if failure.name not in new_failed
    ]
    if any(case.ratio and not case.paired for case in result.cases):
        result.notes.append(WEAK_EVIDENCE)
    return result


def _name_of_runs(runs: Sequence[Run]) -> str:
    commit = runs[-1].commit
    origin = f"{commit.id[:8]}{'+' if commit.dirty else ''} " if commit.time else ""
    labels = f"{'run' if len(runs) == 1 else 'runs'} {', '.join(run.label for run in runs)}"
    return f"{labels} ({about})" if (about := f"{origin}{commit.message or ''}".strip()) else labels
