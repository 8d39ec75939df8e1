"""What the fixtures hand to tests. Everything without an underscore here is public API."""

from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from ..core.arithmetic import Arithmetic
from ..core.errors import BadInput, CouldNotRun, KernelFailure
from ..core.outcome import Ground, Outcome
from ..emulation.ptx.gpu import GPU
from ..kernels.registry import registered
from ..ops import Case, operation_of
from ..ops.verdict import judge_agreement
from .admission import Refusal, why_not_run
from .checks import Check, check, reference_for, run
from .dump import worst_call
from .job import Job
from .own_inputs import OwnInputs, copy_of, same_inputs
from .own_threads import own_threads
from .pool import WorkerPool
from .results import admit
from .settings import Settings
from .sweeps import BUCKETS

# A library's table is asked about these counts. Its entries lie further apart as they grow.
TABLE_TOKENS = [*range(1, 1024), *range(1024, 8192, 8), *range(8192, (1 << 17) + 1, 128)]


class KernelHandle:
    """A kernel on a case, as `moe_kernel` gives it. A check that fails raises `KernelFailure`."""

    def __init__(
        self, job: Job, settings: Settings, pool: WorkerPool, checks: list[Check], own: OwnInputs | None = None
    ) -> None:
        """Each check is added to `checks`, from which the test's result is made."""
        if GPU.choice:
            # The test is being run again, for this autotune config.
            job = replace(job, config=GPU.choice)
        self._job, self._settings, self._pool, self._checks = job, settings, pool, checks
        self._own = own

    @property
    def name(self) -> str:
        """The kernel's name, in the form `library.kernel`."""
        return self._job.spec.name

    @property
    def arithmetic(self) -> Arithmetic:
        """How its adapter says that it rounds in this case."""
        return self._pool.arithmetic(self._job)

    def check(self, *batches: Any) -> float:
        """Run and judge the batches that it is given, in order, and return the relative error.

        With none it takes all of the case's, or `moe_batch` if the test has overridden or changed that.
        """
        self._use_own_weights()
        if self._own and not batches and self._own.differ:
            batches = (self._own.batch,)
        return self._enforced(check(self._job, self._pool, batches)).verdicts[-1].rel_error

    def run(self, batch: Any) -> Any:
        """Takes a batch, and returns its output unjudged. Fails if the call crashes, or writes outside `batch.out`."""
        self._use_own_weights()
        outputs, result = run(self._job, self._pool, [batch])
        # Only the test can judge this output, so it must run again for each of the other configs.
        GPU.note_tunings(result.launches.tunings)
        self._enforced(result)
        return outputs[0]

    def check_agreement(self, first: Tensor, second: Tensor, batch: Any = None) -> None:
        """Takes two outputs, and fails unless they are equal but for the noise of the kernel's arithmetic.

        If they answer `batch`, or its tokens over and over, each token has its own limit. Otherwise all have that of
        the case's noisiest token. It returns nothing.
        """
        if first.shape != second.shape:
            shapes = f"{[*first.shape]} and {[*second.shape]}"
            raise BadInput(f"check_agreement() takes two outputs of one shape, not {shapes}")
        self._use_own_weights()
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
        """Takes another case, and returns this kernel on it, or None if it does not apply or has a known fault.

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

    def tuned_token_counts(self) -> list[int]:
        """Returns the fewest tokens that reach each config of its library's table which no bucket of the sweep does."""
        counts = [*BUCKETS, *TABLE_TOKENS]
        first_count: dict[str, int] = {}
        for config, tokens in zip(self._pool.tuned_configs(self._job, counts), counts, strict=True):
            first_count.setdefault(config, tokens)
        return [tokens for tokens in first_count.values() if tokens not in BUCKETS]

    def _use_own_weights(self) -> None:
        if self._own and self._own.has_other_weights:
            self._pool.override_inputs(self._job.case, self._own.weights)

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
    """The expected output for `moe_weights` and `moe_batch` as their fixtures gave them.

    Later changes do not count, since those of a test cannot be told from those of a kernel that spoils its input.
    """

    def __init__(self, job: Job, pool: WorkerPool, own: OwnInputs) -> None:
        self._operation, self._arithmetic = operation_of(job.case), pool.arithmetic(job)
        self._own, self._batch = own, copy_of(own.batch)
        weights = copy_of(own.weights) if own.has_other_weights else own.weights
        self._reference = self._operation.reference(job.case, weights, [self._batch], pool.progress)

    @property
    def exact(self) -> Any:
        """The output for `moe_batch`, computed in float64 from the decoded weights. For export, it is the buffers."""
        return self._reference.first_exact()

    def check(self, output: Any, arithmetic: Arithmetic | None = None) -> float:
        """Judge an output for `moe_batch`, and return its relative error. A wrong one raises `KernelFailure`.

        It takes a tensor like `moe_batch.out`, and the arithmetic that made it. The default is `moe_kernel`'s.
        """
        out, advice = self._batch.out, "moe_reference.check() takes an output like moe_batch.out"
        if not isinstance(output, type(out)):
            raise BadInput(f"{advice}, not a {type(output).__name__}")
        if isinstance(output, Tensor):
            # What `moe_kernel.run` gives has only the judged part already.
            if output.dtype != out.dtype or output.shape not in (out.shape, self._judged(out).shape):
                raise BadInput(f"{advice}, {out.dtype} {[*out.shape]}, not {output.dtype} {[*output.shape]}")
            output = (self._judged(output) if output.shape == out.shape else output).detach().cpu()
        arithmetic = arithmetic or self._arithmetic
        verdict = self._reference.judge([output], arithmetic)
        if verdict.problems and not same_inputs(copy_of(self._own.batch), self._batch):
            verdict.problems.append(
                "moe_batch has changed, and is judged as it was; to change it, override the fixture"
            )
        return verdict.enforce(arithmetic).rel_error

    def _judged(self, output: Tensor) -> Any:
        return self._operation.judged_part(self._batch, output)
