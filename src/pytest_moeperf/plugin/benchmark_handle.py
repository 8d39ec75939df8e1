"""What `moe_benchmark` hands to a test."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial

import pytest
from torch import Tensor

from ..core.arithmetic import Arithmetic
from ..core.errors import BadInput
from ..kernels.function import FunctionCall, function_spec
from ..measure.handles import KernelHandle
from ..measure.job import Job
from .running_test import RunningTest


class BenchmarkHandle:
    """Call it once in a test."""

    def __init__(self, test: RunningTest, request: pytest.FixtureRequest) -> None:
        self._test, self._request, self._case = test, request, test.job.case
        self._was_called = False

    def __call__(
        self, kernel: KernelHandle | Callable[..., object], *arguments: object, arithmetic: Arithmetic | None = None
    ) -> None:
        """Check and time `moe_kernel`, or a function that returns or fills the output for `moe_batch`."""
        if self._was_called:
            raise BadInput("moe_benchmark can be called only once in a test")
        self._was_called = True
        if not isinstance(kernel, KernelHandle):
            job = self._function_job(kernel, arguments, arithmetic or Arithmetic())
        elif arguments or arithmetic:
            raise BadInput("moe_benchmark(moe_kernel) takes nothing more: its adapter declares the arithmetic")
        else:
            job = kernel._job
        if job.case.plan.resident_experts and not job.case.plan.stand_in and job != self._test.job:
            # `moe_kernel.on` plans for checking, which drops experts without keeping their load.
            job = self._test.settings.planner.size(job, timed=True)
        self._test.item.ihook.pytest_moeperf_benchmark(item=self._test.item, job=job)

    def _function_job(self, function: object, arguments: tuple[object, ...], arithmetic: Arithmetic) -> Job:
        if not callable(function):
            raise BadInput(f"moe_benchmark takes the moe_kernel fixture or a function, not a {type(function).__name__}")
        if not isinstance((batch := self._request.getfixturevalue("moe_batch")).out, Tensor):
            raise BadInput(f"{self._case.op} can be timed only through an adapter")
        title = getattr(function, "__name__", type(function).__name__)
        call = FunctionCall.of(function, arguments, self._test.pool.inputs.weights(self._case), batch)
        spec = function_spec(partial(function, *arguments), call, title, self._case, arithmetic)
        spec = replace(spec, process=replace(self._test.settings.process, in_process=True))
        return Job(self._case.planned(draws=1, layers=1), spec, own_batch=batch)
