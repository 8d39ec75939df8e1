"""The form of an entry, and the pieces of patterns that many have."""

from dataclasses import dataclass
from enum import IntEnum, IntFlag


class Kind(IntEnum):
    PURE = 0
    EFFECT = 1
    """It changes memory, which shows that the kernel is not stuck."""
    POLL = 2
    """A loop may repeat it until another thread acts, so others get a turn."""
    COLLECTIVE = 3
    """It waits for the lanes in the operand `members`, or else for the whole warp."""
    BARRIER = 4
    BRANCH = 5
    EXIT = 6
    STORE = 7
    """An effect that other blocks may see, so its block may first let them run."""


class Role(IntFlag):
    """How an instruction is counted."""

    COMPUTES = 0
    READS = 1
    WRITES = 2
    """With this or the one before, what its lanes touch in global memory is traffic."""
    UNCOUNTED = 4
    """It is the emulator's own, and no part of the kernel."""


@dataclass(frozen=True)
class Instruction:
    pattern: str
    operands: str = ""
    code: str = ""
    kind: Kind = Kind.PURE
    role: Role = Role.COMPUTES


TYPES = {
    "int": "[su](?:16|32|64)",
    "bits": "b(?:16|32|64)",
    "half": "b?f16(?:x2)?",
    "float": "f32(?:x2)?",
    "data": "[bsu](?:8|16|32|64)|f32|f64",
    "pred": "pred",
    "f32": "f32",
    "f64": "f64",
}

EFFECT, POLL, COLLECTIVE, STORE = Kind.EFFECT, Kind.POLL, Kind.COLLECTIVE, Kind.STORE
FTZ = "(?:.ftz)?"
NAN = "(?:.(?P<nan>NaN))?"
SPACE = "(?:.(?P<space>global|shared|local|param|const)(?:::cta)?)?"
SHARED = ".shared(?:::cta|::cluster)?"
# One host thread runs everything, in one memory, so orders, scopes and hints for caches change nothing.
ORDER = "(?:.(?:relaxed|acquire|release|acq_rel|volatile|cta|cluster|gpu|sys))"
HINTS = r"(?:.(?:nc|ca|cg|cs|lu|cv|wb|wt|L[12]::\w+))*"
VECTOR = "(?:.v[248])?"
COMPARISON = "(?P<op>eq|ne|lt|le|gt|ge|lo|ls|hi|hs|equ|neu|ltu|leu|gtu|geu|num|nan)"

I = Instruction  # noqa: E741
