"""What a test is to this plugin. Every pytest run imports this."""

from collections import Counter
from collections.abc import Iterable
from typing import Any

import pytest

from ..core.outcome import Outcome

SESSION = "moeperf-session"
RECORD = pytest.StashKey[Any]()
PROBLEMS = pytest.StashKey[dict[str, Outcome]]()
"""The reasons, other than failed tests, for which the run fails."""
LAUNCHED = pytest.StashKey[list[tuple[str, int, str]]]()
"""Each launcher that has ended, with its exit status and the end of what it printed."""
FOUND = pytest.StashKey[dict[pytest.Item, Any]]()
"""For a command that has pytest find its benchmarks, the job that each test asked to have timed."""
POOL = pytest.StashKey[Any]()
"""The workers of such a command, which outlive the run."""


def is_ours(item: pytest.Item) -> bool:
    return "moe_case" in getattr(item, "fixturenames", ())


def is_timed(item: pytest.Item) -> bool:
    return "moe_benchmark" in getattr(item, "fixturenames", ())


def parameter_of(item: pytest.Item) -> Any:
    """The job that one of our tests was parametrized with."""
    return getattr(item, "callspec").params["moe_case"]  # noqa: B009


def file_of(item: pytest.Item) -> str:
    """The test's file, and its class if it has one."""
    return item.nodeid.removesuffix(f"::{item.name}")


def repeated_names(benchmarks: Iterable[pytest.Item]) -> set[str]:
    """The names of cases that several of the benchmarks share."""
    from ..runs.saved import case_name

    return {case_name(name) for name, count in Counter(item.name for item in benchmarks).items() if count > 1}
