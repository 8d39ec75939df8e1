"""Crossing cases with kernels, and sizing each pair to the memory budget before anything is allocated."""

import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace

from ..formats import get_format
from ..kernels.spec import KernelSpec
from ..machine import last_level_cache
from ..memory import PROCESSES
from ..ops import Case, operation_of
from .admission import why_not_run
from .job import Job

# The hungriest ordinary kernel takes this much: bf16 weights, its own copy of them, and its staging while it loads.
RANKING_BYTES_PER_WEIGHT = 6
MAX_PLANNED_LAYERS = 256


@dataclass(frozen=True)
class Planner:
    specs: Sequence[KernelSpec]
    formats: Sequence[str]
    """The formats that the user chose, if any."""
    budget: int

    def jobs(self, cases: Iterable[Case], *, with_kernel: bool, timed: bool) -> list[Job]:
        """The order keeps weights, and then each kernel's load, in use for as long as possible."""
        unsized = dict.fromkeys(job for case in cases for job in self.unsized_jobs(case, with_kernel))
        by_weights: dict[object, dict[object, list[Job]]] = {}
        for job in dict.fromkeys(self.size(job, timed) for job in unsized):
            by_weights.setdefault(job.case.weights_key, {}).setdefault(job.spec, []).append(job)
        return [job for by_kernel in by_weights.values() for run in by_kernel.values() for job in run]

    def size(self, job: Job, timed: bool) -> Job:
        """Fill in the case's plan."""
        operation, warm = operation_of(job.case), job.case.cache == "warm"

        def with_draws(job: Job) -> Job:
            planned = 1 if timed and warm else operation.planned_draws(job.case, timed)
            return _planned(job, draws=job.case.plan.draws or planned)

        if operation.may_drop_experts and not timed:
            job = self._fit_experts(job, lambda smaller: with_draws(smaller).memory)
        elif operation.may_drop_experts and not self._all_rivals_fit(job):
            job = self._fit_experts(job, _ranking_need)
        job = with_draws(job)
        if job.case.plan.layers:
            return job
        return _planned(job, layers=1) if not timed or warm or job.device.is_card else self._fit_layers(job)

    def _fit_experts(self, job: Job, need: Callable[[Job], int]) -> Job:
        """Keep the most experts that fit, in multiples of top_k, but never fewer than top_k."""
        top_k, experts = job.case.top_k, job.case.model.experts
        if need(job) <= self.budget or top_k == experts:
            return job
        smaller = (_planned(job, resident_experts=count) for count in reversed(range(top_k, experts, top_k)))
        return next((each for each in smaller if need(each) <= self.budget), _planned(job, resident_experts=top_k))

    def _fit_layers(self, job: Job) -> Job:
        """Rotate over enough layers to fill the cache three times, or over as many as fit."""
        case, operation = job.case, operation_of(job.case)
        reached = min(case.experts, operation.experts_reached(case)) * operation.expert_bytes(case)
        wanted = min(math.ceil(3 * last_level_cache() / max(reached, 1)), MAX_PLANNED_LAYERS)
        larger = (_planned(job, layers=count) for count in range(wanted, 1, -1))
        return next((each for each in larger if each.memory <= self.budget), _planned(job, layers=1))

    def _all_rivals_fit(self, job: Job) -> bool:
        smallest = replace(job.case.planned(draws=1), tokens=1)
        rivals = [Job(smallest, job.spec), *self.unsized_jobs(replace(smallest, format=""), job.spec is not None)]
        return all(rival.memory <= self.budget for rival in rivals)

    def unsized_jobs(self, case: Case, with_kernel: bool) -> Iterator[Job]:
        if with_kernel:
            offers: list[tuple[KernelSpec | None, str]] = [(s, name) for s in self.specs for name in s.adapter.formats]
        else:
            names = [case.format] if case.format else self.formats or [operation_of(case).default_format]
            offers = [(None, name) for name in names]
        chosen = {name for _, name in offers if case.format in ("", name) and name in (self.formats or [name])}
        in_format = {name: replace(case, format=name) for name in chosen}
        for spec, name in offers:
            if name in chosen and not why_not_run(job := Job(in_format[name], spec)):
                # A format's usual group is left out of the id.
                yield Job(replace(job.case, group=0), spec) if case.group == get_format(name).group != 0 else job


def _planned(job: Job, **changes: int) -> Job:
    return Job(job.case.planned(**changes), job.spec)


def _ranking_need(job: Job) -> int:
    """This need is the same for every kernel and format, so that kernels ranked together get the same experts."""
    case = job.case
    weights = case.experts * sum(rows * columns for rows, columns in operation_of(case).matrix_shapes(case))
    return PROCESSES + weights * (RANKING_BYTES_PER_WEIGHT + 2 * (max(case.plan.layers, 1) - 1))
