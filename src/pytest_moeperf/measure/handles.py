"""What the fixtures hand to tests. Everything without an underscore here is public API."""

from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from ..core.arithmetic import Arithmetic
from ..core.errors import BadInput, CouldNotRun, KernelFailure
from ..core.outcome import Ground, Outcome
from ..kernels.registry import registered
from ..ops import Case, operation_of
from ..ops.verdict import judge_agreement
from .admission import Refusal, why_not_run
from .checks import Check, check, reference_for, run
from .dump import worst_call
from .job import Job
from .own_threads import own_threads
from .pool import WorkerPool
from .results import admit
from .settings import Settings


class KernelHandle:
    """A kernel on a case, as `moe_kernel` gives it. A check that fails raises `KernelFailure`."""

    def __init__(self, job: Job, settings: Settings, pool: WorkerPool, checks: list[Check]) -> None:
        """Each check is added to `checks`, from which the test's result is made."""
        self._job, self._settings, self._pool, self._checks = job, settings, pool, checks

    @property
    def name(self) -> str:
        """The kernel's name, in the form `library.kernel`."""
        return self._job.spec.name

    @property
    def arithmetic(self) -> Arithmetic:
        """How its adapter says that it rounds in this case."""
        return self._pool.arithmetic(self._job)

    def check(self, *batches: Any) -> float:
        """Run and judge these batches in order, or else all of the case's. Returns the relative error."""
        return self._enforced(check(self._job, self._pool, batches)).verdicts[-1].rel_error

    def run(self, batch: Any) -> Any:
        """The output for one batch, unjudged. Fails if the call crashes, or writes outside `batch.out`."""
        outputs, result = run(self._job, self._pool, [batch])
        self._enforced(result)
        return outputs[0]

    def check_agreement(self, first: Tensor, second: Tensor, batch: Any = None) -> None:
        """Fail unless two outputs are equal but for the noise of the kernel's arithmetic.

        If they answer `batch`, or its tokens over and over, each token has its own limit. Otherwise all have that of
        the case's noisiest token.
        """
        if first.shape != second.shape:
            shapes = f"{[*first.shape]} and {[*second.shape]}"
            raise BadInput(f"check_agreement() takes two outputs of one shape, not {shapes}")
        with own_threads(self._job.case):
            noise = reference_for(self._job, self._pool, [] if batch is None else [batch]).noise(self.arithmetic)
            limits = noise.max().expand(len(first)) if batch is None else noise[torch.arange(len(first)) % len(noise)]
            verdict = judge_agreement(first, second, limits)
        result = Check(self._job, verdicts=(verdict,), arithmetic=self.arithmetic)
        try:
            verdict.enforce(self.arithmetic)
        except KernelFailure as failure:
            result = result.failed(failure, self._pool)
        self._enforced(result)

    def on(self, case: Case) -> "KernelHandle | None":
        """The same kernel on another case. Returns None if that case does not apply, or has a known fault.

        If it applies and cannot run, as for want of memory, the test ends as one that could not run.
        """
        job = Job(replace(case, format=case.format or self._job.case.format), self._job.spec)
        if why_not_run(job):
            return None
        result = admit(self._settings.planner.size(job, timed=False), self._settings, self._pool)
        if result.check and result.check.failure:
            raise result.check.failure
        if result.outcome is Outcome.UNCHECKED:
            raise CouldNotRun(result.reason)
        if result.outcome is not Outcome.UNMEASURED or result.faults:
            return None
        return KernelHandle(result.job, self._settings, self._pool, self._checks)

    def _enforced(self, result: Check) -> Check:
        self._checks.append(result)
        if not result.failure:
            return result
        if self._settings.debugging and result.batches:
            # The debugger stops in this frame, so these are at hand there.
            weights, batch, expected, got = worst_call(result, self._pool)  # noqa: RUF059
            raise KernelFailure(f"{result.blame}\nIn the debugger: got, expected, batch, weights", result.failure.kind)
        raise result.blame

    def __repr__(self) -> str:
        return f"<{self.name} on {self._job.case}>"


def twin_of(job: Job, settings: Settings, pool: WorkerPool) -> Job | Refusal:
    """The other build of the job's kernel, on the same case."""
    name, specs = job.spec.adapter.twin, (*settings.specs, *map(settings.configured, registered()))
    spec = next((other for other in specs if (other.name, other.adapter.operation) == (name, job.case.op)), None)
    if not spec:
        return Refusal(Ground.UNAVAILABLE, f"its twin {name} is not among the kernels")
    refusal = why_not_run(twin := Job(job.case, spec), settings.budget, pool)
    return replace(refusal, reason=f"its twin {name}: {refusal.reason}") if refusal else twin


class ReferenceHandle:
    """The expected output for `moe_batch`, as `moe_reference` gives it."""

    def __init__(self, job: Job, pool: WorkerPool) -> None:
        self._batch, self._reference = pool.inputs.batches(job.case)[0], pool.inputs.reference(job.case)
        self._operation, self._arithmetic = operation_of(job.case), pool.arithmetic(job)

    @property
    def exact(self) -> Any:
        """The output for `moe_batch`, computed in float64 from the decoded weights. For export, it is the buffers."""
        return self._reference.first_exact()

    def check(self, output: Any, arithmetic: Arithmetic | None = None) -> float:
        """Judge an output for `moe_batch`, by default under `moe_kernel`'s arithmetic. Returns the relative error."""
        out, advice = self._batch.out, "moe_reference.check() takes an output like moe_batch.out"
        if not isinstance(output, type(out)):
            raise BadInput(f"{advice}, not a {type(output).__name__}")
        if isinstance(output, Tensor):
            # What `moe_kernel.run` gives has only the judged part already.
            if output.dtype != out.dtype or output.shape not in (out.shape, self._judged(out).shape):
                raise BadInput(f"{advice}, {out.dtype} {[*out.shape]}, not {output.dtype} {[*output.shape]}")
            output = (self._judged(output) if output.shape == out.shape else output).detach().cpu()
        arithmetic = arithmetic or self._arithmetic
        return self._reference.judge([output], arithmetic).enforce(arithmetic).rel_error

    def _judged(self, output: Tensor) -> Any:
        return self._operation.judged_part(self._batch, output)
