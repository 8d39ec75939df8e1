"""What compared cases mean for the exit status. `ab`, `history`, `bisect`, `compare` and pytest all come here."""

from collections.abc import Iterable, Sequence
from dataclasses import replace
from typing import TypeVar

from ..core.outcome import Outcome
from ..core.report import PASSED, Finding, Report
from ..core.text import counted
from ..core.units import show_error
from ..stats.intervals import is_inconclusive
from .compared import Compared
from .losses import Unmatched
from .saved import Status

T = TypeVar("T")


def objections(cases: Sequence[Compared], threshold: float) -> list[Finding]:
    """What stands against these cases besides their verdicts."""
    findings = []
    for case in cases:
        if is_inconclusive(case.verdict, case.high, threshold):
            remedy = "a longer --time or a quieter machine" if case.paired else "more runs of each, or `moeperf ab`,"
            message = f"{case.case} may take up to {case.high:.2f} times as long; {remedy} would settle it."
            findings.append(Finding(Outcome.INCONCLUSIVE, message))
        if case.less_accurate and not case.swept:
            before, after = (
                show_error(case.base_error or 0),
                "a NaN or a crash" if case.new_error is None else show_error(case.new_error),
            )
            message = f"The kernel error of {case.case} grew from {before} to {after}."
            findings.append(Finding(Outcome.LESS_ACCURATE, message))
    if worse := sum(case.less_accurate and case.swept for case in cases):
        message = f"The kernel error grew in {counted(worse, 'test')} of the accuracy sweep."
        findings.append(Finding(Outcome.LESS_ACCURATE, message))
    return findings


def stopped_in(status: Status) -> list[Finding]:
    reasons = status.selection.benchmarks
    return [Finding(Outcome.STOPPED, f"{name} was not judged: {reasons.get(name)}") for name in status.stopped]


def judged(report: Report[T], cases: Sequence[Compared], unmatched: Iterable[Unmatched], threshold: float) -> Report[T]:
    """The report, with what these cases add to its findings."""
    # An inconclusive case is among the objections unless its interval is narrow enough to pass.
    timed = [
        Outcome.CORRECT if case.verdict is Outcome.INCONCLUSIVE else case.verdict for case in cases if not case.swept
    ]
    # The sweep can fail a comparison. Only the benchmarks can pass it.
    broken = [case.verdict for case in cases if case.swept and case.verdict is Outcome.WRONG]
    findings = [*map(Finding, timed + broken), *objections(cases, threshold), *report.findings]
    if set(timed) == {Outcome.BROKEN_ON_BOTH}:
        message = "No time was compared, since a kernel that is wrong is never timed. Choose a case that it gets right."
        findings.append(Finding(Outcome.BROKEN_ON_BOTH, message))
    if lost := sum(case.lost for case in unmatched) + sum(
        case.swept and case.verdict is Outcome.LOST for case in cases
    ):
        findings.append(Finding(Outcome.LOST, f"The candidate lost {counted(lost, 'case')}."))
    report = replace(report, findings=findings)
    highs = [case.high or 0 for case in cases if case.verdict is Outcome.INCONCLUSIVE]
    if highs and report.exit_status == PASSED and not any(finding.message for finding in findings):
        note = f"That passes: no inconclusive case takes over {max(highs):.2f} times as long."
        return replace(report, notes=[*report.notes, note])
    return report
