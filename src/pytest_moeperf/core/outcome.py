"""What can come of a job or a comparison, and the exit status that follows. pytest and every command use these."""

from collections.abc import Collection, Iterable, Mapping, Sequence
from enum import StrEnum, auto

from .text import counted


class Outcome(StrEnum):
    """Tables list them in this order."""

    WRONG = auto()
    SLOWER = auto()
    LESS_ACCURATE = auto()
    FASTER = auto()
    FIXED = auto()
    """The base is wrong and the new side is right, so there is no time to compare with."""
    UNCLEAR = auto()
    """The interval includes the threshold."""
    SAME = auto()
    RIGHT = auto()
    KNOWN_FAULT = auto()
    REFUSED = auto()
    """The job does not apply to the kernel or to this machine."""
    UNMEASURED = auto()
    """Nothing stands in the job's way, and it has not run."""
    LOST = auto()
    """Something had to be measured, such as a case of the baseline, and was not."""
    UNMET = auto()
    """The run did not meet a demand of the user's, such as --moe-require."""
    UNCHECKED = auto()
    """A case that applies could not run, or a kernel or a commit's code that the user asked about never ran."""
    STOPPED = auto()
    """The machine stopped it, and did so again when it was retried."""
    BROKEN = auto()
    """It failed for a cause outside the kernel, such as a mistake in the test or a full disk."""


class Ground(StrEnum):
    """Why a job is refused."""

    INAPPLICABLE = auto()
    """The kernel never claimed such a case, so no test is made for it."""
    UNSUPPORTED = auto()
    """The format or the library refuses this very case. The test is skipped, and the machine is not to blame."""
    POINTLESS = auto()
    """It ran, on weights or inputs that cannot tell a wrong kernel from a right one. The test is skipped."""
    NO_HARDWARE = auto()
    """The test is skipped, and that counts against --moe-require."""
    UNAVAILABLE = auto()
    """The machine lacks a library. That also counts against a kernel that was named."""
    TOO_LARGE = auto()
    """The budget or the machine is too small for a size of the suite's own. The test is skipped."""
    BLOCKED = auto()
    """The emulator lacks something, or the machine cannot hold a size that the user chose."""
    BUSY = auto()
    """Other programs have the memory or the cores that it needs."""

    @property
    def leaves_unchecked(self) -> bool:
        """The case applies and could not run, so the run cannot pass."""
        return self in (Ground.BLOCKED, Ground.BUSY)


MOVED = (Outcome.SLOWER, Outcome.FASTER)
ALLOWABLE = {
    Outcome.LOST: "cases were lost",
    Outcome.UNCLEAR: "a large slowdown was not ruled out",
    Outcome.LESS_ACCURATE: "an error grew",
    Outcome.UNCHECKED: "something that applies never ran",
}
"""Each has an option, which lets a run pass although this happened."""
_FAILING = {Outcome.WRONG, Outcome.SLOWER, Outcome.LESS_ACCURATE, Outcome.LOST, Outcome.UNMET}
_OPEN = {Outcome.UNCLEAR, Outcome.UNCHECKED, Outcome.STOPPED, Outcome.BROKEN}
_PASSING = {Outcome.RIGHT, Outcome.SAME, Outcome.FASTER, Outcome.FIXED, Outcome.UNCLEAR}
PASSED, FAILED, COULD_NOT_TELL = 0, 1, 2


def exit_status(outcomes: Iterable[Outcome], allowed: Collection[Outcome] = ()) -> int:
    """One failure decides. Otherwise something must have been shown, and nothing may be left open."""
    found = set(outcomes)
    if (counted := found - set(allowed)) & _FAILING:
        return FAILED
    return PASSED if found & _PASSING and not counted & _OPEN else COULD_NOT_TELL


def allowing(outcome: Outcome, prefix: str = "--") -> str:
    """The option that allows it."""
    return f"{prefix}allow-{outcome.replace('_', '-')}"


def explained(problems: Mapping[str, Outcome], allowed: Collection[Outcome], prefix: str = "--") -> list[str]:
    """The reasons why a run is not green, and then the options that would allow them."""
    kinds = (each for each in ALLOWABLE if each in problems.values() and each not in allowed)
    return [*problems, *(f"To pass although {ALLOWABLE[each]}, give {allowing(each, prefix)}." for each in kinds)]


def could_not_run(reasons: Sequence[str]) -> dict[str, Outcome]:
    """The line that counts the cases which apply and could not run. `reasons` has one for each."""
    if not reasons:
        return {}
    return {f"{counted(len(reasons), 'case')} could not run. The first reason: {reasons[0]}": Outcome.UNCHECKED}


def never_ran(named: Mapping[str, Collection[str]], tried: Iterable[tuple[str, str | None]]) -> dict[str, Outcome]:
    """A problem for each of the user's choices of which no kernel ran.

    `named` has the kernels of each choice. `tried` has a kernel for each job, with the reason if it was refused. Jobs
    that lack their hardware are left out of it, since the markers promise that those only skip.
    """
    problems, tried = {}, list(tried)
    for choice, kernels in named.items():
        if (reasons := [reason for kernel, reason in tried if kernel in kernels]) and all(reasons):
            problems[f"{choice} was not checked on any case: {reasons[0]}"] = Outcome.UNCHECKED
    return problems
