"""What a run is meant to time. It is saved with the run, so that a lost case can be told from one that was left out."""

from collections.abc import Iterable
from importlib.metadata import version

import pytest

from ..history.runs import Selection, case_name
from .items import file_of
from .options import REPEATABLE, SINGLE, value_of

# These choose neither the cases nor their workloads.
NEUTRAL = ("moe_require", "moe_python", "moe_faults", "moe_compare", "moe_threshold", "moe_timeout", "moe_dump")
PYTEST_OPTIONS = ("keyword", "markexpr", "deselect", "ignore", "ignore_glob", "lf", "stepwise")


def selection_of(config: pytest.Config, benchmarks: Iterable[pytest.Item]) -> Selection:
    given = {name: value_of(config, name) for name in (*REPEATABLE, *SINGLE) if name not in NEUTRAL}
    given |= {name: config.getoption(name, None) for name in PYTEST_OPTIONS}
    given["paths"] = sorted(config.args) if config.args_source == config.ArgsSource.ARGS else None
    # Another release of the suite may have other cases.
    given["release"] = version("pytest-moeperf")
    options = {name: str(value) for name, value in given.items() if value}
    return Selection(options, {saved_name(item): "" for item in benchmarks})


def saved_name(item: pytest.Item) -> str:
    return f"{file_of(item)}::{case_name(item.name)}"
