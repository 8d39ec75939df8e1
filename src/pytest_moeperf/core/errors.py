"""The things that go wrong: the request, the kernel, or an emulator."""

import errno
import os
import sys
from collections.abc import Collection
from enum import StrEnum, auto
from typing import Any

# A system call fails with one of these when the machine has no more to give.
EXHAUSTED = (errno.ENOMEM, errno.ENOSPC, errno.EDQUOT, errno.EMFILE, errno.ENFILE)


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
    """An emulator lacks a tool, or met something that it does not know. That says nothing about the kernel."""


class CouldNotRun(Exception):
    """A further case that a test asked for applies, and the machine cannot run it now."""


class OutOfTime(Exception):
    """A command's time ran out in the middle of a repetition."""


class Interrupted(KeyboardInterrupt):
    """Ctrl-C, together with what was finished before it."""

    def __init__(self, finished: Any) -> None:
        super().__init__()
        self.finished = finished


def exhaustion(error: BaseException | None) -> str | None:
    """If an error or its cause means that the machine ran out of something, a sentence about that."""
    if error is None:
        return None
    if isinstance(error, OSError) and error.errno in EXHAUSTED:
        return f"out of memory or another resource: {os.strerror(error.errno)}"
    # Every pytest run imports this module, so it cannot import torch.
    if isinstance(error, (MemoryError, getattr(sys.modules.get("torch"), "OutOfMemoryError", MemoryError))):
        return f"out of memory: {str(error).partition(os.linesep)[0] or type(error).__name__}"
    return exhaustion(error.__cause__)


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
