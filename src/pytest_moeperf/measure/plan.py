"""Crossing cases with kernels, and sizing them for a machine before anything is allocated.

There is one policy. A table takes the largest size that is worth making and at which its jobs fit. A timed job
fits in half of the budget, so any two can be interleaved, be they rivals, settings or builds. An accuracy job is a
table of its own, and has the whole budget.
"""

import math
from bisect import bisect_left
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace

from ..checkpoints.layer import real_layer
from ..core.machine import USUAL_BUDGET, Machine, this_machine
from ..core.memory import PROCESSES, SERVER, WORKER
from ..core.text import grouped
from ..formats import get_format, mix_of
from ..formats.base import Format
from ..kernels.spec import KernelSpec
from ..ops import Case, operation_of
from .admission import why_not_run
from .job import NO_KERNEL, Job, memory_together, usable_gpu_memory

# Caches keep some of what was read long ago, so a rotation fills them several times. A tiny layer is not worth it.
CACHE_FILLS, MAX_PLANNED_LAYERS = 3, 256
# Scaling multiplies a call's fixed cost too, so a call must still read this many weights, in all and for each thread.
MIN_WEIGHTS_PER_CALL, MIN_WEIGHTS_PER_THREAD = 32 << 20, 2 << 20
# Making, loading and checking this many weights takes about as long as timing them.
QUICKLY_MADE_WEIGHTS = 128 << 20
# A time that is not projected is worth waiting for this many.
WEIGHTS_FOR_AN_EXACT_TIME = 555 << 20
# A few kernels take many times the memory of the rest, as by gathering weights for each token. A large table is not
# shrunk for so small a share of its jobs. Each is told why, if it then cannot run or be ranked.
OUTLIER_SHARE = 0.1
# Kernels change their method at up to ten tokens, and a share of a prompt must be past that.
LEAST_PREFILL_TOKENS = 16
# The emulated GPU takes under a minute over a call that reads this many weights, and multiplies this many.
MOST_COUNTED_WEIGHTS, MOST_COUNTED_PRODUCTS = 600 << 20, 16 << 30
# In a marker, this format stands for some mixes of those that the kernel takes.
MIXED = "mixed"
# In a marker, this stands for each of the switches that the kernel has.
EVERY_SWITCH = "each"


@dataclass(frozen=True)
class Planner:
    specs: Sequence[KernelSpec]
    formats: Sequence[str]
    """The formats that the user chose, if any."""
    budget: int
    threads: int = 1
    """The most that any of the kernels has."""
    own_models: bool = False
    """The user chose the shapes, so none is changed."""
    whole_layers: bool = False
    """A layer is timed whole wherever each kernel fits, however long it takes to make."""
    machine: Machine = field(default_factory=this_machine)
    only_counts: bool = False
    """Nothing will be timed, so only the kernels on the emulated GPU have benchmarks."""

    def jobs(self, cases: Iterable[Case], *, with_kernel: bool, timed: bool) -> list[Job]:
        """Timed jobs come table by table. Others are ordered to keep weights, and then each kernel's load, in use."""
        unsized = list(dict.fromkeys(job for case in cases for job in self._unsized_jobs(case, with_kernel)))
        if timed and len(self.specs) > 1:
            # A kernel that is never timed has no place in a table, unless it alone was asked for and must say why.
            unsized = [job for job in unsized if not job.spec.is_never_timed]
        if timed and self.only_counts:
            unsized = [job for job in unsized if job.is_counted or job.spec is NO_KERNEL]
        if not (timed or self.own_models):
            unsized = [self._widened_for_pools(_widened_for_format(job)) for job in unsized]
        jobs = dict.fromkeys(self._sized(unsized, timed))
        groups = grouped(jobs, lambda job: job.table if timed else job.case.weights_key)
        return [
            job for group in groups.values() for run in grouped(group, lambda job: job.spec).values() for job in run
        ]

    def size(self, job: Job, timed: bool) -> Job:
        """Plan one job. A timed one gets the size that the other chosen kernels get on its case."""
        if not timed:
            return self._sized([job], timed)[0]
        job = replace(job, case=job.case.whole if _may_shrink(job.case) else job.case)
        rivals = self._unsized_jobs(job.case, job.spec is not NO_KERNEL)
        return self._sized([job, *(rival for rival in rivals if rival.spec != job.spec)], timed)[0]

    def smallest_reduced_layer(self, job: Job) -> Job:
        """The quickest job that still gives a token's true time. Decode keeps the model's top-k."""
        # Some kernels give each thread whole experts, so a call reaches as many as there are threads, within reason.
        wanted = min(self.threads, WEIGHTS_FOR_AN_EXACT_TIME // _weights_per_expert(job.case))
        plans = list(faithful_plans(self._with_pools(Job(_prompt_share(job.case, wanted), job.spec)), self.threads))
        enough = [plan for plan in plans if plan.case.experts >= wanted and job.case.tokens > 1]
        return self.with_rotation((enough or plans[:1])[-1], timed=True)

    def with_rotation(self, job: Job, timed: bool) -> Job:
        """Fill in the batches, and enough copies of the layer to fill the cache three times, or as many as fit."""
        least = _with_least_rotation(job, timed)
        case, operation = least.case, operation_of(least.case)
        if job.case.layers or not timed or case.cache == "warm" or job.device.is_gpu or job.is_counted:
            return least
        # Popular experts, as in skewed or real routing, are in nearly every call, so only copies can push them out.
        calls = case.planned(draws=1) if case.routing == "skewed" or case.is_traced else case
        reached = min(case.experts, operation.experts_reached(calls)) * operation.expert_bytes(case)
        wanted = min(math.ceil(CACHE_FILLS * self.machine.cache / max(reached, 1)), MAX_PLANNED_LAYERS)
        counts = range(2, wanted + 1)
        fitting = bisect_left(counts, True, key=lambda count: not self._fits(least.planned(layers=count), copies=2))
        return least.planned(layers=1 + fitting)

    def _sized(self, jobs: Sequence[Job], timed: bool) -> list[Job]:
        jobs = [self._with_pools(job) for job in jobs]
        if not timed:
            return [_with_least_rotation(_resized(job, self._size_of([job], timed)), timed) for job in jobs]
        sizes: dict[Job, Case] = {}
        for table in grouped(jobs, self._table_of).values():
            sizes |= dict.fromkeys(table, self._size_of(table, timed))
        return [self.with_rotation(_resized(job, sizes[job]), timed) for job in jobs]

    def _table_of(self, job: Job) -> object:
        """Kernels that a GPU cannot hold are planned apart, so that they force no projection on the others."""
        is_held = job.device.is_gpu and self._fits_at(job, self._exact_size(job), timed=True)
        return job.table, job.case.model, job.case.fixed_size, is_held, job.is_counted

    def _size_of(self, table: Sequence[Job], timed: bool) -> Case:
        """A case of the largest size that suits the table. If none does it is the smallest, which may not fit."""
        first = table[0]
        if not _may_shrink(first.case) or (not timed and self._fits_at(first, first.case, timed)):
            return first.case
        if timed and first.is_counted:
            return first.case if self.whole_layers else _size_to_count(first)
        *larger, smallest = _sizes(first, timed, self.threads)
        # A kernel that fits at no size is refused, and must not shrink the others.
        runnable = [job for job in table if self._fits_at(job, smallest, timed)]
        return next((size for size in larger if runnable and self._suits(runnable, size, timed)), smallest)

    def _suits(self, table: Sequence[Job], size: Case, timed: bool) -> bool:
        if timed and not self._is_worth_making(table, size):
            return False
        copies = self._copies_to_fit(table[0], size) if timed else 1
        too_large = sum(not self._fits_at(job, size, timed, copies) for job in table)
        return too_large <= OUTLIER_SHARE * len(table)

    def _exact_size(self, job: Job) -> Case:
        """The smallest size whose time is that of the whole layer."""
        is_reducible = _may_shrink(job.case) and operation_of(job.case).takes_ids
        return next(faithful_plans(job, self.threads)).case if is_reducible else job.case

    def _copies_to_fit(self, job: Job, size: Case) -> int:
        """Two, so that kernels can be ranked. A whole layer that was asked for, or a GPU's exact time, comes first."""
        is_asked_for = self.whole_layers and not size.has_fewer_experts
        return 1 if is_asked_for or (job.device.is_gpu and size == self._exact_size(job)) else 2

    def _is_worth_making(self, table: Sequence[Job], size: Case) -> bool:
        """The budget is only a ceiling, since making a large layer takes far longer than timing it."""
        weights, first = size.experts * _weights_per_expert(size), table[0]
        if weights <= QUICKLY_MADE_WEIGHTS or self.whole_layers or size.source or size.trace or first.device.is_gpu:
            return True
        exact_experts = self._exact_size(first).experts
        if size.scale > 1 or size.experts > exact_experts:
            return False
        if weights <= WEIGHTS_FOR_AN_EXACT_TIME:
            return True
        # A few kernels load even a larger layer soon enough.
        least = [_with_least_rotation(_resized(job, size), timed=True) for job in table]
        return size.experts == exact_experts and memory_together(least) <= USUAL_BUDGET

    def _fits_at(self, job: Job, size: Case, timed: bool, copies: int = 1) -> bool:
        return self._fits(_with_least_rotation(_resized(job, size), timed), copies)

    def _fits(self, job: Job, copies: int) -> bool:
        """Whether so many jobs like this one can be loaded at once, each under an interpreter of its own."""
        on_host = PROCESSES + copies * (job.memory - PROCESSES) + (copies - 1) * (WORKER + SERVER)
        on_gpu = copies * job.gpu_memory if job.device.is_gpu else 0
        return on_host <= self.budget and on_gpu <= usable_gpu_memory(self.machine)

    def _offered(self, spec: KernelSpec, case: Case) -> list[str]:
        if case.format == MIXED:
            mixes = _mixes(spec.adapter.mixed_formats)
            return [mix for mix in mixes if not self.formats or {mix, mix.partition("+")[0]} & {*self.formats}]
        stored = [real_layer(case.source).stored_format] if case.source else []
        names = [case.format] if case.format else dict.fromkeys([*spec.adapter.formats, *self.formats, *stored])
        return [name for name in names if spec.adapter.takes_format(name) and name in (self.formats or [name])]

    def _unsized_jobs(self, case: Case, with_kernel: bool) -> Iterator[Job]:
        if with_kernel:
            offers = [(spec, name) for spec in self.specs for name in self._offered(spec, case)]
        else:
            names = [case.format] if case.format else self.formats or [operation_of(case).default_format]
            offers = [(NO_KERNEL, name) for name in names if name in (self.formats or [name])]
        in_format = {name: replace(case, format=name) for _, name in offers}
        for job in (job for spec, name in offers for job in _with_switches(Job(in_format[name], spec))):
            spec, name = job.spec, job.case.format
            if case.soak and job.is_for_a_gpu:
                # A soak's threads provoke races on a CPU. A GPU kernel brings its own.
                job = Job(replace(job.case, threads=0), spec)
            if not why_not_run(job):
                # A format's usual group is left out of the id.
                yield Job(replace(job.case, group=0), spec) if case.group == get_format(name).group != 0 else job

    def _with_pools(self, job: Job) -> Job:
        case, process = job.case, job.spec.process.usual
        if job.spec is NO_KERNEL:
            return job
        # Many libraries can start their threads only once in a process.
        guards_malloc = case.fence == "malloc"
        if case.sub_pools or ((case.threads or guards_malloc) and not process.in_process):
            nodes, usual = process.threads.numa_nodes[:1] * max(case.sub_pools, 1), process.threads
            # A soak lasts so long that other programs may take the cores, so it always has this to fall back on.
            crowded = case.threads > (1 if case.soak else self.machine.threads // self.machine.parallel_runs)
            count = case.threads or case.sub_pools or usual.count
            threads = replace(usual, count=count, numa_nodes=nodes, share_a_core=crowded or guards_malloc)
            process = replace(process, threads=threads, usual_threads=usual)
        return Job(case.planned(pools=len(process.threads.numa_nodes)), replace(job.spec, process=process))

    def _widened_for_pools(self, job: Job) -> Job:
        """A synthetic shape that the kernel takes whole, but cannot divide among its sub-pools, is made wider."""
        case, pools = job.case, self._with_pools(job).case.pools
        if job.spec is NO_KERNEL or "sub_pools" not in job.spec.adapter.features or case.model.name:
            return job
        if case.intermediate % (step := job.spec.adapter.pool_width(case)):
            return job
        model = replace(case.model, intermediate=math.lcm(case.intermediate, step * pools))
        return Job(replace(case, model=model), job.spec)


def _with_switches(job: Job) -> list[Job]:
    if job.case.switch != EVERY_SWITCH:
        return [job]
    return [Job(replace(job.case, switch=name), job.spec) for name in job.spec.adapter.switches]


def _mixes(names: Sequence[str]) -> list[str]:
    """Each format is gate, up and down once."""
    return [mix_of([names[(first + step) % len(names)] for step in range(3)]) for first in range(len(names))]


def _may_shrink(case: Case) -> bool:
    return operation_of(case).may_drop_experts and not case.fixed_size


def _size_to_count(job: Job) -> Case:
    """The largest that the emulator soon gets through. It is the same on every machine, so that counts are too."""
    sizes = _sizes(job, timed=True, threads=1)

    def is_quick(case: Case) -> bool:
        products = case.tokens * case.top_k * _weights_per_expert(case)
        return case.experts * _weights_per_expert(case) <= MOST_COUNTED_WEIGHTS and products <= MOST_COUNTED_PRODUCTS

    return next(filter(is_quick, sizes), sizes[-1])


def _sizes(job: Job, timed: bool, threads: int) -> list[Case]:
    """From the largest to the smallest. A time needs each expert's load kept, and a check only fewer experts."""
    case = job.case
    if timed and operation_of(case).takes_ids:
        return list(dict.fromkeys([case, *(plan.case for plan in faithful_plans(job, threads))]))
    counts = reversed(range(case.top_k, case.experts, case.top_k))
    return [case, *(case.planned(resident_experts=count) for count in counts)]


def _resized(job: Job, size: Case) -> Job:
    return job.planned(resident_experts=size.resident_experts, stand_in=size.stand_in, scale=size.scale)


def _with_least_rotation(job: Job, timed: bool) -> Job:
    """With its batches and one copy of the layer, unless the case says how many."""
    case = job.case
    needs_one = timed and (case.cache == "warm" or job.is_counted)
    draws = case.draws or (1 if needs_one else operation_of(case).planned_draws(case, timed))
    return job.planned(draws=draws, layers=case.layers or 1)


def _widened_for_format(job: Job) -> Job:
    """A ragged width is there on purpose, and stays."""
    model, step = job.case.model, get_format(job.case.format).probe_step
    if model.name or step == Format.probe_step or (model.hidden | model.intermediate) % Format.probe_step:
        return job
    model = replace(model, hidden=math.lcm(model.hidden, step), intermediate=math.lcm(model.intermediate, step))
    return Job(replace(job.case, model=model), job.spec)


def _prompt_share(case: Case, least_experts: int) -> Case:
    """Some of the experts and as large a share of the tokens, so that each expert has its load in the whole prompt."""
    model = case.model
    # With twice the experts that a token uses, their loads vary as they do in the model.
    least = max(2 * model.top_k, least_experts, model.experts * LEAST_PREFILL_TOKENS / case.tokens)
    # Every scale of a reduced layer divides a multiple of top_k.
    experts = math.ceil(least / model.top_k) * model.top_k
    if experts >= model.experts:
        return case
    tokens = round(case.tokens * experts / model.experts)
    return replace(case, model=replace(model, experts=experts, name=""), tokens=tokens)


def faithful_plans(job: Job, threads: int) -> Iterator[Job]:
    """The plans that keep each expert's load, from the unscaled one to the smallest."""
    case, model = job.case, job.case.model
    if case.routing in ("skipped", "repeated") or model.top_k > model.experts:
        # A reduced layer keeps only the loads, and these kinds of routing are about the ids themselves.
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
