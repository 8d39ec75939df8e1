"""What the fixtures hand to tests. Everything without an underscore here is public API."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any

import pytest
from torch import Tensor

from ..arithmetic import Arithmetic
from ..errors import BadInput, KernelFailure
from ..kernels.function import function_spec
from ..ops import Case, operation_of
from ..ops.base import format_of
from ..ops.emulation import Emulation
from ..runner.admission import why_not_run
from ..runner.dump import worst_call
from ..runner.job import Job
from ..runner.trial import Trial
from ..verdict import judge_agreement
from .session import Session


class KernelHandle:
    """A kernel on a case, as `moe_kernel` gives it. A check that fails raises `KernelFailure`."""

    def __init__(self, session: Session, trial: Trial) -> None:
        self._session, self._trial = session, trial

    @property
    def name(self) -> str:
        """The kernel's name, in the form `library.kernel`."""
        return self._trial.spec.name

    @property
    def arithmetic(self) -> Arithmetic:
        """How its adapter says that it rounds in this case."""
        return self._trial.arithmetic

    def check(self, *batches: Any) -> float:
        """Run and judge these batches in order, or else all of the case's. Returns the relative error."""
        try:
            return self._trial.check(batches).rel_error
        except KernelFailure as failure:
            if not self._session.config.getoption("usepdb", False) or not self._trial.failures:
                raise
            # The debugger stops in this frame, so these are at hand there.
            weights, batch, expected, got = worst_call(self._trial.failures[-1])  # noqa: RUF059
            raise KernelFailure(f"{failure}\nIn the debugger: got, expected, batch, weights") from None

    def run(self, batch: Any) -> Any:
        """The output for one batch, unjudged. Fails if the call crashes, or writes outside `batch.out`."""
        return self._trial.run(batch)

    def check_agreement(self, first: Tensor, second: Tensor) -> None:
        """Fail unless two outputs are equal but for the noise of the kernel's arithmetic. Uses no reference."""
        if first.shape != second.shape:
            shapes = f"{[*first.shape]} and {[*second.shape]}"
            raise BadInput(f"check_agreement() takes two outputs of one shape, not {shapes}")
        case, operation = self._trial.case, operation_of(self._trial.case)
        emulation = Emulation(self.arithmetic, format_of(case).activation_dtype)
        noise = emulation.typical_error(operation.roundings, operation.products, 2 * case.hidden + case.intermediate)
        with self._trial.blamed():
            self._trial.accept(judge_agreement(first, second, noise))

    def on(self, case: Case) -> "KernelHandle | None":
        """The same kernel on another case. Returns None if it cannot run that case, or has a known fault there."""
        session, job = (
            self._session,
            Job(replace(case, format=case.format or self._trial.case.format), self._trial.spec),
        )
        if why_not_run(job):
            return None
        trial = replace(self._trial, case=session.planner.size(job, timed=False).case, token_counts=set())
        if trial.why_not_run(session.planner.budget) or trial.known_faults(session.settings.faults, possible=True):
            return None
        return KernelHandle(session, trial)

    def __repr__(self) -> str:
        return f"<{self.name} on {self._trial.case}>"


class ReferenceHandle:
    """The right answer for `moe_batch`, as `moe_reference` gives it."""

    def __init__(self, session: Session, case: Case) -> None:
        self._batch, self._reference = session.pool.inputs.batches(case)[0], session.pool.inputs.reference(case)
        self._operation = operation_of(case)
        self._arithmetic = session.trial.arithmetic if session.trial else Arithmetic()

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


class BenchmarkHandle:
    """What `moe_benchmark` gives. Call it once in a test."""

    def __init__(self, session: Session, request: pytest.FixtureRequest, case: Case) -> None:
        self._session, self._request, self._case = session, request, case

    def __call__(
        self, kernel: KernelHandle | Callable[..., object], *arguments: object, arithmetic: Arithmetic | None = None
    ) -> None:
        """Check and time `moe_kernel`, or a function that returns or fills the output for `moe_batch`."""
        if not isinstance(kernel, KernelHandle):
            trial = self._function_trial(kernel, arguments, arithmetic or Arithmetic())
        elif arguments or arithmetic:
            raise BadInput("moe_benchmark(moe_kernel) takes nothing more: its adapter declares the arithmetic")
        else:
            trial = kernel._trial
        self._session.benchmark(self._request.node, trial)

    def _function_trial(self, function: object, arguments: tuple[object, ...], arithmetic: Arithmetic) -> Trial:
        if not callable(function):
            raise BadInput(f"moe_benchmark takes the moe_kernel fixture or a function, not a {type(function).__name__}")
        if not isinstance((batch := self._request.getfixturevalue("moe_batch")).out, Tensor):
            raise BadInput(f"{self._case.op} can be timed only through an adapter")
        title = getattr(function, "__name__", type(function).__name__)
        spec = function_spec(partial(function, *arguments), title, self._case, arithmetic)
        spec = replace(spec, process=replace(self._session.settings.process, in_process=True, emulated=False))
        return Trial(spec, self._case.planned(draws=1, layers=1), self._session.pool, own_batch=batch)
