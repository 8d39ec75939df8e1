"""The public fixtures. Every pytest run imports this, so each imports what it needs when it runs."""

from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

import pytest

from .items import RUNNING

if TYPE_CHECKING:
    from ..measure.handles import KernelHandle, ReferenceHandle
    from ..measure.own_inputs import OwnInputs
    from ..ops import Case
    from .benchmark_handle import BenchmarkHandle
    from .running_test import RunningTest


def _test(request: pytest.FixtureRequest) -> "RunningTest":
    test: RunningTest = request.node.stash[RUNNING]
    return test


def _own_inputs(request: pytest.FixtureRequest) -> "OwnInputs":
    from ..measure.own_inputs import OwnInputs

    def value_of(name: str) -> Any:
        # To make a batch that nobody has asked for would slow every test of the suite.
        is_overridden = len(request._fixturemanager.getfixturedefs(name, request.node) or ()) > 1
        return request.getfixturevalue(name) if is_overridden or name in request.fixturenames else None

    test = _test(request)
    request.addfinalizer(test.pool.restore_inputs)
    return OwnInputs(test.job.case, test.pool, value_of)


@pytest.fixture
def moe_case(request: pytest.FixtureRequest) -> "Case":
    """The case: operation, shape, format and kind of inputs. Choose cases with the `moe_cases` marker."""
    _test(request).admit()
    return _test(request).job.case


@pytest.fixture
def moe_weights(request: pytest.FixtureRequest, moe_case: "Case") -> Any:
    """The case's seeded weights. They are shared between tests, so do not write to them."""
    return _test(request).pool.inputs.case_weights(moe_case)


@pytest.fixture
def moe_batch(moe_case: "Case") -> Any:
    """The case's first batch of inputs, with an `out` to fill."""
    from ..ops import operation_of

    return operation_of(moe_case).batches(moe_case)[0]


@pytest.fixture
def moe_kernel(request: pytest.FixtureRequest, moe_case: "Case") -> "KernelHandle":
    """Each chosen kernel in turn, in its worker: `check()` it, or `run(batch)` it."""
    return _test(request).kernel(_own_inputs(request))


@pytest.fixture
def moe_twin(request: pytest.FixtureRequest, moe_kernel: "KernelHandle") -> "KernelHandle":
    """The other build of `moe_kernel`, on the same case. Only kernels that name a twin get such a test."""
    return _test(request).twin(_own_inputs(request))


@pytest.fixture
def moe_reference(request: pytest.FixtureRequest, moe_case: "Case") -> "ReferenceHandle":
    """The expected output for `moe_weights` and `moe_batch`: `check(output)` against it, or read it as `exact`."""
    from ..measure.handles import ReferenceHandle

    return ReferenceHandle(_test(request).job, _test(request).pool, _own_inputs(request))


@pytest.fixture
def moe_benchmark(request: pytest.FixtureRequest, moe_case: "Case", benchmark: Any) -> "Iterator[BenchmarkHandle]":
    """Checks and then times `moe_kernel`, or a function of `moe_batch`. The time is kept only if the test passes."""
    from .benchmark_handle import BenchmarkHandle
    from .bridge import allow_unused

    yield BenchmarkHandle(_test(request), request, _own_inputs(request))
    allow_unused(benchmark)
