"""`moeperf history`: every benchmark on a series of builds, interleaved."""

import re
from argparse import ArgumentParser, Namespace
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from itertools import pairwise
from textwrap import indent

from ..builds.checkout import BuildFailed
from ..builds.git import commits_in
from ..builds.prepare import Build
from ..core.errors import BadInput
from ..core.outcome import Outcome
from ..core.report import Finding, Report
from ..core.text import counted, grouped, printable, text_table
from ..core.units import show_time
from ..measure.across_builds import checked_of, compare_timings, with_baselines
from ..measure.results import Result, Timing
from ..render.comparison import cells, verdict_text
from ..render.counts import changed_counts, changes_table, counts_tally
from ..render.report import kind_of, write_report
from ..render.sweep import sweep_remarks, sweep_table, tally_text
from ..runs.compared import Compared
from ..runs.comparison import SweepTally, across
from ..runs.correctness import correctness_change
from ..runs.counts import compare_counts, on_the_emulator
from ..runs.findings import judged
from ..runs.losses import Unmatched
from ..runs.saved import read_run
from .across_builds.arguments import BUILD_HELP, Workbench, add_build_arguments, workbench
from .across_builds.findings import findings_in, notes_in, unmatched_in
from .across_builds.sweeps import run_sweeps
from .across_builds.timing import run_benchmarks
from .arguments import PICTURE, add_storage, checked
from .outputs import deliver, output_file

# Each build of a history has a Python process of its own for as long as the command runs.
MOST_BUILDS = 64
# A path to an interpreter may have two dots too, but only next to a slash.
ENDS = "(the last against the first)"
RANGE = re.compile(r"(?<!/)\.\.(?!/)")


@dataclass(frozen=True, kw_only=True)
class Step(Compared):
    """One case on one build, against the last build before it that was timed, or else that ran it."""

    commit: str
    message: str
    previous: str | None = None


@dataclass(frozen=True)
class History:
    threshold: float
    steps: list[Step]
    drifts: list[Step]
    """For each case that was timed on more than two builds, the last of them against the first."""
    unmatched: list[Unmatched]
    runs: list[str]
    sweeps: list[SweepTally] = field(default_factory=list)
    """The last build against the first."""


def add_arguments(parser: ArgumentParser) -> None:
    parser.add_argument("builds", nargs="+", metavar="BUILD", help=f"a range of commits, {BUILD_HELP}")
    explanation = f"{PICTURE} (default: history.html)"
    parser.add_argument("-o", "--output", type=checked(output_file), default="history.html", help=explanation)
    add_build_arguments(parser, "A..B | BUILD BUILD...", 360)
    add_storage(parser)


def run(options: Namespace) -> int:
    kind_of(options.output)
    specs = [commit for spec in options.builds for commit in (commits_in(spec) if RANGE.search(spec) else [spec])]
    if not 2 <= len(specs) <= MOST_BUILDS:
        advice = "give a range or more builds" if len(specs) < 2 else "`moeperf bisect` searches a long range"
        raise BadInput(f"a history takes 2 to {MOST_BUILDS} builds, not {len(specs)}; {advice}")
    with workbench(options, specs) as bench:
        builds, unbuilt = _built(specs, bench)
        labels = [f"{build.commit.id[:7] if build.checkout else n}-history" for n, build in enumerate(builds, 1)]
        timed = run_benchmarks(options, builds, labels, bench)
        sweeps, interrupted = run_sweeps(options, timed, bench)

    steps, drifts = [], []
    for case in timed.cases:
        own_steps, drift = _steps_of(case.benchmark.name, case.results, options.threshold)
        counted_steps, counted_ends = _counted_steps_of(case.benchmark.name, case.results)
        card = case.benchmark.job.spec.emulated_card
        own_steps = [on_the_emulator(step, card.name) if card else step for step in own_steps]
        places = {_id(build): place for place, build in enumerate(builds)}
        steps += sorted(own_steps + counted_steps, key=lambda step: places[step.commit]) if card else own_steps
        drifts += [drift] if drift else counted_ends
    files = [paths[0] for paths in timed.saved if paths]
    history = History(options.threshold, steps, drifts, unmatched_in(timed), [*map(str, files)])
    findings, notes = findings_in(timed, bench.collection) + unbuilt, notes_in(timed)
    changes = [step for sweep in sweeps for step in sweep.steps()]
    for before, after, change in sorted(changes, key=lambda step: builds.index(step[1])):
        # A fault that a build only inherits is in the tally.
        if change.verdict is not Outcome.BROKEN_ON_BOTH:
            history.steps.append(_step(change, before, after))
    for sweep in sweeps:
        history.sweeps.append(sweep.tally())
        findings += sweep.findings()
        notes += sweep.notes()
    if files and any(step.ratio or step.was_counted for step in steps):
        try:
            write_report([*map(read_run, files)], options.output, "", options.threshold)
        except (BadInput, OSError, KeyboardInterrupt) as error:
            findings.append(Finding(Outcome.BROKEN, f"{options.output} was not written: {str(error) or 'interrupted'}"))
        else:
            saved = f"{counted(len(files), 'run')} saved in {files[0].parent}"
            notes.insert(0, f"{saved}, and the charts in {options.output}")
    report = Report(history, findings, notes, options.allowed, interrupted)
    report = judged(report, [*history.steps, *drifts], history.unmatched, options.threshold)
    return deliver(report, "\n\n".join(history_text(report)), options)


def _built(specs: Sequence[str], bench: Workbench) -> tuple[list[Build], list[Finding]]:
    """The builds that succeed, and a finding for each that fails."""
    builds, unbuilt = [], []
    for place, spec in enumerate(specs):
        try:
            builds.append(bench.prepare(spec))
        except BuildFailed as failure:
            # The step over a commit in the middle covers what it changed. Nothing covers an end.
            outcome = Outcome.REFUSED if 0 < place < len(specs) - 1 else Outcome.UNCHECKED
            unbuilt.append(Finding(outcome, f"Left out: {failure}."))
    if len(builds) < 2:
        raise BadInput("a history needs at least two builds")
    return builds, unbuilt


def _steps_of(name: str, results: Mapping[Build, Result], threshold: float) -> tuple[list[Step], Step | None]:
    """One case's steps, and its last timed build against the first if there are more than two."""
    timed: list[tuple[Build, Timing]] = []
    steps: list[Step] = []

    def step(before: tuple[Build, Timing], after: tuple[Build, Timing]) -> Step:
        return _step(compare_timings(name, before[1], after[1], threshold), before[0], after[0])

    outcomes = {build: result.outcome for build, result in results.items()}
    baselines = {build: baseline for baseline, build in with_baselines(outcomes)}
    for build, result in results.items():
        if build in baselines:
            before = results[baselines[build]]
            change = correctness_change(name, checked_of(before), checked_of(result))
            if change and not (before.measured and result.measured):
                steps.append(_step(change, baselines[build], build))
        if result.timing:
            if timed:
                steps.append(step(timed[-1], (build, result.timing)))
            timed.append((build, result.timing))
    if len(timed) <= 2:
        return steps, None
    timed_steps = [neighbours for neighbours in steps if neighbours.ratio]
    return steps, across(timed_steps, step(timed[0], timed[-1]), threshold)


def _counted_steps_of(name: str, results: Mapping[Build, Result]) -> tuple[list[Step], list[Step]]:
    """The same on the emulated GPU, where a case has a step for each autotune config."""
    counted = {build: result.counted for build, result in results.items() if result.counted}

    def steps(before: Build, after: Build) -> list[Step]:
        return [_step(change, before, after) for change in compare_counts(name, counted[before], counted[after])]

    builds = list(counted)
    ends = steps(builds[0], builds[-1]) if len(builds) > 2 else []
    return [step for pair in pairwise(builds) for step in steps(*pair)], ends


def _step(change: Compared, before: Build, after: Build) -> Step:
    return Step(**vars(change), commit=_id(after), message=_message(after), previous=_id(before))


def _id(build: Build) -> str:
    return build.commit.id if build.checkout and not build.commit.dirty else build.name


def _message(build: Build) -> str:
    return (build.commit.message or "") if _id(build) == build.commit.id else ""


def history_text(report: Report[History]) -> Iterator[str]:
    history = report.result
    timed_steps = [step for step in history.steps if not (step.swept or step.emulated)]
    timed_drifts = [drift for drift in history.drifts if not drift.was_counted]
    counted_steps = [step for step in history.steps if step.was_counted]
    counted_drifts = [replace(drift, message=ENDS) for drift in history.drifts if drift.was_counted]
    yield from _emulated_steps([step for step in history.steps if step.emulated], counted_drifts)
    for case, steps in grouped(timed_steps, lambda step: step.case).items():
        first = next((step for step in steps if step.ratio), None)
        lines = []
        if first:
            seconds = show_time(first.base_seconds or 0)
            lines.append([_short(first.previous or ""), "(the first timed)", seconds, "-", "-", "-"])
        drifts = [drift for drift in timed_drifts if drift.case == case]
        ends = [replace(drift, message=ENDS) for drift in drifts]
        for step in (*steps, *ends):
            _, _, new, ratio, interval, *_, verdict = cells(step)
            lines.append([_short(step.commit), printable(step.message)[:44], new, ratio, interval, verdict])
        table = text_table(lines, ["commit", "message", "time", "ratio", "interval", "verdict"], text_columns=2)
        yield f"{printable(case)}\n{table}"
    remarks = [f"{step.case} at {_short(step.commit)}: {step.note}" for step in timed_steps if step.note]
    for commit, steps in grouped((step for step in history.steps if step.swept), lambda step: step.commit).items():
        yield f"{_short(commit)} {printable(steps[0].message)}".rstrip() + f"\n{sweep_table(steps, printable)}"
        remarks += (f"at {_short(commit)}, {remark}" for remark in sweep_remarks(steps))
    remarks += map(str, history.unmatched)
    if remarks:
        yield "\n".join(f"- {printable(remark)}" for remark in remarks)
    threshold = f"{100 * history.threshold:g}%"
    summary = f"Each build against the one before it, at a threshold of {threshold}: {_tally(timed_steps)}."
    if any(step.emulated for step in history.steps):
        summary = f"{summary}\n" if timed_steps else "Each build against the one before it. "
        summary += counts_tally(counted_steps)
    tallies = [_tally(timed_drifts) + "."] if timed_drifts else []
    tallies += [printable(tally_text(tally)) for tally in history.sweeps]
    yield f"{summary}\nThe last against the first: " + "\n".join(tallies) if tallies else summary
    yield from map(printable, report.remarks())


def _emulated_steps(steps: Sequence[Step], drifts: Sequence[Step]) -> Iterator[str]:
    """Each names both its ends, since the counts step over a commit that is wrong."""
    for case, own in grouped([*steps, *drifts], lambda step: step.case).items():
        notes = dict.fromkeys(step.note for step in own if step.note and step.was_counted)
        lines = [printable(case), *(f"- {printable(note)}" for note in notes)]
        for step in own:
            span = f"{_short(step.previous or '')}..{_short(step.commit)} {printable(step.message)}".rstrip()
            if not step.was_counted:
                lines.append(f"{span}: {printable(step.note)}")
            elif changed_counts(step):
                lines += [f"{span}:", indent(changes_table(step, printable), "    ")]
            else:
                lines.append(f"{span}: no count changed")
        yield "\n".join(lines)


def _tally(steps: list[Step]) -> str:
    counts = Counter(step.verdict for step in steps)
    return ", ".join(f"{count} {verdict_text(verdict)}" for verdict, count in counts.items()) or "nothing was compared"


def _short(commit: str) -> str:
    return commit[:8] if len(commit) >= 40 and commit.isalnum() else printable(commit)
