"""Showing that the timed calls did the work. docs/benchmarks.md describes the method."""

import statistics
from dataclasses import replace

from ..errors import KernelFailure
from ..ops import operation_of
from ..row import Row
from ..units import show_time
from ..verdict import Verdict
from ..worker.guards import checksum
from ..worker.host import Host
from ..worker.sampler import AuditPlan, Findings
from .own_threads import own_threads
from .trial import Trial

# A time is impossible if it beats the measured peaks by these factors. The peaks are torch's, on a machine that may
# have been busy, and a kernel may use narrower numbers than torch can.
IMPOSSIBLE_READING, IMPOSSIBLE_COMPUTING = 8, 16
# `bind` may make a few calls to warm up, and may take this long to repack the inputs, at this rate.
WARMING_CALLS, REPACKING_SECONDS, REPACKING_BYTES_PER_SECOND = 4, 0.002, 1e8
# This share of the products is too large to be preparation.
REAL_WORK = 0.1
ADVICE = (
    "  Each timed call gets new inputs in the same buffers. This kernel was right before the timing, so it skips work, "
    "keeps something from an earlier call or from `bind`, or goes wrong now and then."
)


class Audit:
    """Making one binds the kernel, and finds out which inputs its call reads."""

    def __init__(self, trial: Trial) -> None:
        self._trial, self._operation = trial, operation_of(trial.case)
        trial.bind()
        with trial.blamed():
            self._found = found = trial.worker.call_within(trial.patience, Host.dependence)
        if trial.own_batch:
            # A function has no `bind`, so whatever it does not follow was prepared by the test.
            self._left_out, self._plan = found.inert + found.bound, AuditPlan(tuple(found.followed), rebinds=False)
        else:
            rebinds = self._operation.operand in found.bound or bool(found.inert)
            varied = found.followed + (found.bound + found.inert if rebinds else [])
            self._left_out, self._plan = found.bound, AuditPlan(tuple(sorted(varied)), rebinds)
        self._bind_seconds = found.bind_seconds
        self._checksums: dict[int, int] = {}

    def check(self) -> Verdict:
        """Judge every call of the rotation on the case's own batches, and get ready to time them."""
        trial = self._trial
        batches, reference = (
            trial.pool.inputs.batches(trial.case),
            trial.pool.inputs.reference(trial.case, self._plan.varied),
        )
        verdict = trial.check_against(batches, reference, None if self._operation.computes else self._remember)
        needed = self._operation.cost(trial.case, batches[:1]).flops
        if self._found.bind_flops > REAL_WORK * needed and self._found.call_flops < (1 - REAL_WORK) * needed:
            with trial.blamed():
                raise self._works_in_bind(f"it makes {min(self._found.bind_flops / needed, 1):.0%} of the products")
        self.begin()
        return verdict

    def begin(self) -> None:
        """The calls must be bound."""
        trial = self._trial
        with trial.blamed():
            trial.worker.call(Host.begin_audit, self._plan, trial.pool.inputs.secrets(trial.case, self._plan.varied))

    def finish(self, least: int, seed: int) -> None:
        """Judge the audited calls, of which there will be at least `least`."""
        trial = self._trial
        with trial.blamed("while being timed, "), own_threads(trial.case):
            findings = trial.worker.call(Host.finish_audit, least, trial.case.cache == "cold", seed)
            self._bind_seconds = findings.bind_seconds or self._bind_seconds
            try:
                self._judge(findings)
            except KernelFailure as failure:
                raise KernelFailure(f"{failure}\n{ADVICE}") from None
            trial.worker.call(Host.check_weights)

    def signed(self, row: Row) -> Row:
        """The row with what its time leaves out. It fails if the time cannot be that of the whole work."""
        if self._left_out:
            seconds = None if self._trial.own_batch else statistics.median(self._bind_seconds)
            row = replace(row, left_out=self._left_out, bind_seconds=seconds)
        unproven = self._operation.operand in self._left_out
        with self._trial.blamed():
            if unproven and self._bind_is_too_slow(row):
                times = f"it takes {show_time(row.bind_seconds or 0)}, and the call {show_time(row.seconds)}"
                raise self._works_in_bind(times)
            if reason := why_impossible(row, unproven):
                raise KernelFailure(f"a time of {show_time(row.seconds)} is impossible: {reason}")
        return row

    def _remember(self, draw: int, output: object) -> None:
        self._checksums[draw] = checksum(output)

    def _judge(self, findings: Findings) -> None:
        trial = self._trial
        if not self._operation.computes:
            wrong = [draw for draw, found in findings.checksums.items() if found != {self._checksums[draw]}]
            trial.accept(Verdict([f"call {draw} wrote other bytes than when it was checked" for draw in wrong[:1]]))
            return
        reference = trial.pool.inputs.reference(trial.case, self._plan.varied)
        # The rotation starts with the first batch, so the audited ones have no gaps between them.
        by_draw = [findings.outputs[draw] for draw in range(len(findings.outputs))]
        first_secret = len(trial.pool.inputs.batches(trial.case))
        for which in range(max(map(len, by_draw))):
            outputs = [kept[min(which, len(kept) - 1)] for kept in by_draw]
            trial.accept(reference.judge(outputs, trial.arithmetic, first_secret if self._plan.varied else 0))

    def _bind_is_too_slow(self, row: Row) -> bool:
        """This catches the work that torch's profiler cannot see. On a card, `bind` may take long to record a graph."""
        operand = getattr(self._trial.pool.inputs.batches(self._trial.case)[0], self._operation.operand)
        repacking, seconds = REPACKING_SECONDS + operand.nbytes / REPACKING_BYTES_PER_SECOND, row.bind_seconds or 0
        beyond_repacking = seconds > repacking + WARMING_CALLS * row.seconds and not self._trial.job.device.is_card
        return beyond_repacking or (seconds > WARMING_CALLS * row.seconds and row.roofline_share > 1)

    def _works_in_bind(self, evidence: str) -> KernelFailure:
        return KernelFailure(
            f"the kernel's work is done in bind(), which is not timed: {evidence}\n"
            f"  Do the work in the call that bind() returns. That call does not read batch.{self._operation.operand}."
        )


def why_impossible(row: Row, unproven: bool) -> str | None:
    """Weights in the cache come faster than the peak, but that is no excuse for a call that is `unproven`."""
    # A library may use more threads than it was given, and than the peaks were measured with.
    cores = 1 if row.device else max((row.cores_wanted or 0) / row.threads, 1)
    if (row.cache == "cold" or unproven) and row.gb_per_s > IMPOSSIBLE_READING * cores * row.peak_gb_per_s:
        return f"it means moving {row.gb_per_s:.3g} GB/s, and this machine's peak is {row.peak_gb_per_s:.3g}"
    if row.tflops > IMPOSSIBLE_COMPUTING * cores * row.peak_tflops:
        return f"it means {row.tflops:.3g} TFLOP/s, and this machine's peak is {row.peak_tflops:.3g}"
    return None
