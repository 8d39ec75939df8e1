"""Making the row that goes with a time."""

import shlex
from dataclasses import dataclass, replace
from typing import cast

from ..checkpoints.layer import real_layer
from ..machine import cache_capacity
from ..ops import operation_of
from ..ops.base import format_of
from ..ops.emulation import DTYPE_NAMES
from ..row import DeviceState, MachineState, Row, Workload
from ..verdict import Verdict
from ..worker.devices.base import Peak
from .trial import Trial


@dataclass(frozen=True)
class Peaks:
    bytes_per_second: float
    flops_per_second: float


def measure_peaks(trial: Trial) -> Peaks:
    """The pool measures each peak once, and must do so before the kernel is loaded."""

    def peak(kind: str) -> float:
        return trial.pool.peak(trial.job, trial.seat, cast(Peak, kind))

    if not operation_of(trial.case).computes:
        return Peaks(peak("copy"), 0)
    # Any kernel is free to widen its operands to float32.
    kinds = {"fp32", DTYPE_NAMES[format_of(trial.case).activation_dtype]}
    if trial.arithmetic.quantizes:
        kinds.add(str(trial.arithmetic.activations))
    return Peaks(peak("read"), max(map(peak, sorted(kinds))))


def make_row(
    trial: Trial, seconds: float, verdict: Verdict, peaks: Peaks, state: DeviceState, machine: MachineState
) -> Row:
    case, device, library, threads = trial.case, trial.job.device, trial.library, trial.spec.process.threads
    operation, batches = operation_of(case), trial.pool.inputs.batches(case)
    cost = operation.cost(case, batches)
    cold = case.cache == "cold" if device.is_card else cost.reach * case.plan.layers >= 2 * cache_capacity()
    workload = Workload(
        op=case.op,
        format=case.format,
        group=format_of(case).group,
        experts=case.experts,
        hidden=case.hidden,
        intermediate=case.intermediate,
        variations=case.variations,
        source=case.source.fingerprint if case.source else None,
        stands_for=[case.model.experts, case.model.top_k] if case.plan.stand_in else None,
        draws=case.plan.draws,
        seed=case.seed,
        threads=1 if device.is_card else threads.count,
        timer=device.timer,
        cache="cold" if cold else "warm",
        numa_nodes=list(threads.numa_nodes),
        launcher=shlex.join(trial.spec.process.launcher) or None,
        details=operation.details(case, batches),
    )
    compute_seconds = cost.flops / peaks.flops_per_second if cost.flops else 0
    row = Row(
        **vars(workload),
        **vars(state),
        **vars(MachineState() if device.is_card else machine),
        workload=workload.fingerprint(),
        case=trial.job.label,
        kernel=trial.spec.title,
        kernel_version=library.version,
        torch_version=library.torch_version,
        isa="+".join(sorted(trial.isas)),
        arithmetic=str(trial.arithmetic),
        baseline=trial.spec.adapter.baseline == case.format,
        model=str(case.model),
        model_experts=case.model.experts,
        layers=case.plan.layers,
        interop_threads=threads.interop,
        device=library.card.name if library.card else None,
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
        weights_from=real_layer(case.source).treatment(format_of(case)) if case.source else None,
        quantization_error=verdict.quantization_error,
        total_error=verdict.total_error,
        roofline_share=max(cost.bytes / peaks.bytes_per_second, compute_seconds) / seconds,
    )
    return replace(row, details=row.details | operation.results(row))
