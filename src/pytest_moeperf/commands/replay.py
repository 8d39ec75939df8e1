"""`moeperf replay`: one call, in this very process."""

from collections.abc import Iterator
from contextlib import closing, suppress
from dataclasses import dataclass, field

from ..errors import BadInput, KernelFailure
from ..kernels.spec import KernelSpec
from ..memory import BUDGETS
from ..ops import Case
from ..ops.forward import model_notes
from ..progress import ProgressLine
from ..runner.autopsy import cause_of
from ..runner.dump import Dump, kernel_name
from ..runner.job import Job
from ..runner.plan import Planner
from ..runner.pool import WorkerPool
from ..runner.trial import Trial
from ..units import show_error
from ..worker.host import Host

BUDGET = BUDGETS["full"]
NOT_AGAIN = "The saved call failed, so the kernel has changed, or its fault depends on earlier calls or on chance."


@dataclass
class Replayed:
    kernel: str
    case: str
    right: bool = False
    error: float | None = None
    failure: str | None = None
    cause: str | None = None
    repeats: int = 0
    notes: list[str] = field(default_factory=list)

    def lines(self) -> Iterator[str]:
        yield self.failure or f"{self.kernel} is right on {self.case}, with an error of {show_error(self.error or 0)}."
        if self.cause:
            yield f"Cause: {self.cause}"
        if self.repeats:
            yield f"The call was repeated {self.repeats:,} times."
        yield from self.notes


def replay(spec: KernelSpec, case: Case, dump: Dump | None, loop: float, progress: ProgressLine) -> Replayed:
    spec = spec.with_process(in_process=True)
    case = case if dump else Planner([spec], (), BUDGETS["standard"]).size(Job(case, spec), timed=True).case
    found = Replayed(spec.title, str(case), notes=[*model_notes(case.model)])
    with closing(WorkerPool(progress)) as pool:
        trial = Trial(spec, case, pool)
        if refusal := trial.why_not_run(BUDGET):
            raise BadInput(f"{spec.title} cannot run {case}: {refusal.reason}")

        def batches() -> list[object]:
            """A failure makes the pool draw the weights again, so the saved ones are put back before each use."""
            if dump:
                dump.restored(pool.inputs.weights(case), "weights")
            return [dump.restored(batch, "batch") if dump else batch for batch in pool.inputs.batches(case)]

        try:
            found.error, found.right = trial.check(batches()).rel_error, True
        except KernelFailure as failure:
            found.failure = str(failure)
            batches()
            found.cause = cause_of(trial.failures[-1]) if trial.failures and not loop else None
        if found.right and dump and dump.kernel == kernel_name(spec):
            found.notes.append(NOT_AGAIN)
        if loop:
            with suppress(KernelFailure):
                trial.run_all(batches())
                found.repeats = trial.worker.call(Host.repeat, loop)
    return found
