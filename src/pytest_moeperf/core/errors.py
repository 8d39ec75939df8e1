"""The things that go wrong: the request, the kernel, or an emulator."""

import re
from collections.abc import Collection
from enum import StrEnum, auto
from typing import Any

# This is what Python, torch, C++, the loader and the thread libraries say when the machine has no more to give.
EXHAUSTED = re.compile(
    r"MemoryError|bad_alloc|(?i:(can't|cannot|unable to) allocate|out of memory|memory allocation (still )?failed)"
    r"|failed to map segment|can't start new thread|Thread creation failed|No space left on device|Too many open files"
)
# No case needs one block as large as this, so to ask for it is a mistake in the kernel's sizes.
IMPOSSIBLE_BYTES = 1 << 40


class BadInput(ValueError):
    """A mistake in an option, a file or an adapter. Its message is shown without a traceback."""


class FailureKind(StrEnum):
    WRONG_RESULT = auto()
    CRASH = auto()
    HANG = auto()
    EXCEPTION = auto()
    """The adapter or its library raised."""
    UNUSABLE = auto()
    """Its library is installed, and cannot be loaded."""
    BROKEN_RULE = auto()
    """It wrote where it must not, skipped work, or said something untrue of itself."""
    MACHINE = auto()
    """Its worker was killed from outside, or ran out of memory. That shows nothing about the kernel."""


class KernelFailure(AssertionError):
    """A kernel gave a wrong result, raised, crashed or hung."""

    def __init__(self, message: str, kind: FailureKind = FailureKind.BROKEN_RULE) -> None:
        super().__init__(message)
        self.kind = kind


class NotEmulated(Exception):
    """An emulator lacks a tool, or met something that it does not know. Nothing is shown about the kernel."""


class Interrupted(KeyboardInterrupt):
    """Ctrl-C, together with what was finished before it."""

    def __init__(self, finished: Any) -> None:
        super().__init__()
        self.finished = finished


def exhaustion(error: BaseException | str | None) -> str | None:
    """If an error or a worker's last words say that the machine ran out of something, a sentence about that."""
    text = error if isinstance(error, str) else f"{type(error).__name__}: {error}"
    line = next(filter(EXHAUSTED.search, text.splitlines()), None)
    asked = re.search(r"tried to allocate (\d+) bytes", text)
    if asked and int(asked[1]) > IMPOSSIBLE_BYTES:
        return None
    return line and f"out of memory or another resource: {line.strip(' :')}"


def by_machine(error: BaseException | None) -> bool:
    return error.kind is FailureKind.MACHINE if isinstance(error, KernelFailure) else bool(exhaustion(error))


def cannot_emulate(hardware: str, reason: object) -> str:
    return f"cannot emulate {hardware.upper()}: {reason}"


def headline(failure: KernelFailure) -> str:
    """A failure in one line, for tables and saved runs."""
    return ": ".join(line.strip() for line in str(failure).splitlines()[:2])


def one_of(what: str, value: str, choices: Collection[str]) -> str:
    if value not in choices:
        raise BadInput(f"unknown {what} {value!r}; choose from {', '.join(choices)}")
    return value


def whole_number(what: str, value: object, low: int, high: int) -> int:
    if isinstance(value, bool) or not isinstance(value, int) or not low <= value <= high:
        raise BadInput(f"{what} must be a whole number from {low} to {high}, not {value!r}")
    return value


def true_or_false(what: str, value: object) -> None:
    if not isinstance(value, bool):
        raise BadInput(f"{what} must be True or False, not {value!r}")


def size_up_to(what: str, value: object, high: float) -> float:
    if isinstance(value, bool) or not isinstance(value, int | float) or not 0 <= value <= high:
        raise BadInput(f"{what} must be a number from 0 to {high:g}, not {value!r}")
    return float(value)


def parse_whole_number(text: str, low: int, high: int, what: str = "it") -> int:
    # Python refuses to convert thousands of digits, with a message of its own.
    return whole_number(what, int(text) if text.isdecimal() and len(text) < 30 else text, low, high)
