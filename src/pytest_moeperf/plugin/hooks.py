"""The hooks that this plugin adds to pytest. Every pytest run imports this."""

from typing import TYPE_CHECKING

import pytest

if TYPE_CHECKING:
    from ..measure.job import Job


@pytest.hookspec(firstresult=True)
def pytest_moeperf_benchmark(item: pytest.Item, job: "Job") -> bool | None:
    """A test has called `moe_benchmark`. The first plugin that returns True has taken the job."""
