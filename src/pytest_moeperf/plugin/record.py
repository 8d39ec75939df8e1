"""What one test found. It travels with the test's report, which is how it reaches xdist's controller."""

from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from typing import TYPE_CHECKING, Literal

import msgspec
import pytest

from ..core.counts import Counted
from ..core.outcome import Ground, Outcome
from ..core.row import L1Errors, Row
from ..core.source_lines import SourceLines, merged
from ..core.text import first_few
from ..emulation.ptx.cards import Card
from ..emulation.ptx.configs import Launches
from ..emulation.ptx.gpu import Tuning
from ..runs.compared import Compared
from .items import RECORD

if TYPE_CHECKING:
    # A project that uses only the hardware markers gets here too, and must not pay for torch.
    from ..measure.checks import Check
    from ..measure.job import Job
    from ..measure.pool import WorkerPool


class Shape(msgspec.Struct, array_like=True):
    """Those facts of a case on which a fault tends to depend."""

    format: str
    experts: int
    top_k: int
    hidden: int
    intermediate: int
    tokens: int
    variations: list[str]
    threads: int = 1
    busiest: int = 0
    """The most rows that one expert got in a call."""


class Reduction(msgspec.Struct, array_like=True):
    """A check that had fewer experts than its model."""

    model: str
    model_experts: int
    experts: int


class ListedFault(msgspec.Struct, array_like=True, frozen=True):
    """An entry in a list of known faults."""

    description: str
    file: str | None = None
    """The user's file that has it. The built-in list has none."""


class GpuWork(msgspec.Struct, array_like=True):
    """What an emulated GPU did for a test's checks, or for one run of the test itself."""

    gpu: str
    launches: int
    tunings: list[Tuning]
    lines: list[SourceLines]

    @classmethod
    def of(cls, card: Card, launches: Launches, lines: Iterable[SourceLines]) -> "GpuWork":
        return cls(card.name, launches.count, launches.tunings, list(lines))


class Record(msgspec.Struct, omit_defaults=True):
    outcome: Literal["passed", "failed", "skipped", "xfailed"] = "passed"
    hardware: list[str] = []
    kernel: str = ""
    op: str = ""
    format: str = ""
    skip: str | None = None
    ground: Ground | None = None
    """What kind of reason the skip had."""
    failure: Outcome | None = None
    """What a failed test shows: WRONG, STOPPED, BROKEN, or FIXED if a known fault did not show."""
    build: str | None = None
    """The library's instruction set. It is known once the test has reached its kernel."""
    isas: list[str] = []
    emulated: str = ""
    tiles: dict[str, int] = {}
    """The emulated tile instructions of its calls, by kind."""
    gpu_work: list[GpuWork] = []
    arithmetics: list[str] = []
    rel_error: float | None = None
    share_of_limit: float = 0
    quantization_error: float | None = None
    pattern: tuple[str, str, L1Errors] | None = None
    """The model, the pattern of its weights, and the errors on them."""
    wrong: str | None = None
    cause: str | None = None
    shape: Shape | None = None
    """For a test that judged its own case and no other."""
    reductions: list[Reduction] = []
    faults: list[ListedFault] = []
    """The known faults that this case meets."""
    faults_are_gone: bool = False
    """They were sure to show, and the kernel was correct on the whole case."""
    timed: bool = False
    refused_timing: bool = False
    """It passed its check, and was skipped or failed because it could not be timed."""
    row: Row | None = None
    counted: Counted | None = None
    checked_for_regression: bool = False
    compared: Compared | None = None
    unmatched: str | None = None

    @property
    def unsupported(self) -> bool:
        """The skip is the case's doing, and says nothing about the machine."""
        return self.ground in (Ground.UNSUPPORTED, Ground.POINTLESS, Ground.TOO_LARGE)

    @property
    def could_not_run(self) -> bool:
        return self.ground is not None and self.ground.leaves_unchecked

    @property
    def was_judged(self) -> bool:
        """If it failed, that is no fault of the machine or of the test itself."""
        return self.failure not in (Outcome.STOPPED, Outcome.BROKEN)

    @property
    def idle(self) -> bool:
        """The test took a kernel, and passed without ever calling it."""
        return bool(self.kernel) and self.outcome == "passed" and not self.isas


def record_of(item: pytest.Item) -> Record:
    record: Record = item.stash.setdefault(RECORD, Record())
    return record


def note_checks(record: Record, job: "Job", checks: Sequence["Check"], pool: "WorkerPool") -> None:
    """Sum up what the test's calls showed."""
    record.build, record.emulated = pool.usable_library(job).build, pool.emulated(job)
    record.isas = sorted({isa for check in checks for isa in check.isas})
    record.tiles = dict(sum((Counter(dict(check.tiles)) for check in checks), Counter[str]()))
    if job.spec.emulated_card and checks:
        launches = Launches()
        for check in checks:
            launches.add(check.launches)
        lines = merged(part for check in checks for part in check.lines)
        record.gpu_work = [*record.gpu_work, GpuWork.of(job.spec.emulated_card, launches, lines)]
    record.arithmetics = sorted({str(check.arithmetic) for check in checks if check.arithmetic and check.verdicts})
    reduced = (check.job.case for check in checks if check.job.case.has_fewer_experts)
    record.reductions = [Reduction(str(case.model), case.model.experts, case.experts) for case in reduced]
    verdicts = [verdict for check in checks for verdict in check.verdicts]
    failed = [check for check in checks if check.batches][-1:]
    sizes = {count for check in checks if check.job == job for count in check.token_counts}
    if failed or (sizes == {job.case.tokens} and verdicts):
        reported = failed[0].job if failed else job
        case, busiest = reported.case, max(check.busiest for check in failed or checks)
        counts = (case.experts, case.top_k, case.hidden, case.intermediate, case.tokens)
        words = [*case.variations, *(["ep"] if case.ep > 1 else [])]
        record.shape = Shape(case.format, *counts, words, reported.spec.process.threads.count, busiest)
    if verdicts:
        record.rel_error = max(verdict.rel_error for verdict in verdicts)
        record.share_of_limit = max(verdict.share_of_limit for verdict in verdicts)
        record.quantization_error = verdicts[-1].quantization_error
        if verdicts[-1].l1_errors and not job.case.sub_pools:
            record.pattern = str(job.case.model), job.case.weights, verdicts[-1].l1_errors


def first_line(error: BaseException | None) -> str:
    """Of the error with which a test did not pass."""
    return str(error or "it passed, and was expected to fail").partition("\n")[0] or type(error).__name__


def attach_record(item: pytest.Item, report: pytest.TestReport) -> None:
    record = record_of(item)
    record.outcome = "xfailed" if hasattr(report, "wasxfail") and report.skipped else report.outcome
    attach(record, report)


def attach(record: Record, report: pytest.TestReport | pytest.CollectReport) -> None:
    report.moeperf = msgspec.to_builtins(record)  # type: ignore[union-attr]


def tried_by(records: Iterable[Record]) -> Iterator[tuple[str, str | None]]:
    """For `never_ran`: each test's kernel, with the reason if it was refused."""
    for record in records:
        if record.outcome != "skipped" or record.refused_timing:
            yield record.kernel, None
        elif record.skip and record.ground is not Ground.NO_HARDWARE:
            yield record.kernel, record.skip


def kernels_of(records: Iterable[Record]) -> str:
    return first_few(sorted({record.kernel for record in records if record.kernel}))


def read_records(attached: list[object]) -> list[Record]:
    return msgspec.convert(attached, list[Record])
