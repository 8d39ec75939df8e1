"""Crossing cases with kernels, and sizing each pair to the memory budget."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial

from ..cases.case import PATTERNS, Case
from ..cases.memory import Memory, fit_experts, fit_layers, ranking_need
from ..formats import FORMATS, get_format
from ..hardware import Needs
from ..kernels.base import device_of
from ..kernels.registry import Adapter
from ..machine import last_level_cache
from ..ops import OPS
from ..units import GIB, show_size

# For a test that names no format and has no kernel to take one from.
DEFAULT_FORMATS = {"grouped_gemm": "nvfp4"}
# The cache evictor, the probes of the peaks, and the libraries' workspaces. A CUDA context takes as much on the host.
DEVICE_OVERHEAD = GIB


@dataclass(frozen=True)
class Job:
    """A fully sized case, and the kernel that it is for, if any."""

    case: Case
    adapter: Adapter | None

    @property
    def label(self) -> str:
        return self.case.label(self.adapter.name if self.adapter else "")

    @property
    def needs(self) -> Needs | None:
        return self.adapter.hardware_for(self.case) if self.adapter else None

    @property
    def memory(self) -> int:
        return need(self.adapter, self.case)

    @property
    def device_memory(self) -> int:
        assert self.adapter is not None
        operation = OPS[self.case.op]
        weights = self.case.experts * operation.expert_bytes(self.case)
        memory = self.adapter.memory(self.case, weights)
        held = max(memory.copy, weights) * (self.case.layers + self.case.neighbour)
        return DEVICE_OVERHEAD + held + memory.scratch + operation.buffer_bytes(self.case)


def need(adapter: Adapter | None, case: Case) -> int:
    """Peak bytes of the host's memory, over all processes."""
    operation = OPS[case.op]
    weights = case.experts * operation.expert_bytes(case)
    if device_of(adapter) == "cuda":
        return Memory(scratch=DEVICE_OVERHEAD).total(weights, 1) + operation.working_bytes(case)
    memory = adapter.memory(case, weights) if adapter else Memory(keeps_source=False)
    neighbour = weights + memory.copy if case.neighbour else 0
    return (
        memory.total(weights, max(case.layers, 1))
        + neighbour
        + operation.working_bytes(case)
        + operation.buffer_bytes(case)
    )


@dataclass(frozen=True)
class Planner:
    adapters: Sequence[Adapter]
    formats: Sequence[str]
    """Those that the user chose, if any."""
    budget: int

    def jobs(self, cases: Iterable[Case], *, with_kernel: bool, timed: bool) -> list[Job]:
        """In an order that keeps weights, and then each kernel's load, in use for as long as possible."""
        pairs = dict.fromkeys(pair for case in cases for pair in self._pairs(case, with_kernel))
        jobs = dict.fromkeys(self.size(adapter, case, timed) for adapter, case in pairs)
        by_weights: dict[object, dict[object, list[Job]]] = {}
        for job in jobs:
            by_weights.setdefault(job.case.weights_key, {}).setdefault(job.adapter, []).append(job)
        return [job for by_kernel in by_weights.values() for run in by_kernel.values() for job in run]

    def size(self, adapter: Adapter | None, case: Case, timed: bool) -> Job:
        operation = OPS[case.op]

        def drawn(held: Case) -> Case:
            return replace(held, draws=held.draws or operation.planned_draws(held, timed))

        if operation.may_hold_fewer and timed:
            case = self._hold_like_rivals(case, adapter)
        elif operation.may_hold_fewer:
            case = fit_experts(case, lambda held: need(adapter, drawn(held)), self.budget)
        case = drawn(replace(case, draws=case.draws or 1) if timed and case.cache == "warm" else case)
        # A GPU's cache is emptied before each call instead.
        if not timed or case.cache == "warm" or device_of(adapter) == "cuda":
            case = replace(case, layers=case.layers or 1)
        if not case.layers:
            layer_bytes = min(case.experts, operation.experts_reached(case)) * operation.expert_bytes(case)
            case = fit_layers(case, max(layer_bytes, 1), last_level_cache(), partial(need, adapter), self.budget)
        return Job(case, adapter)

    def over_budget(self, job: Job) -> str | None:
        if job.memory <= self.budget:
            return None
        return (
            f"needs {show_size(job.memory)} with {job.case.experts} experts, "
            f"and the budget is {show_size(self.budget)}; raise --moe-memory"
        )

    def _hold_like_rivals(self, case: Case, adapter: Adapter | None) -> Case:
        """All experts if every chosen kernel can hold them, else a number that no choice of kernels changes."""
        smallest = replace(case, tokens=1, draws=1)
        rivals = [(adapter, smallest), *self._pairs(replace(smallest, format=""), with_kernel=adapter is not None)]
        if all(need(*rival) <= self.budget for rival in rivals):
            return case
        per_expert = sum(rows * columns for rows, columns in OPS[case.op].matrix_shapes(case))
        return fit_experts(case, partial(ranking_need, weights_per_expert=per_expert), self.budget)

    def _pairs(self, case: Case, with_kernel: bool) -> Iterator[tuple[Adapter | None, Case]]:
        if not with_kernel:
            for name in [case.format] if case.format else self.formats or [DEFAULT_FORMATS.get(case.op, "int4")]:
                if self._expressible(case, name):
                    yield None, _in_format(case, name)
            return
        for adapter in self.adapters:
            if adapter.operation == case.op and case.features <= set(adapter.features):
                for name in adapter.formats:
                    if case.group in (0, get_format(name).group, *adapter.groups) and self._expressible(case, name):
                        yield adapter, _in_format(case, name)

    def _expressible(self, case: Case, name: str) -> bool:
        weight_format = get_format(name)
        regroups = not case.group or weight_format.group > 0
        chosen = case.format in ("", name) and name in (self.formats or FORMATS)
        return chosen and regroups and case.weights in (*weight_format.styles, *PATTERNS)


def _in_format(case: Case, name: str) -> Case:
    return replace(case, format=name, group=0 if case.group == get_format(name).group else case.group)
