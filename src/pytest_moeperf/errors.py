"""The two things that go wrong: the request, or the kernel."""

from collections.abc import Collection


class BadInput(ValueError):
    """A mistake in an option, a file or an adapter. Its message is shown without a traceback."""


class KernelFailure(AssertionError):
    """A kernel gave a wrong result, raised, crashed or hung."""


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
