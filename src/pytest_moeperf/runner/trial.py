"""One kernel on one case: what stands in its way, and checking it."""

from collections.abc import Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

import torch

from ..arithmetic import Arithmetic
from ..cases.case import Case
from ..cases.faults import KnownFault
from ..errors import KernelFailure
from ..hardware import cpu_flags
from ..kernels.registry import Adapter
from ..ops import OPS
from ..ops.base import Reference
from ..ops.inputs import busiest_expert
from ..verdict import Verdict
from ..worker.guards import mark_outputs
from ..worker.host import AdapterPath, Library
from ..worker.process import InProcess, Worker
from .lab import Lab
from .plan import Job, Planner

# Kernels are loaded for at least this many tokens, so that one load serves a sweep of token counts.
USUAL_MAX_TOKENS = 256
SMALL_MATRIX = 1 << 20
COMPILE_SECONDS = 1800


@dataclass(frozen=True)
class Obstacle:
    reason: str
    out_of_scope: bool = False
    """The case is not one that this kernel takes. Otherwise it is the machine that falls short."""


def planning_obstacle(job: Job, planner: Planner) -> Obstacle | None:
    """What rules a job out before any worker starts."""
    if job.needs and (reason := job.needs.obstacle()):
        return Obstacle(reason)
    if job.adapter and (missing := [flag for flag in job.adapter.cpu_flags if flag not in cpu_flags()]):
        return Obstacle(f"needs a CPU with {missing[0]}")
    if reason := OPS[job.case.op].misfit(job.case):
        return Obstacle(reason, out_of_scope=True)
    return Obstacle(reason) if (reason := planner.over_budget(job)) else None


@dataclass
class Trial:
    adapter: Adapter
    case: Case
    lab: Lab
    planner: Planner
    faults: Sequence[KnownFault]
    verdicts: list[Verdict] = field(default_factory=list)
    isas: set[str] = field(default_factory=set)
    token_counts: set[int] = field(default_factory=set)
    """Of the batches that were run, which a test may have cut from the case's."""

    @property
    def arithmetic(self) -> Arithmetic:
        return self.adapter.arithmetic_for(self.case)

    @property
    def worker(self) -> Worker | InProcess:
        return self.lab.worker(self.adapter)

    @property
    def library(self) -> Library:
        library = self.lab.library(self.adapter)
        assert isinstance(library, Library)
        return library

    def on(self, case: Case) -> "Trial":
        return replace(self, case=self.planner.size(self.adapter, case, timed=False).case, token_counts=set())

    def obstacle(self) -> Obstacle | None:
        job = Job(self.case, self.adapter)
        if obstacle := planning_obstacle(job, self.planner):
            return obstacle
        if undeclared := self.case.features - set(self.adapter.features):
            return Obstacle(f"it does not declare {min(undeclared)}", out_of_scope=True)
        if isinstance(missing := self.lab.library(self.adapter), str):
            return Obstacle(missing)
        if reason := self.worker.ask("unsupported", AdapterPath.of(self.adapter), self.case):
            return Obstacle(str(reason), out_of_scope=True)
        return Obstacle(reason) if (reason := self.lab.short_of_memory(job)) else None

    def covering_faults(self) -> list[KnownFault]:
        """Those listed for this kernel's version, whatever the case."""
        return [fault for fault in self.faults if fault.covers(self.adapter.name, self.library.version)]

    def known_faults(self) -> list[KnownFault]:
        facts = self.library.build, len(self.lab.options.threads.numa_nodes), partial(busiest_expert, self.case)
        return [fault for fault in self.covering_faults() if fault.holds_for(self.case, *facts)]

    def faults_of_cut_batches(self) -> list[KnownFault]:
        cut = (replace(self, case=replace(self.case, tokens=count)) for count in self.token_counts)
        return [fault for trial in cut for fault in trial.known_faults()]

    def run(self, batch: Any) -> Any:
        with self.blamed():
            self._bind([batch])
            output = next(self._outputs(0, 1))
            self.worker.ask("check_weights")
            return output

    def check(self, batches: Sequence[Any] = ()) -> Verdict:
        """Judge every call of the rotation, on these batches or else the case's own. The calls stay bound."""
        with self.blamed(), _own_threads(self.case):
            batches, reference = self._inputs(batches)
            outputs = self._first_outputs(batches, reference)
            for layer in range(self.case.layers):
                outputs = self._outputs(layer, len(batches)) if layer else outputs
                verdict = self.accept(reference.judge(outputs, self.arithmetic))
            self.worker.ask("check_weights")
            return verdict

    def bind(self) -> None:
        """Make the case's calls ready, unjudged."""
        with self.blamed():
            self._bind(self._inputs(())[0])

    def check_again(self, calls: int = 1) -> None:
        """More of the first call, as it is still bound, for kernels that go wrong with use or now and then."""
        with self.blamed("after timing, "), _own_threads(self.case):
            for _ in range(calls):
                self.accept(self._inputs(())[1].judge(self._outputs(0, 1), self.arithmetic))
            self.worker.ask("check_weights")

    def accept(self, verdict: Verdict) -> Verdict:
        self.verdicts.append(verdict)
        return verdict.enforce(self.arithmetic if self.case.op != "export" else None)

    @contextmanager
    def blamed(self, when: str = "") -> Iterator[None]:
        """Name the kernel and the case in a failure, and give the next test a clean worker."""
        try:
            yield
        except KernelFailure as failure:
            self.lab.distrust(self.adapter, self.case)
            raise KernelFailure(f"{self.adapter.name} on {self.case}: {when}{failure}") from None

    def _inputs(self, batches: Sequence[Any]) -> tuple[Sequence[Any], Reference]:
        self.lab.release_for(self.case)
        if not batches:
            return self.lab.stocks.inputs(self.case)
        weights = self.lab.stocks.weights(self.case)
        return batches, OPS[self.case.op].reference(self.case, weights, batches, self.lab.progress)

    def _first_outputs(self, batches: Sequence[Any], reference: Reference) -> Iterable[Any]:
        """A small reference is computed while the worker runs. A large one could not be interrupted in a thread."""
        if not _is_small(self.case) or self.lab.options.in_process:
            self._bind(batches)
            return self._outputs(0, len(batches))
        with ThreadPoolExecutor(1) as pool:
            pool.submit(reference.prepare, self.arithmetic)
            self._bind(batches)
            return list(self._outputs(0, len(batches)))

    def _bind(self, batches: Sequence[Any]) -> None:
        self.token_counts.update(len(batch.ids) for batch in batches if hasattr(batch, "ids"))
        max_tokens = max(self.case.tokens, USUAL_MAX_TOKENS, *self.token_counts)
        self.lab.load(self.adapter, self.case, max_tokens)
        self.worker.ask("bind", mark_outputs(list(batches)))

    def _outputs(self, layer: int, count: int) -> Iterator[Any]:
        patience = max(self.lab.options.timeout, COMPILE_SECONDS if self.adapter.compiles else 0)
        for draw in range(count):
            self.lab.progress(f"checking layer {layer + 1} of {self.case.layers}, call {draw + 1} of {count}")
            output, isa = self.worker.ask("run", layer, draw, self.case, timeout=patience)
            self.isas.add(isa)
            yield output


def _is_small(case: Case) -> bool:
    return case.hidden * case.intermediate <= SMALL_MATRIX


@contextmanager
def _own_threads(case: Case) -> Iterator[None]:
    """Small references gain nothing from threads, and lose much when those contend with a spinning worker."""
    before = torch.get_num_threads()
    if _is_small(case):
        torch.set_num_threads(1)
    try:
        yield
    finally:
        torch.set_num_threads(before)
