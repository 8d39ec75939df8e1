"""The public fixtures. Every pytest run imports this, so each fixture leaves its work to the session."""

from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

import pytest

from .items import SESSION, parameter_of

if TYPE_CHECKING:
    from ..measure.handles import KernelHandle, ReferenceHandle
    from ..ops import Case
    from .benchmark_handle import BenchmarkHandle
    from .session import Session


def _session(request: pytest.FixtureRequest) -> "Session":
    return request.config.pluginmanager.get_plugin(SESSION)  # type: ignore[return-value]


@pytest.fixture
def moe_case(request: pytest.FixtureRequest) -> "Case":
    """The case: operation, shape, format and kind of inputs. Choose cases with the `moe_cases` marker."""
    return _session(request).admit(request.node).case


@pytest.fixture
def moe_weights(request: pytest.FixtureRequest, moe_case: "Case") -> Any:
    """The case's seeded weights. They are shared between tests, so do not write to them."""
    return _session(request).pool.inputs.weights(moe_case)


@pytest.fixture
def moe_batch(moe_case: "Case") -> Any:
    """The case's first batch of inputs, with an `out` to fill."""
    from ..ops import operation_of

    return operation_of(moe_case).batches(moe_case)[0]


@pytest.fixture
def moe_kernel(request: pytest.FixtureRequest, moe_case: "Case") -> "KernelHandle":
    """Each chosen kernel in turn, in its worker: `check()` it, or `run(batch)` it."""
    return _session(request).kernel_for(request.node)


@pytest.fixture
def moe_twin(request: pytest.FixtureRequest, moe_kernel: "KernelHandle") -> "KernelHandle":
    """The other build of `moe_kernel`, on the same case. Only kernels that name a twin get such a test."""
    return _session(request).twin_for(request.node)


@pytest.fixture
def moe_reference(request: pytest.FixtureRequest, moe_case: "Case") -> "ReferenceHandle":
    """The right answer for `moe_batch`: `check(output)` against it, or read it as `exact`."""
    from ..measure.handles import ReferenceHandle

    return ReferenceHandle(parameter_of(request.node), _session(request).pool)


@pytest.fixture
def moe_benchmark(request: pytest.FixtureRequest, moe_case: "Case", benchmark: Any) -> "Iterator[BenchmarkHandle]":
    """Checks and then times `moe_kernel`, or a function of `moe_batch`. The time is kept only if the test passes."""
    from .benchmark_handle import BenchmarkHandle
    from .bridge import allow_unused

    yield BenchmarkHandle(_session(request), request, moe_case)
    allow_unused(benchmark)
