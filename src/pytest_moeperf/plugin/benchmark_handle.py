"""What `moe_benchmark` hands to a test."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial

import pytest
from torch import Tensor

from ..core.arithmetic import Arithmetic
from ..core.errors import BadInput
from ..kernels.function import function_spec
from ..measure.handles import KernelHandle
from ..measure.job import Job
from ..ops import Case
from .session import Session


class BenchmarkHandle:
    """Call it once in a test."""

    def __init__(self, session: Session, request: pytest.FixtureRequest, case: Case) -> None:
        self._session, self._request, self._case = session, request, case

    def __call__(
        self, kernel: KernelHandle | Callable[..., object], *arguments: object, arithmetic: Arithmetic | None = None
    ) -> None:
        """Check and time `moe_kernel`, or a function that returns or fills the output for `moe_batch`."""
        if not isinstance(kernel, KernelHandle):
            job = self._function_job(kernel, arguments, arithmetic or Arithmetic())
        elif arguments or arithmetic:
            raise BadInput("moe_benchmark(moe_kernel) takes nothing more: its adapter declares the arithmetic")
        else:
            job = kernel._job
        self._session.benchmark(self._request.node, job)

    def _function_job(self, function: object, arguments: tuple[object, ...], arithmetic: Arithmetic) -> Job:
        if not callable(function):
            raise BadInput(f"moe_benchmark takes the moe_kernel fixture or a function, not a {type(function).__name__}")
        if not isinstance((batch := self._request.getfixturevalue("moe_batch")).out, Tensor):
            raise BadInput(f"{self._case.op} can be timed only through an adapter")
        title = getattr(function, "__name__", type(function).__name__)
        spec = function_spec(partial(function, *arguments), title, self._case, arithmetic)
        spec = replace(spec, process=replace(self._session.settings.process, in_process=True))
        return Job(self._case.planned(draws=1, layers=1), spec, own_batch=batch)
