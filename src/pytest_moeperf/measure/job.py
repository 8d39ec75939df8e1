"""A job is a case together with the kernel that is to run it."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from ..core.hardware import Needs, gpu_is_exclusive
from ..core.machine import Machine, this_machine
from ..core.memory import PROCESSES, SERVER, WORKER, Memory
from ..emulation.ptx.choice import obstacle_on, with_emulator_hint
from ..kernels.base import FEATURES, Kernel
from ..kernels.spec import KernelSpec
from ..ops import Case, operation_of
from ..worker.devices import device_for
from ..worker.devices.base import Device
from ..worker.devices.emulated import EmulatedCuda

# The driver and the allocator's gaps take the rest.
USABLE_GPU_SHARE = 0.9


class _NoKernel(Kernel):
    name, formats, features = "", (), FEATURES

    @classmethod
    def memory(cls, case: Case, weight_bytes: int) -> Memory:
        return Memory(keeps_source=False)


NO_KERNEL = KernelSpec(_NoKernel)
"""For a test that brings its own function."""


@dataclass(frozen=True)
class Job:
    case: Case
    spec: KernelSpec
    replica: int = field(default=0, compare=False)
    """Interleaved jobs need workers of their own, even if they have the same library."""
    own_batch: Any = field(default=None, compare=False)
    """For a test's function, the batch that it reads."""
    has_other_inputs: bool = field(default=False, compare=False)
    """Its test has replaced the case's weights or batch."""
    config: int | None = field(default=None, compare=False)
    """On the emulator, the number of the one autotune config to run. Otherwise each is checked."""

    @property
    def label(self) -> str:
        return self.case.label(self.spec.title)

    @property
    def table(self) -> str:
        """Jobs with the same value do the same work, and so may be ranked."""
        case = self.case
        parts = [
            case.op,
            self.device.name if self.device.is_gpu else "",
            "" if operation_of(case).computes else case.format,
            str(case.model),
            f"{case.experts}of{case.model.experts}" if case.resident_experts else "",
            f"x{case.scale}" if case.scale > 1 else "",
            case.size_label,
            *case.variations,
            *(f"threads{count}" for name, count in self.spec.setting if name == "threads"),
        ]
        return "-".join(filter(None, parts))

    def planned(self, **changes: int) -> "Job":
        return replace(self, case=self.case.planned(**changes))

    @property
    def needs(self) -> Needs | None:
        return self.spec.adapter.hardware_for(self.case)

    def obstacle(self, needs: Needs) -> str | None:
        """Why this machine cannot meet these needs, not even with the job's emulator."""
        if self.spec.process.named_card and needs.marker != "amx":
            return obstacle_on(self.spec.process.named_card, needs)
        # A launcher may be an emulator of AMX too, which only its worker can tell.
        reason = needs.obstacle(self.spec.process.emulated or ("amx" if self.spec.process.launcher else ""))
        return with_emulator_hint(reason, needs) if needs == self.needs else reason

    @property
    def device(self) -> type[Device]:
        return EmulatedCuda if self.spec.emulated_card else device_for(self.needs or self.spec.adapter.hardware)

    @property
    def is_for_a_gpu(self) -> bool:
        """On a real one or on the emulator."""
        return device_for(self.needs or self.spec.adapter.hardware).is_gpu

    @property
    def is_counted(self) -> bool:
        return self.spec.process.is_counted

    @property
    def takes_the_gpu(self) -> bool:
        """No other worker can use the GPU meanwhile."""
        return self.device.is_gpu and gpu_is_exclusive()

    @property
    def weight_bytes(self) -> int:
        return self.case.experts * operation_of(self.case).expert_bytes(self.case)

    @property
    def kernel_memory(self) -> Memory:
        return self.spec.adapter.memory(self.case, self.weight_bytes)

    @property
    def memory(self) -> int:
        """The peak bytes of the host's memory, over all processes."""
        case, operation, weights = self.case, operation_of(self.case), self.weight_bytes
        if self.device.is_gpu:
            return Memory(scratch=self.device.overhead).total(weights, 1) + operation.working_bytes(case)
        kernel = self.kernel_memory
        other_layers = (weights + kernel.copy) * (case.neighbour + case.reloaded + (case.fence != "none"))
        batches = operation.working_bytes(case) + operation.buffer_bytes(case)
        return kernel.total(weights, max(case.layers, 1)) + other_layers + batches

    @property
    def gpu_memory(self) -> int:
        case, kernel = self.case, self.kernel_memory
        layers = max(kernel.copy, self.weight_bytes) * (case.layers + case.neighbour)
        return self.device.overhead + layers + kernel.scratch + operation_of(case).buffer_bytes(case)


def fit_together(jobs: Sequence[Job], budget: int) -> bool:
    on_gpu = [job for job in jobs if job.device.is_gpu]
    if any(job.takes_the_gpu for job in on_gpu):
        return False
    if on_gpu and sum(job.gpu_memory for job in on_gpu) > usable_gpu_memory(this_machine()):
        return False
    return memory_together(jobs) <= budget


def usable_gpu_memory(machine: Machine) -> float:
    """Without a GPU there is no limit, since its jobs are skipped for that reason and not for their size."""
    return USABLE_GPU_SHARE * machine.gpu_memory or math.inf


def memory_together(jobs: Sequence[Job]) -> int:
    """The host's memory for jobs that are loaded at once. They share equal weights, and load one at a time."""
    inputs = [job.weight_bytes + operation_of(job.case).working_bytes(job.case) for job in jobs]
    shared = dict(zip((job.case.weights_key for job in jobs), inputs, strict=True))
    scratch = [0 if job.device.is_gpu else job.kernel_memory.scratch for job in jobs]
    kept = sum(job.memory - PROCESSES for job in jobs) - sum(inputs) - sum(scratch)
    processes = PROCESSES + WORKER * (len(jobs) - 1) + SERVER * (len({job.spec.process for job in jobs}) - 1)
    return processes + sum(shared.values()) + kept + max(scratch)
