"""`moeperf history`: every benchmark on a series of builds, which all take turns."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from ..errors import BadInput, KernelFailure, headline
from ..history.comparison import Compared, Unmatched, across
from ..history.evidence import MOVED, Conclusion
from ..history.report import write_report
from ..history.runs import read_run
from ..history.sides import Side
from ..history.tables import cells
from ..plugin.on_sides import Benchmark, SideOutcome, run_on_sides
from ..runner.builds import Question
from ..runner.pool import WorkerPool
from ..runner.timing import Timing
from ..text import counted, grouped, printable, text_table
from ..units import show_time
from .timing import compare_timings, time_sides


@dataclass(frozen=True, kw_only=True)
class Step(Compared):
    """One case on one build, against the last build before it that was timed."""

    commit: str
    message: str
    previous: str | None = None


@dataclass
class History:
    threshold: float
    steps: list[Step] = field(default_factory=list)
    drifts: list[Step] = field(default_factory=list)
    """For the cases that have no single step, a clear change from the first build to the last."""
    unmatched: list[Unmatched] = field(default_factory=list)
    runs: list[str] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    broken: bool = False

    @property
    def exit_code(self) -> int:
        if any(step.verdict in (Conclusion.SLOWER, Conclusion.WRONG) for step in (*self.steps, *self.drifts)):
            return 1
        return 0 if self.steps and not self.broken else 2


def history(sides: Sequence[Side], threshold: float, seconds: float, output: Path, arguments: list[str]) -> History:
    if len(sides) < 2:
        raise BadInput("a history needs at least two builds")

    def measure(benchmark: Benchmark, pool: WorkerPool) -> list[SideOutcome]:
        return time_sides(benchmark, pool, sides, Question(threshold, seconds, benchmark.cases))

    labels = [f"history-{side.commit.id[:7] if side.checkout else number}" for number, side in enumerate(sides, 1)]
    run = run_on_sides("history", arguments, sides, labels, measure)
    files = [paths[0] for paths in run.saved if paths]
    found = History(threshold, [], [], run.unmatched, [*map(str, files)], run.problems, bool(run.problems))
    for benchmark, outcomes in run.results:
        _add_case(found, benchmark.name, dict(zip(sides, outcomes, strict=True)))
    if any(step.ratio for step in found.steps) and files:
        write_report([*map(read_run, files)], output, "", threshold)
        found.notes.append(f"{counted(len(files), 'run')} saved in {files[0].parent}, and the charts in {output}")
    return found


def _add_case(found: History, name: str, outcomes: dict[Side, SideOutcome]) -> None:
    timed: list[tuple[Side, Timing]] = []
    steps = []

    def step(before: tuple[Side, Timing], after: tuple[Side, Timing]) -> Step:
        compared = compare_timings(name, before[1], after[1], found.threshold)
        return Step(**vars(compared), commit=_id(after[0]), message=_message(after[0]), previous=_id(before[0]))

    for side, outcome in outcomes.items():
        if isinstance(outcome, Timing):
            timed.append((side, outcome))
            steps += [step(*timed[-2:])] if len(timed) > 1 else []
        elif isinstance(outcome, KernelFailure):
            steps.append(Step(name, Conclusion.WRONG, note=headline(outcome), commit=_id(side), message=_message(side)))
        else:
            found.unmatched.append(Unmatched(name, outcome))
    found.steps += steps
    if len(timed) > 2 and not any(each.verdict in MOVED for each in steps):
        drift = across([each for each in steps if each.ratio], step(timed[0], timed[-1]), found.threshold)
        found.drifts += [drift] if drift.verdict in MOVED else []


def _id(side: Side) -> str:
    return side.commit.id if side.checkout and not side.commit.dirty else side.name


def _message(side: Side) -> str:
    return (side.commit.message or "") if _id(side) == side.commit.id else ""


def history_text(found: History) -> Iterator[str]:
    for case, steps in grouped(found.steps, lambda step: step.case).items():
        first = next((step for step in steps if step.previous), None)
        lines = (
            [[_short(first.previous or ""), "(the first timed)", show_time(first.base_seconds or 0), *"---"]]
            if first
            else []
        )
        for step in steps:
            _, _, new, ratio, interval, *_, verdict = cells(step)
            lines.append([_short(step.commit), printable(step.message)[:44], new, ratio, interval, verdict])
        table = text_table(lines, ["commit", "message", "time", "ratio", "interval", "verdict"], text_columns=2)
        yield f"{printable(case)}\n{table}"
    remarks = [f"{step.case} at {_short(step.commit)}: {step.note}" for step in found.steps if step.note]
    remarks += [f"{each.case}: not compared, {each.reason}" for each in found.unmatched]
    for step in found.drifts:
        remarks.append(f"{step.case}: no commit stands out, but the last over the first is {step.ratio:.3f}")
    if remarks:
        yield "\n".join(f"- {printable(remark)}" for remark in remarks)
    counts = [f"{len(steps)} {verdict}" for verdict, steps in grouped(found.steps, lambda step: step.verdict).items()]
    tally = ", ".join(counts) or "nothing was compared"
    yield f"Each build against the one before it, at a threshold of {100 * found.threshold:g}%: {tally}."
    yield from map(printable, found.notes)


def _short(commit: str) -> str:
    return commit[:8] if len(commit) >= 40 and commit.isalnum() else printable(commit)
