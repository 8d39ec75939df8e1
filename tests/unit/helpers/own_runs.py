"""For tests that start pytest themselves."""

import pytest


@pytest.fixture(scope="module", autouse=True)
def outside_xdist():
    """A run that inherited these would take itself for a worker of xdist, and time nothing."""
    with pytest.MonkeyPatch.context() as patch:
        for name in ("PYTEST_XDIST_WORKER", "PYTEST_XDIST_WORKER_COUNT"):
            patch.delenv(name, raising=False)
        yield
