"""What the fixtures hand to tests. Everything without an underscore here is public API."""

from typing import Any

from torch import Tensor

from ..arithmetic import Arithmetic
from ..cases.case import Case
from ..errors import BadInput
from ..ops.layer import agreement_limit
from ..runner.stocks import Stocks
from ..runner.timing import measure
from ..runner.trial import Trial
from ..verdict import judge_agreement
from ..worker.host import checked_output
from .bridge import Recorder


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
        with self._trial.blamed():
            self._trial.accept(judge_agreement(first, second, agreement_limit(self._trial.case, self.arithmetic)))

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
        out = self._batches[0].out
        if not isinstance(output, type(out)):
            raise BadInput(f"moe_reference.check() takes an output like moe_batch.out, not a {type(output).__name__}")
        verdict = self._reference.judge([checked_output(output, output if isinstance(out, list) else out)], arithmetic)
        return verdict.enforce(arithmetic).rel_error


class BenchmarkHandle:
    def __init__(self, recorder: Recorder) -> None:
        self._recorder = recorder

    def __call__(self, kernel: KernelHandle) -> None:
        if not isinstance(kernel, KernelHandle):
            raise BadInput(f"moe_benchmark takes the moe_kernel fixture, not a {type(kernel).__name__}")
        if self._recorder.timing:
            raise BadInput("moe_benchmark can be called only once in a test")
        trial = kernel._trial
        if self._recorder.enabled and not trial.known_faults():
            self._recorder.timing = measure(trial, self._recorder.limits())
        else:
            trial.check()
