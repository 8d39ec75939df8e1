"""Making a failing call smaller and plainer, for as long as it fails in the same way."""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from typing import Any

from torch import Tensor

from ...core.errors import BadInput, FailureKind, KernelFailure
from ...core.outcome import Outcome
from ...kernels.spec import Threads
from ...ops import Case, operation_of
from ...worker.trees import map_tensors, named_tensors
from ..checks import Check, check
from ..dump import worst_batch
from ..job import Job
from ..pool import WorkerPool
from ..results import admit
from ..settings import Settings

# Each trial that fails costs a new worker, which takes up to a second or two.
MAX_TRIALS = 40
# A width keeps its remainder by this, and with it the tail that any tile leaves. Another tail may have another fault.
WIDEST_TILE = 256
# The error of a narrower row varies so much that a correct kernel could exceed its tolerance.
NARROWEST = 64
# The fields of a case that are tried at their defaults, one by one.
VARIATIONS = (
    *("soak", "neighbour", "reloaded", "dirty", "fence", "layout", "trace", "expert_map"),
    *("routing", "mixing", "activations", "weights", "ranks"),
)


@dataclass(frozen=True)
class FailingCall:
    job: Job
    batch: Any
    check: Check
    """That of this call, made alone."""

    @property
    def failure(self) -> KernelFailure:
        assert self.check.failure is not None
        return self.check.failure

    @property
    def wrong_output(self) -> Tensor | None:
        is_wrong = self.failure.kind is FailureKind.WRONG_RESULT
        return self.check.outputs[0] if is_wrong and self.check.outputs else None


class Shrinker:
    def __init__(self, failed: Check, settings: Settings, pool: WorkerPool) -> None:
        self._settings, self._pool, self._trials = settings, pool, 0
        self._job, self._symptom = failed.job, _symptom(failed)
        self._faults = set(admit(failed.job, settings, pool).faults)

    def alone(self, job: Job, batch: Any) -> FailingCall | None:
        """None if the call does not fail in the same way as the first call of a new worker."""
        self._trials += 1
        self._pool.restart(job)
        checked = check(job, self._pool, [batch])
        return FailingCall(job, batch, checked) if _symptom(checked) == self._symptom else None

    def shrunk(self, call: FailingCall, accepts: Callable[[FailingCall], bool]) -> FailingCall:
        """Each step tries its smallest candidate first, and keeps the first that fails."""
        # Small weights make the later trials quick. The experts come again, since there must be top_k of them.
        weights = (_own_shape, _experts, _width("hidden"), _width("intermediate"))
        for step in (*weights, _one_thread, *map(_without, VARIATIONS), _tokens, _top_k, _experts):
            calls = (self._trial(job) for job in _valid(step(call.job)) if job != call.job)
            call = next((smaller for smaller in calls if smaller and accepts(smaller)), call)
        # Values that matter may not come again in a smaller case, so the batch itself is cut too.
        while self._trials < MAX_TRIALS:
            calls = (self.alone(call.job, half) for half in _halves(call) if self._meets_no_other_fault(call, half))
            half = next((smaller for smaller in calls if smaller and accepts(smaller)), None)
            if half is None:
                break
            call = half
        return call

    def _trial(self, job: Job) -> FailingCall | None:
        if self._trials >= MAX_TRIALS or not self._is_allowed(job):
            return None
        # A few tokens may miss a fault by chance, so the case gets as many batches as the suite would give it.
        draws = operation_of(job.case).planned_draws(job.case, timed=False)
        if draws == 1:
            return self.alone(job, self._pool.inputs.batches(job.case)[0])
        self._trials += 1
        checked = check(job.planned(draws=draws), self._pool)
        if _symptom(checked) != self._symptom:
            return None
        return self.alone(job, worst_batch(checked, self._pool))

    def _is_allowed(self, job: Job) -> bool:
        """A case with another known fault would go on failing once this one is fixed."""
        expected = admit(job, self._settings, self._pool)
        return expected.outcome in (Outcome.UNMEASURED, Outcome.KNOWN_FAULT) and set(expected.faults) <= self._faults

    def _meets_no_other_fault(self, call: FailingCall, batch: Any) -> bool:
        return self._is_allowed(_changed(call.job, tokens=len(batch.ids)))


def _symptom(checked: Check) -> tuple[object, ...] | None:
    """The first line has the signal, the exception or the tensor that was overrun."""
    if checked.failure is None:
        return None
    is_finite = all(math.isfinite(verdict.rel_error) for verdict in checked.verdicts)
    return checked.failure.kind, str(checked.failure).partition("\n")[0], is_finite


def _valid(jobs: Iterator[Job]) -> Iterator[Job]:
    """A step ends at a combination that is no case, such as fewer threads than sub-pools."""
    try:
        yield from jobs
    except BadInput:
        return


def _changed(job: Job, **fields: Any) -> Job:
    return Job(replace(job.case, **fields), job.spec)


def _reshaped(job: Job, **sizes: Any) -> Iterator[Job]:
    """A checkpoint's weights have their shape, and so has a model of which only some experts are in memory."""
    if not (job.case.source or job.case.has_fewer_experts):
        yield _changed(job, model=replace(job.case.model, name="", **sizes), resident_experts=0)


def _one_thread(job: Job) -> Iterator[Job]:
    process = job.spec.process
    usual = process.usual.threads
    spec = job.spec.with_process(threads=Threads(numa_nodes=usual.numa_nodes[:1]), usual_threads=usual)
    if process.threads.count > 1:
        yield Job(replace(job.case, threads=0, sub_pools=0, pools=1), spec)


def _own_shape(job: Job) -> Iterator[Job]:
    """A model's layer, or a reduced one, becomes a plain shape with random weights."""
    case = job.case
    if case.source or case.has_fewer_experts:
        model = replace(case.model, name="", experts=case.experts, top_k=min(case.top_k, case.all_experts))
        yield _changed(job, model=model, source=None, trace=None, resident_experts=0, stand_in=False, scale=1)


def _without(name: str) -> Callable[[Job], Iterator[Job]]:
    def step(job: Job) -> Iterator[Job]:
        yield _changed(job, **{name: getattr(Case, name)})

    return step


def _smaller(size: int, least: int = 1) -> Iterator[int]:
    """The least size, and then its doubles."""
    while least < size:
        yield least
        least *= 2


def _tokens(job: Job) -> Iterator[Job]:
    return (_changed(job, tokens=tokens) for tokens in _smaller(job.case.tokens))


def _top_k(job: Job) -> Iterator[Job]:
    for top_k in _smaller(job.case.top_k):
        yield from _reshaped(job, top_k=top_k)


def _experts(job: Job) -> Iterator[Job]:
    for experts in _smaller(job.case.experts, math.ceil(job.case.top_k / job.case.model.ep)):
        yield from _reshaped(job, experts=experts)


def _width(name: str) -> Callable[[Job], Iterator[Job]]:
    def step(job: Job) -> Iterator[Job]:
        tiles, tail = divmod(getattr(job.case, name), WIDEST_TILE)
        for fewer in (0, *_smaller(tiles)):
            width = fewer * WIDEST_TILE + tail
            if width >= NARROWEST:
                yield from _reshaped(job, **{name: width})

    return step


def _halves(call: FailingCall) -> Iterator[Any]:
    tensors = named_tensors(call.batch, "").values()
    if not operation_of(call.job.case).takes_ids or not all(tensor.is_contiguous() for tensor in tensors):
        return
    tokens = len(call.batch.ids)
    if tokens > 1:
        yield _some_tokens(call.batch, 0, tokens // 2)
        yield _some_tokens(call.batch, tokens // 2, tokens)


def _some_tokens(batch: Any, start: int, stop: int) -> Any:
    def rows(_path: str, tensor: Tensor) -> Tensor:
        per_token = len(tensor) // len(batch.ids)
        return tensor[start * per_token : stop * per_token].clone()

    return map_tensors(batch, rows)
