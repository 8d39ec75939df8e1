"""The public fixtures."""

from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

import pytest

from .state import lab_session

if TYPE_CHECKING:
    from ..cases.case import Case
    from .handles import BenchmarkHandle, KernelHandle, ReferenceHandle


@pytest.fixture
def moe_case(request: pytest.FixtureRequest) -> "Case":
    """The case: operation, shape, format and kind of inputs. Choose cases with the `moe_cases` marker."""
    return lab_session(request.config).admit(request.node)


@pytest.fixture
def moe_weights(request: pytest.FixtureRequest, moe_case: "Case") -> Any:
    """The case's seeded weights. They are shared between tests, so do not write to them."""
    return lab_session(request.config).lab.stocks.weights(moe_case)


@pytest.fixture
def moe_batch(moe_case: "Case") -> Any:
    """The case's first batch of inputs, with an `out` to fill."""
    from ..ops import OPS

    return OPS[moe_case.op].batches(moe_case)[0]


@pytest.fixture
def moe_kernel(request: pytest.FixtureRequest, moe_case: "Case") -> "KernelHandle":
    """Each chosen kernel in turn, in its worker: `check()` it, or `run(batch)` it."""
    from .handles import KernelHandle

    return KernelHandle(lab_session(request.config).trial(request.node))


@pytest.fixture
def moe_twin(request: pytest.FixtureRequest, moe_kernel: "KernelHandle") -> "KernelHandle":
    """The other build of `moe_kernel`, on the same case. Only kernels that name a twin get such a test."""
    from .handles import KernelHandle

    return KernelHandle(lab_session(request.config).twin(request.node))


@pytest.fixture
def moe_reference(request: pytest.FixtureRequest, moe_case: "Case") -> "ReferenceHandle":
    """The right answer for `moe_batch`: `check(output)` against it, or read it as `exact`."""
    from .handles import ReferenceHandle

    session = lab_session(request.config)
    return ReferenceHandle(moe_case, session.lab.stocks, session.trial_if_any())


@pytest.fixture
def moe_benchmark(request: pytest.FixtureRequest, moe_case: "Case", benchmark: Any) -> "Iterator[BenchmarkHandle]":
    """Checks and then times `moe_kernel`, or a function of `moe_batch`. The time is kept only if the test passes."""
    from .bridge import Recorder
    from .handles import BenchmarkHandle

    session = lab_session(request.config)
    recorder = session.recorder = Recorder(benchmark, request.node)
    yield BenchmarkHandle(recorder, session, moe_case, lambda: request.getfixturevalue("moe_batch"))
    recorder.close()
