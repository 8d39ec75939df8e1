"""Showing that the timed calls did the work."""

import statistics
from dataclasses import replace

from ..core.errors import KernelFailure
from ..core.row import Row
from ..core.units import show_time
from ..ops import operation_of
from ..ops.base import Reference
from ..ops.verdict import Verdict
from ..worker.guards import checksum
from ..worker.host import Host
from ..worker.sampler import AuditPlan, Findings
from .checks import patience_with
from .job import Job
from .own_threads import own_threads
from .pool import WorkerPool

# `bind` may make a few calls to warm up, and may take this long to repack the inputs, at this rate.
WARMING_CALLS, REPACKING_SECONDS, REPACKING_BYTES_PER_SECOND = 4, 0.002, 1e8
# This share of the matmuls is too large to be preparation.
REAL_WORK = 0.1
ADVICE = (
    "  Each timed call gets new inputs in the same buffers. This kernel was correct before the timing, so it skips "
    "work, keeps something from an earlier call or from `bind`, or goes wrong now and then."
)


class Audit:
    """The job's calls must be bound. Making one finds out which inputs they read."""

    def __init__(self, job: Job, pool: WorkerPool) -> None:
        self._job, self._pool, self._operation = job, pool, operation_of(job.case)
        self._dependence = dependence = pool.worker(job).call_within(patience_with(job), Host.dependence)
        if job.own_batch:
            # A function has no `bind`, so whatever it does not follow was prepared by the test.
            self._left_out = dependence.inert + dependence.bound
            self._plan = AuditPlan(tuple(dependence.followed), rebinds=False)
        else:
            rebinds = self._operation.operand in dependence.bound or bool(dependence.inert)
            varied = dependence.followed + (dependence.bound + dependence.inert if rebinds else [])
            self._left_out, self._plan = dependence.bound, AuditPlan(tuple(sorted(varied)), rebinds)
        self._bind_seconds = dependence.bind_seconds
        self._checksums: dict[int, int] = {}

    @property
    def reference(self) -> Reference:
        """For the case's own batches and then for the secret ones."""
        return self._pool.inputs.reference(self._job.case, self._plan.varied)

    def see(self, draw: int, output: object) -> None:
        """An operation that only moves bytes must later write just what it wrote when it was checked."""
        if not self._operation.computes:
            self._checksums[draw] = checksum(output)

    def begin(self) -> None:
        case, inputs = self._job.case, self._pool.inputs
        needed = self._operation.cost(case, inputs.batches(case)[:1]).flops
        if self._dependence.bind_flops > REAL_WORK * needed and self._dependence.call_flops < (1 - REAL_WORK) * needed:
            raise self._works_in_bind(f"it makes {min(self._dependence.bind_flops / needed, 1):.0%} of the matmuls")
        self._pool.worker(self._job).call(Host.begin_audit, self._plan, inputs.secrets(case, self._plan.varied))

    def finish(self, least: int, seed: int) -> None:
        """Judge the audited calls, of which there will be at least `least`."""
        case, worker = self._job.case, self._pool.worker(self._job)
        findings = worker.call(Host.finish_audit, least, case.cache == "cold", seed)
        self._bind_seconds = findings.bind_seconds or self._bind_seconds
        try:
            with own_threads(case):
                self._judge(findings)
        except KernelFailure as failure:
            raise KernelFailure(f"{failure}\n{ADVICE}", failure.kind) from None
        worker.call(Host.check_weights)

    def signed(self, row: Row) -> Row:
        """The row with what its time leaves out. It fails if the time cannot be that of the whole work."""
        if self._left_out:
            seconds = None if self._job.own_batch else statistics.median(self._bind_seconds)
            row = replace(row, left_out=self._left_out, bind_seconds=seconds)
        unproven = self._operation.operand in self._left_out
        if unproven and self._bind_is_too_slow(row):
            times = f"it takes {show_time(row.bind_seconds or 0)}, and the call {show_time(row.seconds)}"
            raise self._works_in_bind(times)
        if reason := row.why_impossible(unproven):
            raise KernelFailure(f"a time of {show_time(row.seconds)} is impossible: {reason}")
        return row

    def _judge(self, findings: Findings) -> None:
        if not self._operation.computes:
            wrong = [draw for draw, checksums in findings.checksums.items() if checksums != {self._checksums[draw]}]
            Verdict([f"call {draw} wrote other bytes than when it was checked" for draw in wrong[:1]]).enforce(None)
            return
        # The rotation starts with the first batch, so the audited ones have no gaps between them.
        by_draw = [findings.outputs[draw] for draw in range(len(findings.outputs))]
        first_secret = len(self._pool.inputs.batches(self._job.case)) if self._plan.varied else 0
        arithmetic = self._pool.arithmetic(self._job)
        for which in range(max(map(len, by_draw))):
            outputs = [kept[min(which, len(kept) - 1)] for kept in by_draw]
            self.reference.judge(outputs, arithmetic, first_secret).enforce(arithmetic)

    def _bind_is_too_slow(self, row: Row) -> bool:
        """This catches the work that torch's profiler cannot see. On a GPU, `bind` may take long to record a graph."""
        operand = getattr(self._pool.inputs.batches(self._job.case)[0], self._operation.operand)
        repacking, seconds = REPACKING_SECONDS + operand.nbytes / REPACKING_BYTES_PER_SECOND, row.bind_seconds or 0
        beyond_repacking = seconds > repacking + WARMING_CALLS * row.seconds and not self._job.device.is_gpu
        return beyond_repacking or (seconds > WARMING_CALLS * row.seconds and row.roofline_share > 1)

    def _works_in_bind(self, evidence: str) -> KernelFailure:
        return KernelFailure(
            f"the kernel's work is done in bind(), which is not timed: {evidence}\n"
            f"  Do the work in the call that bind() returns. That call does not read batch.{self._operation.operand}."
        )
