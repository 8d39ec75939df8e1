"""What a test is to this plugin. Every pytest run imports this."""

from typing import Any

import pytest

COLLECTOR, SESSION = "moeperf-collector", "moeperf-session"
RECORD = pytest.StashKey[Any]()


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
