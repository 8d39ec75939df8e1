"""Contracts with the parts of the GPU libraries that the emulator does not run.

After `tox -e emulated-cuda`, run them with `tox exec -e emulated-cuda -- pytest tests/contracts`.
"""

import pytest

from pytest_moeperf.ops import operation_of


@pytest.fixture
def bound_call():
    """An adapter's real call, on CPU tensors."""

    def bind(adapter, case):
        kernel, operation = adapter(), operation_of(case)
        kernel.device = "cpu"
        kernel.load(operation.weights(case, lambda _: None))
        return kernel.bind(operation.batches(case)[0])

    return bind
