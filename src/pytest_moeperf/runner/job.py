"""A job is a case together with the kernel that is to run it."""

from collections.abc import Sequence
from dataclasses import dataclass

from ..hardware import Needs, gpu_is_exclusive
from ..kernels.spec import KernelSpec
from ..memory import PROCESSES, SERVER, WORKER, Memory
from ..ops import Case, operation_of
from ..worker.devices import device_for
from ..worker.devices.base import Device


@dataclass(frozen=True)
class Job:
    case: Case
    spec: KernelSpec | None
    """This is None for a test that brings its own function."""

    @property
    def label(self) -> str:
        return self.case.label(self.spec.title if self.spec else "")

    @property
    def needs(self) -> Needs | None:
        return self.spec.adapter.hardware_for(self.case) if self.spec else None

    @property
    def may_be_given_tiles(self) -> bool:
        """A launcher may be an emulator too, which only its worker can tell."""
        return bool(self.spec and (self.spec.process.emulated or self.spec.process.launcher))

    @property
    def device(self) -> type[Device]:
        return device_for(self.needs or self.spec.adapter.hardware if self.spec else None)

    @property
    def takes_the_card(self) -> bool:
        """No other worker can use the card meanwhile."""
        return self.device.is_card and gpu_is_exclusive()

    @property
    def weight_bytes(self) -> int:
        return self.case.experts * operation_of(self.case).expert_bytes(self.case)

    @property
    def kernel_memory(self) -> Memory:
        return self.spec.adapter.memory(self.case, self.weight_bytes) if self.spec else Memory(keeps_source=False)

    @property
    def memory(self) -> int:
        """The peak bytes of the host's memory, over all processes."""
        case, operation, weights = self.case, operation_of(self.case), self.weight_bytes
        if self.device.is_card:
            return Memory(scratch=self.device.overhead).total(weights, 1) + operation.working_bytes(case)
        kernel = self.kernel_memory
        other_layers = (weights + kernel.copy) * (case.neighbour + case.reloaded)
        batches = operation.working_bytes(case) + operation.buffer_bytes(case)
        return kernel.total(weights, max(case.plan.layers, 1)) + other_layers + batches

    @property
    def card_memory(self) -> int:
        case, kernel = self.case, self.kernel_memory
        layers = max(kernel.copy, self.weight_bytes) * (case.plan.layers + case.neighbour)
        return self.device.overhead + layers + kernel.scratch + operation_of(case).buffer_bytes(case)


def fitting_together(jobs: Sequence[Job], budget: int) -> int:
    """How many of the jobs, from the first, can be loaded at once. They share equal weights, and load one at a time."""
    weights: dict[object, int] = {}
    kept = scratch = 0
    for count, job in enumerate(jobs):
        # Kernels that share a card are held to the budget there too.
        if job.device.is_card and sum(each.card_memory for each in jobs[: count + 1]) > budget:
            return count
        if count and job.takes_the_card:
            return count
        assert job.spec is not None
        weights[job.case.weights_key] = job.weight_bytes + operation_of(job.case).working_bytes(job.case)
        own_scratch = 0 if job.device.is_card else job.kernel_memory.scratch
        kept += job.memory - PROCESSES - weights[job.case.weights_key] - own_scratch + WORKER
        scratch = max(scratch, own_scratch)
        servers = SERVER * (len({each.spec.process for each in jobs[: count + 1] if each.spec}) - 1)
        if PROCESSES + sum(weights.values()) + kept + scratch + servers - WORKER > budget:
            return count
    return len(jobs)


def ranking_group(job: Job) -> str:
    """Jobs in one group do the same work, and may be ranked."""
    case = job.case
    parts = [
        case.op,
        job.device.name if job.device.is_card else "",
        "" if operation_of(case).computes else case.format,
        str(case.model),
        f"{case.experts}of{case.model.experts}" if case.plan.resident_experts else "",
        f"x{case.plan.scale}" if case.plan.scale > 1 else "",
        case.size_label,
        *case.variations,
        *(f"threads{count}" for name, count in (job.spec.setting if job.spec else ()) if name == "threads"),
    ]
    return "-".join(filter(None, parts))
