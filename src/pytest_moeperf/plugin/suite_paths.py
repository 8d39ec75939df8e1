"""Where the suite's own tests lie. Every pytest run imports this."""

import re
from functools import cache
from pathlib import Path

PACKAGE = Path(__file__).parents[1]


def suite_folder(name: str) -> Path:
    """An editable installation has the suite in its checkout."""
    return PACKAGE / "suite" / name if (PACKAGE / "suite" / name).is_dir() else PACKAGE.parents[1] / "tests" / name


@cache
def is_in_suite(test_file: Path) -> bool:
    return test_file.resolve().parent in (suite_folder("correctness").resolve(), suite_folder("perf").resolve())


def with_suite_folders(arguments: list[str]) -> list[str]:
    """`--pyargs pytest_moeperf.suite` would find no tests in an editable installation."""
    expanded: list[str] = []
    for argument in arguments:
        folders = [str(folder) for folder in _folders(argument)]
        expanded += folders or [argument]
    return expanded


def _folders(argument: str) -> list[Path]:
    named = re.fullmatch(r"pytest_moeperf\.suite(?:\.(correctness|perf))?", str(argument))
    return [*map(suite_folder, [named[1]] if named[1] else ["correctness", "perf"])] if named else []
