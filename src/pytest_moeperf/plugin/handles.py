"""What the fixtures hand to tests. Everything without an underscore here is public API."""

from collections.abc import Callable
from functools import partial
from typing import Any

from torch import Tensor

from ..arithmetic import Arithmetic
from ..cases.case import Case
from ..errors import BadInput
from ..kernels.function import adapter_for
from ..ops import OPS
from ..ops.base import format_of
from ..ops.emulation import Emulation
from ..runner.stocks import Stocks
from ..runner.trial import Trial
from ..verdict import judge_agreement
from ..worker.host import checked_output
from .bridge import Recorder
from .session import LabSession


class KernelHandle:
    def __init__(self, trial: Trial) -> None:
        self._trial = trial

    @property
    def name(self) -> str:
        return self._trial.adapter.name

    @property
    def arithmetic(self) -> Arithmetic:
        return self._trial.arithmetic

    def check(self, *batches: Any) -> float:
        """Run and judge these batches in order, or else all of the case's. Returns the relative error."""
        return self._trial.check(batches).rel_error

    def run(self, batch: Any) -> Any:
        """The output for one batch, unjudged. Fails if the call crashes, or writes outside `batch.out`."""
        return self._trial.run(batch)

    def check_agreement(self, first: Tensor, second: Tensor) -> None:
        """Fail unless two outputs are equal but for the noise of the kernel's arithmetic. Uses no reference."""
        if first.shape != second.shape:
            raise BadInput(
                f"check_agreement() takes two outputs of one shape, not {[*first.shape]} and {[*second.shape]}"
            )
        case, operation = self._trial.case, OPS[self._trial.case.op]
        emulation = Emulation(self.arithmetic, format_of(case).activation_dtype)
        noise = emulation.typical_error(operation.roundings, operation.products, 2 * case.hidden + case.intermediate)
        with self._trial.blamed():
            self._trial.accept(judge_agreement(first, second, noise))

    def on(self, case: Case) -> "KernelHandle | None":
        """The same kernel on another case. None if it cannot run that case, or has a known fault there."""
        trial = self._trial.on(case)
        return None if trial.obstacle() or trial.known_faults() else KernelHandle(trial)

    def __repr__(self) -> str:
        return f"<{self.name} on {self._trial.case}>"


class ReferenceHandle:
    def __init__(self, case: Case, stocks: Stocks, trial: Trial | None) -> None:
        self._batches, self._reference = stocks.inputs(case)
        self._trial = trial

    @property
    def exact(self) -> Any:
        """The output for `moe_batch`, computed in float64 from the decoded weights. For export, the buffers."""
        return self._reference.first_exact()

    def check(self, output: Any, arithmetic: Arithmetic | None = None) -> float:
        """Judge an output for `moe_batch`, by default under `moe_kernel`'s arithmetic. Returns the relative error."""
        arithmetic = arithmetic or (self._trial.arithmetic if self._trial else Arithmetic())
        batch = self._batches[0]
        if not isinstance(output, type(batch.out)):
            raise BadInput(f"moe_reference.check() takes an output like moe_batch.out, not a {type(output).__name__}")
        # What the kernel's run() gave has lost its masked rows already.
        trimmed = hasattr(batch, "judged_part") and output.dim() < batch.out.dim()
        if (
            isinstance(output, Tensor)
            and not trimmed
            and (output.shape, output.dtype) != (batch.out.shape, batch.out.dtype)
        ):
            raise BadInput(
                f"moe_reference.check() takes an output like moe_batch.out, {batch.out.dtype} {[*batch.out.shape]}, "
                f"not {output.dtype} {[*output.shape]}"
            )
        given = checked_output(output, batch) if isinstance(output, Tensor) and not trimmed else output
        verdict = self._reference.judge([given], arithmetic)
        return verdict.enforce(arithmetic).rel_error


class BenchmarkHandle:
    def __init__(self, recorder: Recorder, session: LabSession, case: Case, batch: Callable[[], Any]) -> None:
        self._recorder, self._session, self._case, self._batch = recorder, session, case, batch

    def __call__(
        self, kernel: KernelHandle | Callable[..., object], *arguments: object, arithmetic: Arithmetic | None = None
    ) -> None:
        """Check and time `moe_kernel`, or a function that returns or fills the output for `moe_batch`."""
        if self._recorder.timing:
            raise BadInput("moe_benchmark can be called only once in a test")
        if not isinstance(kernel, KernelHandle):
            trial = self._function_trial(kernel, arguments, arithmetic or Arithmetic())
        elif arguments or arithmetic:
            raise BadInput("moe_benchmark(moe_kernel) takes nothing more: its adapter declares the arithmetic")
        else:
            trial = kernel._trial
        if self._recorder.enabled and not trial.known_faults():
            self._recorder.timing = self._session.measure(trial, self._recorder.limits())
        else:
            trial.check()

    def _function_trial(self, function: object, arguments: tuple[object, ...], arithmetic: Arithmetic) -> Trial:
        if not callable(function):
            raise BadInput(f"moe_benchmark takes the moe_kernel fixture or a function, not a {type(function).__name__}")
        if not isinstance(out := self._batch().out, Tensor):
            raise BadInput("export can be timed only through an adapter")
        title = getattr(function, "__name__", type(function).__name__)
        adapter = adapter_for(partial(function, *arguments), title, out, self._case, arithmetic)
        return self._session.trial_in_pytest(adapter, self._case)
