"""A trial is a job in a worker: it loads the kernel, runs its calls and has them judged."""

from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from typing import Any

import torch

from ..arithmetic import Arithmetic
from ..errors import KernelFailure
from ..hardware import shown_isa
from ..kernels.base import UNKNOWN
from ..kernels.spec import KernelSpec
from ..ops import Case, operation_of
from ..ops.base import Reference
from ..verdict import Verdict
from ..worker.amx_emulator import CONFIGURING
from ..worker.buffers import pack
from ..worker.host import Host, Library
from ..worker.process import Worker
from ..worker.rotation import Ran
from .admission import Refusal, why_not_run
from .faults import KnownFault
from .job import Job
from .own_threads import is_small, own_threads
from .pool import WorkerPool

# Kernels are loaded for at least this many tokens, so that one load serves a sweep of token counts.
USUAL_MAX_TOKENS = 256
COMPILE_SECONDS = 1800


@dataclass(frozen=True, eq=False)
class Failed:
    """What a kernel was given when it failed."""

    trial: "Trial"
    batches: Sequence[Any]
    outputs: Sequence[Any]
    """As many as it gave. Those of an operation that only moves bytes are not kept."""


@dataclass(eq=False)
class Trial:
    spec: KernelSpec
    case: Case
    pool: WorkerPool
    seat: int = 0
    verdicts: list[Verdict] = field(default_factory=list)
    failures: list[Failed] = field(default_factory=list)
    isas: set[str] = field(default_factory=set)
    tiles: Counter[str] = field(default_factory=Counter)
    """The emulated tile instructions of its calls."""
    false_claims: list[str] = field(default_factory=list)
    arithmetics: set[str] = field(default_factory=set)
    """The declarations that it was judged by, in brief."""
    token_counts: set[int] = field(default_factory=set)
    """The sizes of the batches that were run, which a test may have cut from the case's own."""
    output: str = ""
    """What its worker printed before it failed while other kernels were being timed too."""
    own_batch: Any = None
    """For a test's function, the batch that it reads. It is the case's first."""

    @property
    def patience(self) -> float:
        return COMPILE_SECONDS if self.spec.adapter.compiles else 0

    @property
    def job(self) -> Job:
        return Job(self.case, self.spec)

    @property
    def arithmetic(self) -> Arithmetic:
        return self.pool.arithmetic(self.job, self.seat)

    @property
    def worker(self) -> Worker:
        return self.pool.worker(self.job, self.seat)

    @property
    def library(self) -> Library:
        library = self.pool.library(self.job, self.seat)
        assert isinstance(library, Library)
        return library

    @property
    def emulated(self) -> bool:
        return self.pool.emulates_tiles(self.job, self.seat)

    def why_not_run(self, budget: int) -> Refusal | None:
        return why_not_run(self.job, budget, self.pool, self.seat)

    def listed_faults(self, faults: Iterable[KnownFault]) -> list[KnownFault]:
        """The faults that are listed for this kernel's version, whatever the case."""
        return [fault for fault in faults if fault.covers(self.spec.name, self.library.version)]

    def known_faults(
        self, faults: Iterable[KnownFault], tokens: int | None = None, possible: bool = False
    ) -> list[KnownFault]:
        """The faults that this case meets, or that a batch cut to so many tokens would meet.

        With `possible`, it also gives those that show only on some inputs of such a case.
        """
        case = self.case if tokens is None else replace(self.case, tokens=tokens)
        pools = len(self.spec.process.threads.numa_nodes)
        listed, build = self.listed_faults(faults), self.library.build
        return [fault for fault in listed if fault.holds_for(case, build, pools, possible)]

    def run(self, batch: Any) -> Any:
        with self.blamed(), self._noting([batch], []):
            self._bind([batch])
            output = next(self._outputs([batch], 0))
            self._check_the_rest()
            return output

    def run_all(self, batches: Sequence[Any]) -> list[Any]:
        """The outputs, unjudged. A failure here is not one to explain."""
        with self.blamed():
            self._bind(batches)
            return list(self._outputs(batches, 0))

    def check(self, batches: Sequence[Any] = ()) -> Verdict:
        """Judge every call of the rotation, on these batches or else on the case's own. The calls stay bound."""
        self.pool.release_for(self.case, self.seat)
        inputs = self.pool.inputs
        with own_threads(self.case):
            if not batches:
                return self.check_against(inputs.batches(self.case), inputs.reference(self.case))
            reference = operation_of(self.case).reference(
                self.case, inputs.weights(self.case), batches, self.pool.progress
            )
        return self.check_against(batches, reference)

    def check_against(
        self, batches: Sequence[Any], reference: Reference, see: Callable[[int, Any], None] | None = None
    ) -> Verdict:
        """`see` is shown each output of the first copy, with the number of its batch."""
        kept: list[Any] = []
        with self.blamed(), own_threads(self.case), self._noting(batches, kept):
            outputs = self._first_outputs(batches, reference, see)
            for layer in range(self.case.plan.layers):
                outputs = self._outputs(batches, layer) if layer else outputs
                if operation_of(self.case).computes:
                    judged, kept[:] = kept[:], []
                    outputs = kept[:] = list(outputs)
                    # Copies of a layer mostly give the same bits, and judging those again would tell nothing.
                    if layer and all(map(_same_bits, kept, judged)):
                        continue
                verdict = self.accept(reference.judge(outputs, self.arithmetic))
            self._check_the_rest()
            return verdict

    def load_in_steps(self) -> Iterator[None]:
        self.pool.release_for(self.case, self.seat)
        return self.pool.load_in_steps(self.job, self.seat, max(self.case.tokens, USUAL_MAX_TOKENS, *self.token_counts))

    def bind(self) -> None:
        """Make the case's calls ready, without judging them."""
        self.pool.release_for(self.case, self.seat)
        with self.blamed():
            self._bind(self.pool.inputs.batches(self.case))

    def accept(self, verdict: Verdict) -> Verdict:
        self.verdicts.append(verdict)
        self.arithmetics.add(self.arithmetic.brief)
        return verdict.enforce(self.arithmetic if operation_of(self.case).computes else None)

    @contextmanager
    def blamed(self, when: str = "") -> Iterator[None]:
        """Name the kernel and the case in a failure. Anything in the worker may then be corrupt, so it is restarted."""
        try:
            yield
        except KernelFailure as failure:
            self.pool.restart_worker(self.job, self.seat)
            raise KernelFailure(f"{self.spec.title} on {self.case}: {when}{failure}") from None

    @contextmanager
    def _noting(self, batches: Sequence[Any], outputs: Sequence[Any]) -> Iterator[None]:
        try:
            yield
        except KernelFailure:
            self.failures[:] = [Failed(self, batches, outputs)]
            raise

    def _first_outputs(
        self, batches: Sequence[Any], reference: Reference, see: Callable[[int, Any], None] | None
    ) -> Iterable[Any]:
        """A small reference is computed while the worker runs. A large one could not be interrupted in a thread."""
        if not is_small(self.case) or self.spec.process.in_process:
            self._bind(batches)
            return self._outputs(batches, 0, see)
        with ThreadPoolExecutor(1) as threads:
            threads.submit(reference.prepare, self.arithmetic)
            self._bind(batches)
            return list(self._outputs(batches, 0, see))

    def _bind(self, batches: Sequence[Any]) -> None:
        self.token_counts.update(operation_of(self.case).token_count(self.case, batch) for batch in batches)
        for _ in self.load_in_steps():
            pass
        if self.own_batch:
            self.worker.call(Host.bind_own, self.case, self.own_batch)
        else:
            # Binding runs the kernel if the case is `reloaded`.
            self.worker.call_within(self.patience, Host.bind, self.case, pack(list(batches)))

    def _outputs(
        self, batches: Sequence[Any], layer: int, see: Callable[[int, Any], None] | None = None
    ) -> Iterator[Any]:
        for draw, batch in enumerate(batches):
            place = f"layer {layer + 1} of {self.case.plan.layers}, call {draw + 1} of {len(batches)}"
            self.pool.progress(f"checking {place}")
            ran = self.worker.call_within(self.patience, Host.run, layer, draw)
            self._note_instructions(ran, batch)
            if see:
                see(draw, ran.output)
            yield ran.output

    def _note_instructions(self, ran: Ran, batch: Any) -> None:
        """The emulator's counts are the truth, and the adapter's `isa` is a claim."""
        isa, operation = ran.isa, operation_of(self.case)
        if self.spec.process.emulated:
            self.tiles.update(ran.tiles)
            used = sum(count for kind, count in ran.tiles.items() if kind not in CONFIGURING)
            idle = operation.computes and not used and not operation.cost(self.case, [batch]).flops
            if isa != UNKNOWN and not idle and ("amx" in isa.lower()) != bool(used):
                self.false_claims.append(f"isa() says {isa}, but the call executed {used or 'no'} tile instructions")
            isa = "amx" if used and "amx" not in isa.lower() else UNKNOWN if "amx" in isa.lower() and not used else isa
        self.isas.add(shown_isa(isa, self.emulated))

    def _check_the_rest(self) -> None:
        """This comes after the verdict, since a wrong result matters more."""
        self.worker.call(Host.check_weights)
        if self.false_claims:
            advice = "The adapter's isa(case, call) must name amx for the calls that use tiles, and for no others."
            raise KernelFailure(f"{self.false_claims[-1]}\n  {advice}")


def _same_bits(one: torch.Tensor, other: torch.Tensor) -> bool:
    return one.dtype == other.dtype and torch.equal(one, other)
