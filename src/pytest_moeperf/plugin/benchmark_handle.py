"""What `moe_benchmark` hands to a test."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial

import pytest
from torch import Tensor

from ..core.arithmetic import Arithmetic
from ..core.errors import BadInput
from ..kernels.base import Kernel
from ..kernels.benchmarked_call import FunctionCall, function_spec
from ..measure.handles import KernelHandle
from ..measure.job import Job
from ..measure.own_inputs import OwnInputs, copy_of
from ..ops import operation_of
from .running_test import RunningTest


class BenchmarkHandle:
    """Call it once in a test."""

    def __init__(self, test: RunningTest, request: pytest.FixtureRequest, own: OwnInputs) -> None:
        self._test, self._request, self._case, self._own = test, request, test.job.case, own
        self._was_called = False

    def __call__(
        self, kernel: KernelHandle | Callable[..., object], *arguments: object, arithmetic: Arithmetic | None = None
    ) -> None:
        """Check a kernel and then time it. It returns nothing, and the time is kept if the test passes.

        It takes `moe_kernel` alone. Or it takes a function that returns or fills the output for `moe_weights` and
        `moe_batch`, with the arguments to call it with and its arithmetic.
        """
        if self._was_called:
            raise BadInput("moe_benchmark can be called only once in a test")
        self._was_called = True
        if not isinstance(kernel, KernelHandle):
            job = self._function_job(kernel, arguments, arithmetic or Arithmetic())
        elif arguments or arithmetic:
            raise BadInput("moe_benchmark(moe_kernel) takes nothing more: its adapter declares the arithmetic")
        elif self._own.differ:
            raise BadInput(
                "moe_benchmark(moe_kernel) times the case's own weights and batches, and this test has another "
                "moe_weights or moe_batch; choose inputs with moe_cases, --moe-checkpoint or --moe-trace"
            )
        else:
            job = kernel._job
        if job.case.plan.resident_experts and not job.case.plan.stand_in and job != self._test.job:
            # `moe_kernel.on` plans for checking, which drops experts without keeping their load.
            job = self._test.settings.planner.size(job, timed=True)
        self._test.item.ihook.pytest_moeperf_benchmark(item=self._test.item, job=job)

    def _function_job(self, function: object, arguments: tuple[object, ...], arithmetic: Arithmetic) -> Job:
        if not callable(function):
            raise BadInput(f"moe_benchmark takes the moe_kernel fixture or a function, not a {type(function).__name__}")
        if isinstance(function, type) and issubclass(function, Kernel):
            raise BadInput("moe_benchmark takes no adapter; give it moe_kernel, and name the adapter with --moe-kernel")
        # Unless the fixture is in use, `OwnInputs` gives the batch that tests share, and a function writes to its own.
        self._request.getfixturevalue("moe_batch")
        weights, batch = self._own.weights, self._own.batch
        if not isinstance(batch.out, Tensor):
            raise BadInput(f"{self._case.op} can be timed only through an adapter")
        title = getattr(function, "__name__", type(function).__name__)
        call = FunctionCall.of(function, arguments, weights, batch)
        spec = function_spec(partial(function, *arguments), call, title, self._case, arithmetic)
        spec = replace(spec, process=replace(self._test.settings.process, in_process=True))
        case = self._case.planned(draws=1, layers=1, tokens=operation_of(self._case).token_count(self._case, batch))
        job = Job(case, spec, own_batch=batch, has_other_inputs=self._own.differ)
        self._test.pool.override_inputs(case, weights, copy_of(batch))
        return job
