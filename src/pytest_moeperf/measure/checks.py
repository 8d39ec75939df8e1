"""Running a job's calls in its worker, and having them judged."""

import math
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from itertools import chain, islice
from typing import Any, Self

from ..core.arithmetic import Arithmetic
from ..core.clock import keep_to, running_time
from ..core.counts import CallCounts
from ..core.errors import FailureKind, KernelFailure, by_machine
from ..core.hardware import NO_LAUNCH, shown_isa
from ..core.source_lines import SourceLines
from ..emulation.amx import CONFIGURING
from ..emulation.ptx.configs import ONLY_WHILE_TUNING, ConfigSweep, Launches
from ..kernels.base import UNKNOWN
from ..ops import operation_of
from ..ops.base import Reference
from ..ops.verdict import Verdict
from ..worker.buffers import pack
from ..worker.guards import same_outputs
from ..worker.host import Host
from ..worker.rotation import Ran
from .job import Job
from .own_threads import own_threads
from .pool import WorkerPool
from .soak import soaked

# A first call of a kernel that compiles, such as Marlin, was seen to take many minutes on a slow machine.
COMPILE_SECONDS = 1800
See = Callable[[int, Any], None]
"""It is shown each output of the first copy of the layer, with the number of its batch."""


@dataclass(frozen=True, eq=False)
class Check:
    """What some calls of a job showed."""

    job: Job
    failure: KernelFailure | None = None
    verdicts: tuple[Verdict, ...] = ()
    arithmetic: Arithmetic | None = None
    """The declaration that it was judged by."""
    isas: frozenset[str] = frozenset()
    tiles: tuple[tuple[str, int], ...] = ()
    """The emulated tile instructions of its calls, by kind."""
    launches: Launches = field(default_factory=Launches)
    """Those of its calls on the emulated GPU."""
    lines: Sequence[SourceLines] = ()
    counts: Sequence[CallCounts] = ()
    """If they were asked for, those of the call on its first batch, with each autotune config."""
    token_counts: frozenset[int] = frozenset()
    """The sizes of the batches, which a test may have cut from the case's own."""
    busiest: int = 0
    """The most rows that one expert got in a call."""
    batches: Sequence[Any] = ()
    """After a failure, what the kernel was given."""
    outputs: Sequence[Any] = ()
    """After a failure, as many as it gave. Those of an operation that only moves bytes are not kept."""
    printed: str = ""
    """After a failure, what its worker printed."""
    proves_nothing: bool = False
    """It passed on the case's own batches, as a wrong kernel would have."""
    judged_the_case: bool = False
    """It was judged against the reference on all the case's own batches, and not on some that a test made."""

    @property
    def may_be_timed(self) -> bool:
        return not (self.failure or self.proves_nothing)

    def failed(self, failure: KernelFailure, pool: WorkerPool) -> Self:
        """Anything in the worker may now be corrupt, so it is restarted."""
        pool.restart(self.job)
        return replace(self, failure=failure, printed=pool.worker(self.job).take_output())

    @property
    def blame(self) -> KernelFailure:
        """The failure, with the names of the kernel and the case."""
        assert self.failure is not None
        return KernelFailure(f"{self.job.spec.title} on {self.job.case}: {self.failure}", self.failure.kind)


def whole_test(job: Job, failure: KernelFailure | None, checks: Sequence[Check]) -> Check:
    """A test's calls as one check. A failure is that of its last call, unless the test judged something itself."""
    return Check(
        job,
        checks[-1].failure if failure and checks and checks[-1].failure else failure,
        token_counts=frozenset(count for made in checks if made.job == job for count in made.token_counts),
        proves_nothing=bool(checks) and not failure and all(made.proves_nothing for made in checks),
    )


def patience_with(job: Job) -> float:
    return COMPILE_SECONDS if job.spec.adapter.compiles else 0


def bind(job: Job, pool: WorkerPool, batches: Sequence[Any]) -> None:
    """Load the kernel if need be, and make its calls on these batches ready."""
    tokens = max(operation_of(job.case).token_count(job.case, batch) for batch in batches)
    for _ in pool.load_in_steps(job, tokens):
        pass
    if job.own_batch:
        pool.worker(job).call(Host.bind_own, job.case, job.own_batch)
    else:
        # Binding runs the kernel if the case is `reloaded`.
        pool.worker(job).call_within(patience_with(job), Host.bind, job.case, pack(list(batches)))


def reference_for(job: Job, pool: WorkerPool, batches: Sequence[Any] = ()) -> Reference:
    """For these batches, or else for the case's own."""
    if not batches:
        return pool.inputs.reference(job.case)
    return operation_of(job.case).reference(job.case, pool.inputs.weights(job.case), batches, pool.progress)


def check(
    job: Job,
    pool: WorkerPool,
    batches: Sequence[Any] = (),
    reference: Reference | None = None,
    see: See | None = None,
    seconds: float = math.inf,
    deadline: float = math.inf,
    counts: bool = False,
) -> Check:
    """Judge every call of the rotation, on these batches or else on the case's own. The calls stay bound.

    After so many seconds, the remaining copies of the layer are judged on the first batch alone. Past the deadline
    it raises `OutOfTime`. With `counts`, calls on the emulated GPU are also counted.
    """
    pool.release_for(job.case)
    with own_threads(job.case):
        expected = reference or reference_for(job, pool, batches)
        given = batches or pool.inputs.batches(job.case)
        if counts:
            checked = _made(job, pool, given, lambda calls: calls.count(expected))
        else:
            checked = _made(job, pool, given, lambda calls: calls.judge(expected, see, seconds, deadline))
    # A test that brings batches of its own may well mean their output to be zero.
    proves_nothing = not (batches or checked.failure or checked.verdicts[0].telling)
    return replace(checked, proves_nothing=proves_nothing, judged_the_case=not batches)


def run(job: Job, pool: WorkerPool, batches: Sequence[Any]) -> tuple[list[Any], Check]:
    """The outputs, unjudged. It still fails if a call crashes, or writes where it must not."""
    if job.own_batch:
        return [], Check(job, KernelFailure("a test's function reads only the test's own batch"))
    pool.release_for(job.case)
    outputs: list[Any] = []

    def keep(calls: _Calls) -> None:
        outputs[:] = calls.untuned_outputs()
        calls.check_the_rest()

    checked = _made(job, pool, batches, keep)
    return [] if checked.failure else outputs, checked


def _made(job: Job, pool: WorkerPool, batches: Sequence[Any], make: Callable[["_Calls"], None]) -> Check:
    def attempt() -> Check:
        calls = _Calls(job, pool, batches)
        try:
            make(calls)
        except KernelFailure as failure:
            checked = calls.as_check(failure)
            if by_machine(failure):
                raise
            return checked
        return calls.as_check()

    try:
        return pool.with_retry(attempt)
    except KernelFailure as failure:
        return Check(job, failure)


class _Calls:
    """The calls of one check, while they are being made."""

    def __init__(self, job: Job, pool: WorkerPool, batches: Sequence[Any]) -> None:
        self._job, self._pool, self._batches, self._operation = job, pool, batches, operation_of(job.case)
        self._arithmetic = pool.arithmetic(job)
        rounds = self._operation.computes and self._operation.has_format
        self._shown_arithmetic = self._arithmetic if rounds else None
        self._verdicts: list[Verdict] = []
        self._kept: list[Any] = []
        self._isas: set[str] = set()
        self._tiles: Counter[str] = Counter()
        self._false_claim = ""
        self._configs = ConfigSweep(job.config)
        self._counts: dict[int, CallCounts] = {}

    def as_check(self, failure: KernelFailure | None = None) -> Check:
        checked = Check(
            self._job,
            verdicts=tuple(self._verdicts),
            arithmetic=self._shown_arithmetic,
            isas=frozenset(self._isas),
            tiles=tuple(self._tiles.items()),
            token_counts=frozenset(self._operation.token_count(self._job.case, batch) for batch in self._batches),
            busiest=max(self._operation.busiest(self._job.case, batch) for batch in self._batches),
        )
        if self._job.spec.emulated_card:
            checked = self._with_gpu_work(checked)
        if failure is None:
            return checked
        if self._configs.total.tunings:
            # The diagnosis, the dump and its replay stay with this config.
            checked = replace(checked, job=replace(self._job, config=self._configs.choice))
            if failure.kind is FailureKind.WRONG_RESULT:
                failure = KernelFailure("\n".join([str(failure), *self._configs.current.config_lines()]), failure.kind)
        return replace(checked, batches=self._batches, outputs=self._kept).failed(failure, self._pool)

    def _with_gpu_work(self, checked: Check) -> Check:
        launches, lines = self._configs.total, list[SourceLines]()
        with suppress(KernelFailure):
            lines = self._pool.worker(self._job).call(Host.source_lines)
        isas = frozenset([NO_LAUNCH]) if checked.isas and not launches.count else checked.isas
        return replace(checked, isas=isas, launches=launches, lines=lines, counts=list(self._counts.values()))

    def judge(self, reference: Reference, see: See | None, seconds: float, deadline: float) -> None:
        end = running_time() + seconds
        for layer in range(self._job.case.plan.layers):
            keep_to(deadline)
            calls = self._outputs(layer) if layer else self.bound_outputs(see)
            self._judge_outputs(reference, islice(calls, 1 if layer and running_time() > end else None))
        if self._job.case.soak:
            self._soak(reference)
        for _ in self._configs.further_runs():
            keep_to(deadline)
            self._judge_outputs(reference, self._outputs(0))
        self.check_the_rest()

    def count(self, reference: Reference) -> None:
        """A first call compiles, tunes and fills caches. The later ones are those that a GPU would be timed on."""
        self._judge_outputs(reference, self.bound_outputs())
        for choice in chain([self._configs.choice], self._configs.further_runs()):
            if choice not in self._counts:
                self._judge_outputs(reference, [self._counted_output()])
        self.check_the_rest()

    def _counted_output(self) -> Any:
        self._pool.progress("counting")
        ran = self._pool.worker(self._job).call_within(patience_with(self._job), Host.count, self._configs.choice)
        self._configs.note(ran.launches)
        assert ran.counts is not None
        config = "; ".join(f"{tuning.kernel} with {tuning.config}" for tuning in ran.launches.tunings)
        self._counts[self._configs.choice] = replace(ran.counts, config=config)
        return ran.output

    def _judge_outputs(self, reference: Reference, outputs: Iterable[Any]) -> None:
        if self._operation.computes:
            judged, self._kept = self._kept, []
            outputs = self._kept = list(outputs)
            # Copies of a layer and configs of a kernel mostly give the same bits, which need no second verdict.
            if len(judged) >= len(self._kept) and all(map(same_outputs, self._kept, judged)):
                return
        verdict = reference.judge(outputs, self._arithmetic)
        self._verdicts.append(verdict)
        if verdict.problems and self._configs.current.was_tuning and self._operation.computes:
            once_tuned = reference.judge(list(self._outputs(0)), self._arithmetic)
            if not once_tuned.problems:
                verdict.problems.append(ONLY_WHILE_TUNING)
        verdict.enforce(self._shown_arithmetic)

    def _soak(self, reference: Reference) -> None:
        """Each new output takes the place of its batch's, since a verdict on all the batches is the surer one."""
        calls, arithmetic = self._job.case.soak, self._arithmetic if self._operation.computes else None
        for call, draw, output in soaked(self._pool.worker(self._job), calls, patience_with(self._job)):
            if not arithmetic:
                verdict = reference.judge([output], self._arithmetic, draw)
            elif draw >= len(self._kept) or same_outputs(output, self._kept[draw]):
                continue
            else:
                self._kept[draw] = output
                verdict = reference.judge(self._kept, arithmetic)
            if verdict.problems:
                when = f"its first calls were correct, and then came call {call + 1:,} of {calls:,}"
                verdict.problems.insert(0, when)
                self._verdicts.append(verdict)
                verdict.enforce(arithmetic)

    def bound_outputs(self, see: See | None = None) -> Iterator[Any]:
        bind(self._job, self._pool, self._batches)
        return self._outputs(0, see)

    def untuned_outputs(self) -> list[Any]:
        """Those of one config. While an autotuner is at work, all its configs write to the output."""
        outputs = list(self.bound_outputs())
        return list(self._outputs(0)) if self._configs.current.was_tuning else outputs

    def check_the_rest(self) -> None:
        """This comes after the verdict, since a wrong result matters more."""
        self._pool.worker(self._job).call(Host.check_weights)
        if self._false_claim:
            advice = "The adapter's isa(case, call) must name amx for the calls that use tiles, and for no others."
            raise KernelFailure(f"{self._false_claim}\n  {advice}")

    def _outputs(self, layer: int, see: See | None = None) -> Iterator[Any]:
        job, batches = self._job, self._batches
        for draw, batch in enumerate(batches):
            place = f"layer {layer + 1} of {job.case.plan.layers}, call {draw + 1} of {len(batches)}"
            self._pool.progress(f"checking {place}")
            ran = self._pool.worker(job).call_within(patience_with(job), Host.run, layer, draw, self._configs.choice)
            self._configs.note(ran.launches)
            self._isas.add(shown_isa(self._true_isa(ran, batch), self._pool.emulated(job)))
            if see:
                see(draw, ran.output)
            yield ran.output

    def _true_isa(self, ran: Ran, batch: Any) -> str:
        """The emulator's counts are the truth, and the adapter's `isa` is a claim."""
        if self._job.spec.process.emulated != "amx":
            return ran.isa
        self._tiles.update(ran.tiles)
        used = sum(count for kind, count in ran.tiles.items() if kind not in CONFIGURING)
        if ("amx" in ran.isa.lower()) == bool(used):
            return ran.isa
        idle = self._operation.computes and not used and not self._operation.cost(self._job.case, [batch]).flops
        if ran.isa != UNKNOWN and not idle:
            self._false_claim = f"isa() says {ran.isa}, but the call executed {used or 'no'} tile instructions"
        return "amx" if used else UNKNOWN
