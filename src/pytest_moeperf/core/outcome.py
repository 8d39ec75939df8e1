"""What can come of a job or a comparison. pytest and every command use these."""

from enum import StrEnum, auto


class Outcome(StrEnum):
    """Tables list them in this order."""

    WRONG = auto()
    SLOWER = auto()
    LESS_ACCURATE = auto()
    FASTER = auto()
    FIXED = auto()
    """The baseline is wrong and the candidate is correct, so there is no time to compare with."""
    BROKEN_ON_BOTH = auto()
    """The baseline and the candidate are both wrong. That neither passes nor fails."""
    INCONCLUSIVE = "unclear"
    """The interval includes the threshold."""
    SAME = auto()
    CORRECT = "right"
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
    """It could not be judged, as when its library does not load, its test has a mistake or the disk is full."""


class Ground(StrEnum):
    """Why a job is refused."""

    INAPPLICABLE = auto()
    """The kernel never claimed such a case, so no test is made for it."""
    UNSUPPORTED = auto()
    """The format or the library refuses this very case. The test is skipped, and the machine is not to blame."""
    POINTLESS = auto()
    """It ran, on weights or inputs that cannot tell a wrong kernel from a correct one. The test is skipped."""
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
    Outcome.INCONCLUSIVE: "a large slowdown was not ruled out",
    Outcome.LESS_ACCURATE: "a kernel error grew",
    Outcome.UNCHECKED: "something that applies never ran",
}
"""Each has an option, which lets a run pass although this happened."""


def allowing(outcome: Outcome, prefix: str = "--") -> str:
    """The option that allows it."""
    return f"{prefix}allow-{outcome.replace('_', '-')}"
