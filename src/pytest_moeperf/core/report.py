"""What a run of pytest or of a command found. Its last lines, its JSON and its exit status all follow from this."""

from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Generic, TypeVar

from .outcome import ALLOWABLE, Outcome, allowing
from .text import counted

T = TypeVar("T", covariant=True)
# The last is the status that a shell gives a program which Ctrl-C ended.
PASSED, FAILED, COULD_NOT_TELL, INTERRUPTED = 0, 1, 2, 130
_FAILING = {Outcome.WRONG, Outcome.SLOWER, Outcome.LESS_ACCURATE, Outcome.LOST, Outcome.UNMET}
_UNDECIDED = {Outcome.INCONCLUSIVE, Outcome.UNCHECKED, Outcome.STOPPED, Outcome.BROKEN}
_PASSING = {Outcome.CORRECT, Outcome.SAME, Outcome.FASTER, Outcome.FIXED, Outcome.INCONCLUSIVE}


@dataclass(frozen=True)
class Finding:
    """One thing that counts towards the exit status."""

    outcome: Outcome
    message: str = ""
    """It is empty if the tables say it already."""


@dataclass(frozen=True)
class Report(Generic[T]):
    result: T
    """What the tables show: a comparison, a history, the records of pytest's tests, and so on."""
    findings: Sequence[Finding]
    notes: Sequence[str] = ()
    """Remarks that do not count towards the exit status."""
    allowed: Collection[Outcome] = ()
    interrupted: bool = False

    @property
    def exit_status(self) -> int:
        """One failure decides. Otherwise something must have passed, and nothing may be undecided."""
        if self.interrupted:
            return INTERRUPTED
        outcomes = {finding.outcome for finding in self.findings}
        not_allowed = outcomes - set(self.allowed)
        if not_allowed & _FAILING:
            return FAILED
        if not_allowed & _UNDECIDED or not outcomes & _PASSING:
            return COULD_NOT_TELL
        return PASSED

    @property
    def broken(self) -> bool:
        """Something other than a kernel failed, so the result is not complete."""
        return self.interrupted or any(
            finding.outcome in (Outcome.BROKEN, Outcome.STOPPED) for finding in self.findings
        )

    def remarks(self, option_prefix: str = "--") -> list[str]:
        """The lines under the tables: the notes, why the run does not pass, and the options that would let it."""
        explained = [finding for finding in self.findings if finding.message]
        lines = [*self.notes, *(finding.message for finding in explained)]
        if self.interrupted:
            lines.append("The command was interrupted, so its result is not complete.")
        for outcome, what in ALLOWABLE.items():
            if outcome not in self.allowed and any(finding.outcome is outcome for finding in explained):
                lines.append(f"To pass although {what}, give {allowing(outcome, option_prefix)}.")
        return list(dict.fromkeys(lines))


def could_not_run(reasons: Sequence[str], of_what: str = "") -> list[Finding]:
    """One finding for all the cases that apply and could not run. `reasons` has one for each."""
    if not reasons:
        return []
    cases = f"{counted(len(reasons), 'case')} {of_what}".rstrip()
    return [Finding(Outcome.UNCHECKED, f"{cases} could not run. The first reason: {reasons[0]}")]


def never_ran(named: Mapping[str, Collection[str]], attempts: Iterable[tuple[str, str | None]]) -> list[Finding]:
    """A finding for each of the user's choices of which no kernel ran.

    `named` has the kernels of each choice. `attempts` has a kernel for each job, with the reason if it was refused.
    Jobs that lack their hardware are left out of it, since the markers promise that those only skip.
    """
    findings, attempts = [], list(attempts)
    for choice, kernels in named.items():
        reasons = [reason for kernel, reason in attempts if kernel in kernels]
        if reasons and all(reasons):
            findings.append(Finding(Outcome.UNCHECKED, f"{choice} was not checked on any case: {reasons[0]}"))
    return findings
