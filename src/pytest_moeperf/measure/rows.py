"""Making the row that goes with a time."""

import shlex
from dataclasses import dataclass, replace
from typing import cast

from ..checkpoints.layer import real_layer
from ..core.machine import cache_capacity
from ..core.row import DeviceState, MachineState, Row, Workload
from ..ops import operation_of
from ..ops.base import format_of, formats_of
from ..ops.rounding import DTYPE_NAMES
from ..worker.devices.base import Peak
from .checks import Check
from .job import Job
from .pool import WorkerPool


@dataclass(frozen=True)
class Peaks:
    bytes_per_second: float
    flops_per_second: float


def measure_peaks(job: Job, pool: WorkerPool) -> Peaks:
    """The pool measures each peak once, and must do so before the kernel is loaded."""
    if not operation_of(job.case).computes:
        return Peaks(pool.peak(job, "copy"), 0)
    # Any kernel is free to widen its operands to float32.
    kinds = {"fp32", DTYPE_NAMES[format_of(job.case).activation_dtype]}
    if (arithmetic := pool.arithmetic(job)).quantizes:
        # torch has no plain matmul for the block-scaled types. That of fp8 is the nearest.
        kinds.add("int8" if arithmetic.activations == "int8" else "fp8")
    return Peaks(pool.peak(job, "read"), max(pool.peak(job, cast(Peak, kind)) for kind in sorted(kinds)))


def make_row(
    check: Check, pool: WorkerPool, seconds: float, peaks: Peaks, state: DeviceState, machine: MachineState
) -> Row:
    job, verdict, library = check.job, check.verdicts[0], pool.usable_library(check.job)
    case, device, threads = job.case, job.device, job.spec.process.threads
    operation, batches = operation_of(case), pool.inputs.batches(case)
    cost = operation.cost(case, batches)
    cold = case.cache == "cold" if device.is_gpu else cost.reach * case.plan.layers >= 2 * cache_capacity()
    workload = Workload(
        op=case.op,
        format=case.format,
        group=format_of(case).group,
        experts=case.experts,
        hidden=case.hidden,
        intermediate=case.intermediate,
        variations=[*case.variations, "own_inputs"] if job.has_other_inputs else case.variations,
        source=case.source.fingerprint if case.source else None,
        stands_for=[case.model.experts, case.model.top_k] if case.plan.stand_in else None,
        draws=case.plan.draws,
        seed=case.seed,
        threads=1 if device.is_gpu else threads.count,
        timer=device.timer,
        cache="cold" if cold else "warm",
        numa_nodes=list(threads.numa_nodes),
        launcher=shlex.join(job.spec.process.launcher) or None,
        details=operation.details(case, batches),
    )
    compute_seconds = cost.flops / peaks.flops_per_second if cost.flops else 0
    row = Row(
        **vars(workload),
        **vars(state),
        **vars(MachineState() if device.is_gpu else machine),
        workload=workload.fingerprint(),
        case=job.label,
        table=job.table,
        kernel=job.spec.title,
        kernel_version=library.version,
        torch_version=library.torch_version,
        isa="+".join(sorted(check.isas)),
        arithmetic=str(pool.arithmetic(job)),
        declared=pool.arithmetic(job),
        baseline=job.spec.adapter.baseline == case.format,
        model=str(case.model),
        model_title=case.model.title,
        model_experts=case.model.experts,
        layers=case.plan.layers,
        interop_threads=threads.interop,
        device=library.gpu.name if library.gpu else None,
        environment=dict(job.spec.process.library_environment) or None,
        seconds=seconds,
        scale=case.plan.scale,
        layer_seconds=seconds * case.plan.scale,
        bytes=round(cost.bytes),
        flops=round(cost.flops),
        peak_gb_per_s=peaks.bytes_per_second / 1e9,
        peak_tflops=peaks.flops_per_second / 1e12,
        gb_per_s=cost.bytes / seconds / 1e9,
        tflops=cost.flops / seconds / 1e12,
        rel_error=verdict.rel_error,
        weights_from=real_layer(case.source).treatment(*formats_of(case)) if case.source else None,
        quantization_error=verdict.quantization_error,
        total_error=verdict.total_error,
        roofline_share=max(cost.bytes / peaks.bytes_per_second, compute_seconds) / seconds,
    )
    return replace(row, details=row.details | operation.results(row))
