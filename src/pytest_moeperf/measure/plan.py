"""Crossing cases with kernels, and sizing each pair to the memory budget before anything is allocated."""

import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace

from ..checkpoints.layer import real_layer
from ..core.machine import cache_capacity, default_threads, parallel_runs
from ..core.memory import BUDGETS, PROCESSES
from ..core.text import grouped
from ..formats import get_format, mix_of
from ..formats.base import Format
from ..kernels.spec import KernelSpec
from ..ops import Case, operation_of
from .admission import why_not_run
from .job import NO_KERNEL, Job, memory_together

# A plan must suit every kernel in a table. This allows for bf16 weights, a copy of them, and staging while loading.
RANKING_BYTES_PER_WEIGHT = 6
# Caches keep some of what was read long ago, so a rotation fills them several times. A tiny layer is not worth it.
CACHE_FILLS, MAX_PLANNED_LAYERS = 3, 256
# A scaled layer is made small enough for this many such kernels to take turns.
KERNELS_AT_ONCE = 4
# Scaling multiplies a call's fixed cost too, so a call must still read this many weights, in all and for each thread.
MIN_WEIGHTS_PER_CALL, MIN_WEIGHTS_PER_THREAD = 32 << 20, 2 << 20
# Drawing, loading and judging this many weights takes about as long as timing them. A larger layer is not held whole
# without need, unless it is a real one or the budget has been raised.
QUICKLY_MADE_WEIGHTS = 128 << 20
# Kernels change their method at up to ten tokens, and a share of a prompt must be past that.
LEAST_PREFILL_TOKENS = 16
# In a marker, this format stands for some mixes of those that the kernel takes.
MIXED = "mixed"


@dataclass(frozen=True)
class Planner:
    specs: Sequence[KernelSpec]
    formats: Sequence[str]
    """The formats that the user chose, if any."""
    budget: int
    threads: int = 1
    own_models: bool = False
    """The user chose the shapes, so none is changed."""
    _fitting: dict[object, bool] = field(default_factory=dict, init=False, compare=False)

    def jobs(self, cases: Iterable[Case], *, with_kernel: bool, timed: bool) -> list[Job]:
        """Timed jobs come table by table. Others are ordered to keep weights, and then each kernel's load, in use."""
        unsized = dict.fromkeys(job for case in cases for job in self.unsized_jobs(case, with_kernel))
        if timed and len(self.specs) > 1:
            # A kernel that is never timed has no place in a table, unless it alone was asked for and must say why.
            unsized = dict.fromkeys(job for job in unsized if not job.spec.is_never_timed)
        fitted = unsized if timed or self.own_models else (_widened_for_pools(_widened_for_format(j)) for j in unsized)
        jobs = dict.fromkeys(self.size(job, timed) for job in fitted)
        groups = grouped(jobs, lambda job: job.table if timed else job.case.weights_key)
        return [
            job for group in groups.values() for run in grouped(group, lambda job: job.spec).values() for job in run
        ]

    def size(self, job: Job, timed: bool) -> Job:
        """Fill in the case's plan."""
        operation, job = operation_of(job.case), _with_pools(job)
        may_shrink = operation.may_drop_experts and not job.case.fixed_size
        if may_shrink and not timed:
            job = self._fit_experts(job, lambda smaller: self.with_rotation(smaller, timed).memory)
        elif may_shrink:
            job = self._fit_for_timing(Job(job.case.whole, job.spec))
        return self.with_rotation(job, timed)

    def smallest_stand_in(self, job: Job) -> Job:
        """The quickest job that still gives a token's true time. Decode keeps the model's top-k."""
        # Some kernels give each thread whole experts, so a call reaches as many as there are threads, if those fit.
        fitting = (self.budget - PROCESSES) // (RANKING_BYTES_PER_WEIGHT * _weights_per_expert(job.case))
        wanted = min(self.threads, fitting)
        plans = list(faithful_plans(_with_pools(Job(_prompt_share(job.case, wanted), job.spec)), self.threads))
        enough = [plan for plan in plans if plan.case.experts >= wanted and job.case.tokens > 1]
        return self.with_rotation((enough or plans[:1])[-1], timed=True)

    def with_rotation(self, job: Job, timed: bool) -> Job:
        """Fill in the batches and the copies of the layer."""
        case, warm = job.case, job.case.cache == "warm"
        draws = case.plan.draws or (1 if timed and warm else operation_of(case).planned_draws(case, timed))
        job = job.planned(draws=draws)
        if case.plan.layers:
            return job
        return job.planned(layers=1) if not timed or warm or job.device.is_card else self._fit_layers(job)

    def _fit_for_timing(self, job: Job) -> Job:
        """Every chosen kernel counts, since they may all be ranked together."""
        case, operation = job.case, operation_of(job.case)
        is_large = case.experts * _weights_per_expert(case) > QUICKLY_MADE_WEIGHTS
        if is_large and operation.takes_ids and not (case.source or case.trace) and self.budget <= BUDGETS["standard"]:
            unscaled = next(faithful_plans(job, self.threads))
            return unscaled if self._fit_together(unscaled) else self._stand_in(job)
        if all(rival.memory <= self.budget for rival in self._rivals(job)):
            return job
        return self._stand_in(job) if operation.takes_ids else self._fit_experts(job, _ranking_need)

    def _stand_in(self, job: Job) -> Job:
        """The choice depends on no kernel, so that all in a table do the same work. It may exceed the budget."""
        plans = list(faithful_plans(job, self.threads))
        if _ranking_need(plans[0]) <= self.budget:
            return plans[0]
        share = PROCESSES + (self.budget - PROCESSES) // KERNELS_AT_ONCE
        return next((plan for plan in plans if _ranking_need(plan) <= share), plans[-1])

    def _fit_experts(self, job: Job, need: Callable[[Job], int]) -> Job:
        """Keep the most experts that fit, in multiples of top_k, but never fewer than top_k."""
        top_k, experts = job.case.top_k, job.case.model.experts
        if need(job) <= self.budget or top_k >= experts:
            return job
        smaller = (job.planned(resident_experts=count) for count in reversed(range(top_k, experts, top_k)))
        return next((each for each in smaller if need(each) <= self.budget), job.planned(resident_experts=top_k))

    def _fit_layers(self, job: Job) -> Job:
        """Rotate over enough layers to fill the cache three times, or over as many as fit."""
        case, operation = job.case, operation_of(job.case)
        # Popular experts, as in skewed or real routing, are in nearly every call, so only copies can push them out.
        calls = case.planned(draws=1) if case.routing == "skewed" or case.is_traced else case
        reached = min(case.experts, operation.experts_reached(calls)) * operation.expert_bytes(case)
        wanted = min(math.ceil(CACHE_FILLS * cache_capacity() / max(reached, 1)), MAX_PLANNED_LAYERS)
        larger = (job.planned(layers=count) for count in range(wanted, 1, -1))
        return next((each for each in larger if each.memory <= self.budget), job.planned(layers=1))

    def _fit_together(self, job: Job) -> bool:
        """The answer is the same for every kernel and format, and there may be hundreds of those."""
        if (key := (replace(job.case, format=""), job.spec is NO_KERNEL and job.case.format)) not in self._fitting:
            self._fitting[key] = memory_together(self._rivals(job)) <= self.budget
        return self._fitting[key]

    def _rivals(self, job: Job) -> list[Job]:
        """The job and those of all the other chosen kernels, with the smallest of batches."""
        smallest = replace(job.case.planned(draws=1), tokens=1)
        others = self.unsized_jobs(replace(smallest, format=""), job.spec is not NO_KERNEL)
        return [*others] if job.spec in self.specs else [Job(smallest, job.spec), *others]

    def _offered(self, spec: KernelSpec, case: Case) -> list[str]:
        if case.format == MIXED:
            mixes = _mixes(spec.adapter.mixed_formats)
            return [mix for mix in mixes if not self.formats or {mix, mix.partition("+")[0]} & {*self.formats}]
        stored = [real_layer(case.source).stored_format] if case.source else []
        names = [case.format] if case.format else dict.fromkeys([*spec.adapter.formats, *self.formats, *stored])
        return [name for name in names if spec.adapter.takes_format(name) and name in (self.formats or [name])]

    def unsized_jobs(self, case: Case, with_kernel: bool) -> Iterator[Job]:
        if with_kernel:
            offers = [(spec, name) for spec in self.specs for name in self._offered(spec, case)]
        else:
            names = [case.format] if case.format else self.formats or [operation_of(case).default_format]
            offers = [(NO_KERNEL, name) for name in names if name in (self.formats or [name])]
        in_format = {name: replace(case, format=name) for _, name in offers}
        for spec, name in offers:
            job = Job(in_format[name], spec)
            if case.soak and job.is_for_a_card:
                # A soak's threads provoke races on a CPU. A GPU kernel brings its own.
                job = Job(replace(job.case, threads=0), spec)
            if not why_not_run(job):
                # A format's usual group is left out of the id.
                yield Job(replace(job.case, group=0), spec) if case.group == get_format(name).group != 0 else job


def _mixes(names: Sequence[str]) -> list[str]:
    """Each format is gate, up and down once."""
    return [mix_of([names[(first + step) % len(names)] for step in range(3)]) for first in range(len(names))]


def _with_pools(job: Job) -> Job:
    case, process = job.case, job.spec.process.usual
    if job.spec is NO_KERNEL:
        return job
    # Many libraries can start their threads only once in a process.
    if case.sub_pools or (case.threads and not process.in_process):
        nodes, usual = process.threads.numa_nodes[:1] * max(case.sub_pools, 1), process.threads
        # A soak lasts so long that other programs may take the cores, so it always has this to fall back on.
        crowded = case.threads > (1 if case.soak else default_threads() // parallel_runs())
        threads = replace(usual, count=case.threads or case.sub_pools, numa_nodes=nodes, share_a_core=crowded)
        process = replace(process, threads=threads, usual_threads=usual)
    return Job(case.planned(pools=len(process.threads.numa_nodes)), replace(job.spec, process=process))


def _widened_for_format(job: Job) -> Job:
    """A ragged width is there on purpose, and stays."""
    model, step = job.case.model, get_format(job.case.format).probe_step
    if model.name or step == Format.probe_step or (model.hidden | model.intermediate) % Format.probe_step:
        return job
    model = replace(model, hidden=math.lcm(model.hidden, step), intermediate=math.lcm(model.intermediate, step))
    return Job(replace(job.case, model=model), job.spec)


def _widened_for_pools(job: Job) -> Job:
    """A made-up shape that the kernel takes whole, but cannot divide among its sub-pools, is made wider."""
    case, pools = job.case, _with_pools(job).case.plan.pools
    if job.spec is NO_KERNEL or "sub_pools" not in job.spec.adapter.features or case.model.name:
        return job
    if case.intermediate % (step := job.spec.adapter.pool_width(case)):
        return job
    model = replace(case.model, intermediate=math.lcm(case.intermediate, step * pools))
    return Job(replace(case, model=model), job.spec)


def _prompt_share(case: Case, least_experts: int) -> Case:
    """Some of the experts and as large a share of the tokens, so that each expert has its load in the whole prompt."""
    model = case.model
    # With twice the experts that a token uses, their loads vary as they do in the model.
    least = max(2 * model.top_k, least_experts, model.experts * LEAST_PREFILL_TOKENS / case.tokens)
    # Every scale of a stand-in divides a multiple of top_k.
    experts = math.ceil(least / model.top_k) * model.top_k
    if experts >= model.experts:
        return case
    tokens = round(case.tokens * experts / model.experts)
    return replace(case, model=replace(model, experts=experts, name=""), tokens=tokens)


def faithful_plans(job: Job, threads: int) -> Iterator[Job]:
    """The plans that keep each expert's load, from the unscaled one to the smallest."""
    case, model = job.case, job.case.model
    if case.routing in ("skipped", "repeated") or model.top_k > model.experts:
        # A stand-in keeps only the loads, and these kinds of routing are about the ids themselves.
        yield job
        return
    least = max(MIN_WEIGHTS_PER_CALL, MIN_WEIGHTS_PER_THREAD * threads)
    for scale in range(1, model.top_k + 1):
        top_k, experts = model.top_k // scale, math.ceil(model.experts / scale)
        reached = min(experts, top_k * (1 if case.routing == "same" else max(case.tokens, 1)) // case.ep)
        if model.top_k % scale or (scale > 1 and reached * _weights_per_expert(case) < least):
            continue
        # Kernels choose their method by the mean load, tokens * top_k / experts, so that must stay the same too.
        resident = min(experts, top_k * max(case.tokens, 1))
        yield job.planned(resident_experts=resident, stand_in=True, scale=scale) if resident < model.experts else job


def _weights_per_expert(case: Case) -> int:
    return sum(rows * columns for rows, columns in operation_of(case).matrix_shapes(case))


def _ranking_need(job: Job) -> int:
    """This need is the same for every kernel and format, so that kernels ranked together get the same experts."""
    case = job.case
    weights = case.experts * _weights_per_expert(case)
    return PROCESSES + weights * (RANKING_BYTES_PER_WEIGHT + 2 * (max(case.plan.layers, 1) - 1))
