"""What a test is to this plugin. Every pytest run imports this."""

from collections import Counter
from collections.abc import Iterable
from typing import Any

import pytest

from ..core.report import Finding

SESSION = "moeperf-session"
RECORD = pytest.StashKey[Any]()
RUNNING = pytest.StashKey[Any]()
"""The state of a test of ours, while it runs."""
FINDINGS = pytest.StashKey[list[Finding]]()
"""The reasons, other than failed tests, for which the run fails."""
LAUNCHED = pytest.StashKey[list[tuple[str, int, str]]]()
"""Each launcher that has ended, with its exit status and the end of what it printed."""


def is_ours(item: pytest.Item) -> bool:
    return "moe_case" in getattr(item, "fixturenames", ())


def is_timed(item: pytest.Item) -> bool:
    return "moe_benchmark" in getattr(item, "fixturenames", ())


def ends_the_test(report: pytest.TestReport) -> bool:
    """Each test has one such report: that of its call, or that of a set-up which did not get so far."""
    return report.when == "call" or (report.when == "setup" and not report.passed)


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
