"""Timing a checked kernel, and the facts that go with the time."""

import math
import statistics
import sys
from dataclasses import dataclass, replace
from typing import Any

from ..cases.case import Case, digest
from ..history.runs import SCHEMA
from ..machine import last_level_cache
from ..ops import OPS
from ..ops.base import format_of
from ..ops.emulation import DTYPE_NAMES
from ..verdict import Verdict
from .gpu_state import GpuState
from .trial import Trial

# The worker reports back this often, so that a hang is noticed and progress can be shown.
BLOCK_SECONDS = 0.25
# After timing, this many calls are checked, or as many as take this long.
RECHECKS, RECHECK_SECONDS = 12, 0.1


@dataclass(frozen=True)
class Limits:
    """pytest-benchmark's options of the same names."""

    max_time: float
    min_rounds: int
    precision: float | None = None
    confidence: float = 0.99
    warmup_iterations: int = 0
    disable_gc: bool = False


@dataclass(frozen=True)
class Timing:
    case: Case
    samples: list[float]
    facts: dict[str, Any]

    @property
    def median(self) -> float:
        return statistics.median(self.samples)


def measure(trial: Trial, limits: Limits) -> Timing:
    peaks = measure_peaks(trial)
    verdict = trial.check()
    trial.lab.settle()
    with trial.blamed("while being timed, "):
        # One call wakes the kernel's threads.
        _sample(trial, replace(limits, precision=None), max(limits.warmup_iterations, 1))
        gpu = GpuState(card.uuid) if (card := trial.library.gpu) else None
        samples = _sample(trial, limits, sys.maxsize, gpu)
    device = {"launches_hidden": trial.worker.ask("hides_launches"), **gpu.facts()} if gpu else {}
    median = statistics.median(samples)
    trial.check_again(min(math.ceil(RECHECK_SECONDS / max(median, 1e-9)), RECHECKS))
    return Timing(trial.case, samples, describe(trial, median, verdict, peaks) | device)


def _sample(trial: Trial, limits: Limits, most: int, gpu: GpuState | None = None) -> list[float]:
    samples: list[float] = []
    spent = 0.0
    while len(samples) < most and (len(samples) < max(limits.min_rounds, 1) or not _enough(samples, spent, limits)):
        trial.lab.progress(f"timing, {len(samples)} rounds so far")
        if spent < limits.max_time:
            seconds, count = min(BLOCK_SECONDS, limits.max_time - spent), most - len(samples)
        else:
            seconds, count = BLOCK_SECONDS, max(min(limits.min_rounds, most) - len(samples), 1)
        block, elapsed = trial.worker.ask(
            "sample", seconds, min(count, 1 << 30), limits.disable_gc, trial.case.cache == "cold"
        )
        if gpu:
            gpu.read()
        samples += block
        spent += elapsed
    return samples


def _enough(samples: list[float], spent: float, limits: Limits) -> bool:
    if spent >= limits.max_time:
        return True
    if not limits.precision or len(samples) < 2:
        return False
    quantile = statistics.NormalDist().inv_cdf(0.5 + limits.confidence / 2)
    return quantile * statistics.stdev(samples) / math.sqrt(len(samples)) <= limits.precision * statistics.fmean(
        samples
    )


def measure_peaks(trial: Trial) -> tuple[float, float]:
    """Bytes and operations per second. Measured before the kernel is loaded, and once per run."""
    if trial.case.op == "export":
        return trial.lab.peak(trial.adapter, "copy"), 0
    dtype = DTYPE_NAMES[format_of(trial.case).activation_dtype]
    # Any kernel is free to widen its operands to float32.
    kinds = {"fp32", dtype, *(["int8"] if trial.arithmetic.activations == "int8" else [])}
    return trial.lab.peak(trial.adapter, "read"), max(trial.lab.peak(trial.adapter, kind) for kind in sorted(kinds))


def describe(trial: Trial, median: float, verdict: Verdict, peaks: tuple[float, float]) -> dict[str, Any]:
    case, threads, operation = trial.case, trial.lab.options.threads, OPS[trial.case.op]
    batches = trial.lab.stocks.inputs(case)[0]
    cost, on_gpu = operation.cost(case, batches), trial.library.gpu is not None
    cold = case.cache == "cold" if on_gpu else cost.reach * case.layers >= 2 * last_level_cache()
    peak_bytes, peak_flops = peaks
    # history.runs.WORKLOAD_FIELDS names these.
    workload = {
        "op": case.op,
        "format": case.format,
        "group": format_of(case).group,
        "experts": case.experts,
        "hidden": case.hidden,
        "intermediate": case.intermediate,
        **operation.facts(case, batches),
        "variations": case.variations,
        **({"source": case.source.fingerprint} if case.source else {}),
        "draws": case.draws,
        "seed": case.seed,
        "threads": 1 if on_gpu else threads.count,
        "timer": "cuda_events" if on_gpu else "host",
        "cache": "cold" if cold else "warm",
    }
    return {
        "schema": SCHEMA,
        "case": case.label(trial.adapter.name),
        "kernel": trial.adapter.name,
        "kernel_version": trial.library.version,
        "torch_version": trial.library.torch_version,
        "isa": "+".join(sorted(trial.isas)),
        "arithmetic": str(trial.arithmetic),
        "baseline": trial.adapter.baseline == case.format,
        "model": str(case.model),
        "model_experts": case.model.experts,
        **workload,
        "workload": f"{digest(sorted(workload.items())):016x}"[:12],
        "layers": case.layers,
        "interop_threads": threads.interop,
        "numa_nodes": list(threads.numa_nodes),
        "bytes": round(cost.bytes),
        "flops": round(cost.flops),
        "gb_per_s": cost.bytes / median / 1e9,
        "tflops": cost.flops / median / 1e12,
        "peak_gb_per_s": peak_bytes / 1e9,
        "peak_tflops": peak_flops / 1e12,
        "roofline_share": max(cost.bytes / peak_bytes, cost.flops / peak_flops if cost.flops else 0) / median,
        "rel_error": verdict.rel_error,
        **verdict.format_errors,
        **({"device": trial.library.gpu.name} if trial.library.gpu else {}),
        **_scaled_time(workload, median),
    }


def _scaled_time(workload: dict[str, Any], median: float) -> dict[str, float]:
    """The time for exactly the expected rows. It misleads where weights dominate, so nothing compares on it."""
    if not workload.get("valid_rows"):
        return {}
    return {"scaled_seconds": median * workload["tokens"] * workload["experts"] / workload["valid_rows"]}


def ranking_group(case: Case, on_gpu: bool) -> str:
    """Rows in one group did the same work, and may be ranked."""
    held = f"{case.held}of{case.model.experts}" if case.held else ""
    # A product is the same work in any format, but export moves the format itself.
    weight_format = case.format if case.op == "export" else ""
    parts = [case.op, "cuda" if on_gpu else "", weight_format, str(case.model), held, case.size_label, *case.variations]
    return "-".join(part for part in parts if part)
