"""`moeperf history`: every benchmark on a series of builds, which all take turns."""

import re
from argparse import ArgumentParser, Namespace
from collections.abc import Iterator
from dataclasses import asdict, dataclass, field, replace

from ..builds.checkout import BuildFailed
from ..builds.git import commits_in
from ..builds.sides import Side, prepared
from ..core.errors import BadInput
from ..core.outcome import Outcome
from ..core.text import counted, grouped, printable, text_table
from ..core.units import show_time
from ..measure.results import Result, Timing
from ..measure.sides import NOT_RIGHT, compare_timings
from ..render.comparison import cells
from ..render.report import kind_of, write_report
from ..runs.comparison import Compared, across
from ..runs.gate import decide
from ..runs.losses import Unmatched
from ..runs.saved import read_run
from .arguments import INTERRUPTED, PICTURE, add_storage, checked, print_result
from .outputs import output_file
from .side_arguments import SIDE, add_side_arguments, building
from .sides import run_benchmarks

# Each build of a history has a Python process of its own for as long as the command runs.
MOST_BUILDS = 64
# A path to an interpreter may have two dots too, but only next to a slash.
RANGE = re.compile(r"(?<!/)\.\.(?!/)")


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
    """For each case that was timed on more than two builds, the last of them against the first."""
    unmatched: list[Unmatched] = field(default_factory=list)
    runs: list[str] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    broken: bool = False


def add_arguments(parser: ArgumentParser) -> None:
    parser.add_argument("sides", nargs="+", metavar="SIDE", help=f"a range of commits, {SIDE}")
    explanation = f"{PICTURE} (default: history.html)"
    parser.add_argument("-o", "--output", type=checked(output_file), default="history.html", help=explanation)
    add_side_arguments(parser, "A..B | SIDE SIDE...", 360)
    add_storage(parser)


def run(options: Namespace) -> int:
    kind_of(options.output)
    specs = [each for spec in options.sides for each in (commits_in(spec) if RANGE.search(spec) else [spec])]
    if not 2 <= len(specs) <= MOST_BUILDS:
        advice = "give a range or more sides" if len(specs) < 2 else "`moeperf bisect` searches a long range"
        raise BadInput(f"a history takes 2 to {MOST_BUILDS} builds, not {len(specs)}; {advice}")
    with building(options, specs) as (stack, pool):
        sides, unbuilt = [], {}
        for place, spec in enumerate(specs):
            try:
                sides.append(stack.enter_context(prepared(spec, options.build, options.cache)))
            except BuildFailed as failure:
                # The step over a commit in the middle covers what it changed. Nothing covers an end.
                unbuilt[f"Left out: {failure}."] = Outcome.REFUSED if 0 < place < len(specs) - 1 else Outcome.UNCHECKED
        if len(sides) < 2:
            raise BadInput("a history needs at least two builds")
        labels = [f"history-{side.commit.id[:7] if side.checkout else n}" for n, side in enumerate(sides, 1)]
        timed = run_benchmarks(options, sides, labels, pool)
    files, problems = [paths[0] for paths in timed.saved if paths], timed.found.all_problems() | unbuilt
    found = History(options.threshold, unmatched=timed.found.unmatched, runs=[*map(str, files)])
    for benchmark, results in timed.results:
        _add_case(found, benchmark.name, dict(zip(sides, results, strict=True)))
    try:
        if any(step.ratio for step in found.steps) and files:
            write_report([*map(read_run, files)], options.output, "", options.threshold)
            saved = f"{counted(len(files), 'run')} saved in {files[0].parent}"
            found.notes.append(f"{saved}, and the charts in {options.output}")
    except (BadInput, OSError, KeyboardInterrupt) as error:
        problems[f"{options.output} was not written: {str(error) or 'interrupted'}"] = Outcome.BROKEN
    decision = decide([*found.steps, *found.drifts], found.unmatched, problems, options.threshold, options.allowed)
    found.notes, found.broken = found.notes + timed.notes + decision.notes, decision.broken
    print_result(history_text(found), "\n\n", asdict(found), options)
    return INTERRUPTED if timed.interrupted else decision.status


def _add_case(found: History, name: str, results: dict[Side, Result]) -> None:
    timed: list[tuple[Side, Timing]] = []
    steps: list[Step] = []

    def step(before: tuple[Side, Timing], after: tuple[Side, Timing]) -> Step:
        compared = compare_timings(name, before[1], after[1], found.threshold)
        return Step(**vars(compared), commit=_id(after[0]), message=_message(after[0]), previous=_id(before[0]))

    first_right = next((side for side, result in results.items() if result.outcome is Outcome.RIGHT), None)
    for side, result in results.items():
        if side is first_right and steps:
            # The series began with this fault, and is not to blame for it.
            note = f"it was wrong before: {steps[-1].note}"
            steps = [Step(name, Outcome.FIXED, note=note, commit=_id(side), message=_message(side))]
        if result.timing:
            timed.append((side, result.timing))
            steps += [step(*timed[-2:])] if len(timed) > 1 else []
        elif result.outcome in NOT_RIGHT:
            steps.append(Step(name, Outcome.WRONG, note=result.reason, commit=_id(side), message=_message(side)))
    found.steps += steps
    if len(timed) > 2:
        timed_steps = [neighbours for neighbours in steps if neighbours.ratio]
        found.drifts.append(across(timed_steps, step(timed[0], timed[-1]), found.threshold))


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
        ends = [replace(drift, message="(the last against the first)") for drift in found.drifts if drift.case == case]
        for step in (*steps, *ends):
            _, _, new, ratio, interval, *_, verdict = cells(step)
            lines.append([_short(step.commit), printable(step.message)[:44], new, ratio, interval, verdict])
        table = text_table(lines, ["commit", "message", "time", "ratio", "interval", "verdict"], text_columns=2)
        yield f"{printable(case)}\n{table}"
    remarks = [f"{step.case} at {_short(step.commit)}: {step.note}" for step in found.steps if step.note]
    remarks += [str(each) for each in found.unmatched]
    if remarks:
        yield "\n".join(f"- {printable(remark)}" for remark in remarks)
    summary = (
        f"Each build against the one before it, at a threshold of {100 * found.threshold:g}%: {_tally(found.steps)}."
    )
    yield f"{summary}\nThe last against the first: {_tally(found.drifts)}." if found.drifts else summary
    yield from map(printable, found.notes)


def _tally(steps: list[Step]) -> str:
    counts = [f"{len(alike)} {verdict}" for verdict, alike in grouped(steps, lambda step: step.verdict).items()]
    return ", ".join(counts) or "nothing was compared"


def _short(commit: str) -> str:
    return commit[:8] if len(commit) >= 40 and commit.isalnum() else printable(commit)
